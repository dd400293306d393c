"""`all-tasks` on a server that has no task. Its config still tells clients why. `serve` stores this as `model.py`."""

from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        error = triton.TritonError("This server has no task.", triton.TritonError.NOT_FOUND)
        return [triton.InferenceResponse(error=error) for _ in requests]
