"""`--format tensorrt`: a plan beside each graph."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...runtime import parse_device
from .interface import TritonBackend

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    from ...runtime import PlanTarget


class TensorRtBackend(TritonBackend):
    name = "tensorrt"

    def target(self, device: str | None) -> "PlanTarget":
        from .plan_builder import require_tensorrt

        return require_tensorrt(parse_device(device).gpu)

    def compile(self, step: Path, config: "ModelConfig", device: str | None) -> None:
        from .plan_builder import build_step

        build_step(step, config.max_batch_size, self.target(device), parse_device(device).gpu)
        # Triton has one context for all shapes, and a change of shape spoils the CUDA graphs that were captured on it.
        if config.max_batch_size == 1:
            config.optimization.cuda.graphs = True
