"""Has a Python step skip the requests whose clients have gone. `serve` appends this file to each step's `model.py`.

Triton cannot do it: it does not notice that an HTTP client leaves, nor cancel a step that is already in a queue.
It also loses track of a request if a step fails while it starts the one beside it. So only the very first step ends
such a request with an error, and the later ones answer with zeros, which nobody reads. A task that is amid its slices
takes those for an NMS that did not converge, and stops.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


def skip_gone_clients(model: Any, folder: str, parameter: str, admitted: str) -> None:
    """The front gives each request a ticket as that `parameter`. A file of that name in `folder` cancels it.

    Only first steps can take the input `admitted`. One that is given it does its work, as a trunk needs real sizes.
    """
    initialize, execute = model.initialize, model.execute
    inputs: set[str] = set()
    outputs: dict[str, Any] = {}

    def noting_tensors(step: object, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        inputs.update(tensor["name"] for tensor in config["input"])
        outputs.update({tensor["name"]: tensor for tensor in config["output"]})
        initialize(step, args)

    def is_gone(request: Any) -> bool:
        try:
            cancelled = Path(folder, str(int(json.loads(request.parameters())[parameter]))).exists()
        except (ValueError, KeyError, OSError, OverflowError):  # a client may send any parameters
            return False
        return cancelled and triton.get_input_tensor_by_name(request, admitted) is None

    def zeros(name: str, rows: int) -> Any:
        shape = rows, *(abs(side) for side in outputs[name]["dims"])
        kind = triton.triton_string_to_numpy(outputs[name]["data_type"])
        return triton.Tensor(name, np.full(shape, b"", kind) if kind is np.object_ else np.zeros(shape, kind))

    def in_vain(request: Any) -> Any:
        if admitted in inputs:
            error = triton.TritonError("The client has gone.", triton.TritonError.CANCELLED)
            return triton.InferenceResponse(error=error)
        rows = request.inputs()[0].shape()[0]
        return triton.InferenceResponse([zeros(name, rows) for name in request.requested_output_names()])

    def skipping(step: object, requests: list[Any]) -> list[Any]:
        gone = list(map(is_gone, requests))
        wanted = [request for request, skip in zip(requests, gone, strict=True) if not skip]
        answers = iter(execute(step, wanted) if wanted else ())
        return [in_vain(request) if skip else next(answers) for request, skip in zip(requests, gone, strict=True)]

    model.initialize, model.execute = noting_tensors, skipping
