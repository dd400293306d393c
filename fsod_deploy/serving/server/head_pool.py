"""One Triton model that runs the head and the last step of many tasks. `serve` stores this file as `model.py`.

In the embedded Triton every model is a Python process, which costs several times a head's own memory.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import triton_python_backend_utils as triton

from fsod_deploy.runtime import SLOTTED, Decoding, OnnxSession, Postprocessor, parameter


class _Head(NamedTuple):
    task: str
    decoding: Decoding
    session: OnnxSession


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._slots = Path(parameter(args, "slots"))
        self._device = "cuda" if args["model_instance_kind"] == "GPU" else "cpu"
        self._postprocessor = Postprocessor(triton, args["model_name"], counting=True)
        self._heads: dict[tuple[str, int], _Head] = {}  # by slot, and when that was given out
        for file in self._slots.glob("*.json"):
            if json.loads(file.read_bytes())["pool"] == args["model_name"]:
                self._head(file.stem)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            (slotted,) = (name for name in tensors if name.startswith(SLOTTED))
            head = self._head(slotted.removeprefix(SLOTTED))
            tensors |= head.session.run(tensors) | {"original_size": tensors[slotted]}
        except Exception as error:  # one task's failure must not fail the requests batched with it
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        return self._postprocessor.answer(request, tensors, head.decoding, head.task)

    def _head(self, slot: str) -> _Head:
        file = self._slots / f"{slot}.json"
        key = slot, file.stat().st_mtime_ns
        if key not in self._heads:
            self._heads = {
                (old, given): head
                for (old, given), head in self._heads.items()
                if old != slot and (self._slots / f"{old}.json").exists()
            }
            fields = json.loads(file.read_bytes())
            session = OnnxSession(Path(fields["head"]), self._device)
            self._heads[key] = _Head(fields["task"], Decoding(**fields["decoding"]), session)
        return self._heads[key]
