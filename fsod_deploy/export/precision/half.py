"""FP16, written into the graph: TensorRT builds strongly typed networks, and has no flag for it.

Convolutions and linear layers compute in FP16. Norms, box arithmetic and scores stay in FP32.
"""

import copy

from torch import Tensor, nn


class Halved(nn.Module):
    def __init__(self, layer: nn.Linear | nn.Conv2d, *, half_output: bool = False) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer).half()
        self._half_output = half_output

    def forward(self, values: Tensor) -> Tensor:
        result = self.layer(values.half())
        return result if self._half_output else result.float()
