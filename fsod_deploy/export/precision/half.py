"""FP16, written into the graph: TensorRT builds strongly typed networks, and has no flag for it.

Convolutions and linear layers compute in FP16. Norms, box arithmetic and scores stay in FP32. A model marks a
layer `keep_float` to exempt it, and `stays_half` if what follows it may go on in FP16 too.
"""

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn


class _HalfLinear(torch.autograd.Function):
    """Tracing runs a layer once, which in FP16 takes a CPU minutes. These compute in FP32, and record FP16."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (values.float() @ weight.float() + bias).half()

    @staticmethod
    def symbolic(graph: Any, values: Any, weight: Any, bias: Any) -> Any:
        return graph.op("Add", graph.op("MatMul", graph.op("Cast", values, to_i=TensorProto.FLOAT16), weight), bias)


class _HalfConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor, settings: tuple[Any, ...]) -> Tensor:
        return nn.functional.conv2d(values.float(), weight.float(), bias.float(), *settings).half()

    @staticmethod
    def symbolic(graph: Any, values: Any, weight: Any, bias: Any, settings: tuple[Any, ...]) -> Any:
        stride, padding, dilation, groups = settings
        halved = graph.op("Cast", values, to_i=TensorProto.FLOAT16)
        return graph.op(
            "Conv", halved, weight, bias, strides_i=stride, pads_i=padding * 2, dilations_i=dilation, group_i=groups
        )


class Halved(nn.Module):
    def __init__(self, layer: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self._settings = None
        if isinstance(layer, nn.Conv2d):
            self._settings = (layer.stride, layer.padding, layer.dilation, layer.groups)
        self.bias = nn.Buffer((weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()).half())
        self.weight = nn.Buffer((weight if self._settings else weight.T).contiguous().half())
        self._stays_half = getattr(layer, "stays_half", False)

    def forward(self, values: Tensor) -> Tensor:
        if self._settings:
            result = _HalfConvolution.apply(values, self.weight, self.bias, self._settings)
        else:
            result = _HalfLinear.apply(values, self.weight, self.bias)
        return result if self._stays_half else result.float()
