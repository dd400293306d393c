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
        # Left alone, Triton would capture CUDA graphs of only the smallest batch and the largest.
        for batch in range(1, config.max_batch_size + 1):
            graph = config.optimization.cuda.graph_spec.add(batch_size=batch)
            for tensor in config.input:
                graph.input[tensor.name].dim.extend(tensor.dims)
