"""Triton's last step: a head's candidates to padded detections. Export stores this file as `model.py`."""

import sys
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

# The copy of the library beside this file comes before an installed one, which may be another release.
sys.path.insert(0, str(Path(__file__).parent))

from fsod_deploy.runtime import Decoding, Postprocessor, SlicingStep, parameter


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._decoding = Decoding(**parameter(args, "settings"))
        self._task = parameter(args, "task")  # set by `serve`
        self._postprocessor = Postprocessor(triton, args["model_name"], counting=self._task is not None)
        self._slicing = SlicingStep(triton, args, self._decoding) if self._decoding.slice else None

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        return self._postprocessor.answer(request, tensors, self._decoding, self._task, self._slicing)
