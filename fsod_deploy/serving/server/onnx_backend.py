"""A Python `onnxruntime` backend for the embedded Triton, which ships without NVIDIA's C++ one.

The server copies this file into its backend folder as `model.py`, so its imports are absolute.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from fsod_deploy.runtime import OnnxSession


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        graph = Path(triton.get_model_dir(), config["default_model_filename"] or "model.onnx")
        self._session = OnnxSession(graph.resolve(), "cuda" if args["model_instance_kind"] == "GPU" else "cpu")
        self._inputs = [tensor["name"] for tensor in config["input"]]

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run all the requests as one batch, and give each its own rows."""
        parts = {
            name: [triton.get_input_tensor_by_name(request, name).as_numpy() for request in requests]
            for name in self._inputs
        }
        outputs = self._session.run(
            {name: np.concatenate(arrays) if len(arrays) > 1 else arrays[0] for name, arrays in parts.items()}
        )
        responses, start = [], 0
        for request, part in zip(requests, parts[self._inputs[0]], strict=True):
            rows = slice(start, start + len(part))
            tensors = [triton.Tensor(name, outputs[name][rows]) for name in request.requested_output_names()]
            responses.append(triton.InferenceResponse(tensors))
            start = rows.stop
        return responses
