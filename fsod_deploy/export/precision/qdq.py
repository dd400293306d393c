"""INT8 for TensorRT: QuantizeLinear and DequantizeLinear pairs, which it fuses with the layer between them.

It takes only symmetric scales that are fixed, and one for a whole input.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .calibration import Seen
from .int8 import bias_of, integer_weights

_LARGEST = 127


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, step: Tensor, zero: Tensor) -> Tensor:
        return (values / step).round().clamp(-_LARGEST - 1, _LARGEST) * step

    @staticmethod
    def symbolic(graph: Any, values: Any, step: Any, zero: Any) -> Any:
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", values, step, zero), step, zero)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, steps: Tensor, zeros: Tensor, axis: int) -> Tensor:
        return (weight.movedim(axis, -1) * steps).movedim(-1, axis)

    @staticmethod
    def symbolic(graph: Any, weight: Any, steps: Any, zeros: Any, axis: int) -> Any:
        return graph.op("DequantizeLinear", weight, steps, zeros, axis_i=axis)


class _Paired(nn.Module):
    """`axis` is that of the stored weights' outputs."""

    def __init__(self, weight: Tensor, bias: Tensor, reach: Tensor, axis: int) -> None:
        super().__init__()
        integers, steps = integer_weights(weight, _LARGEST)
        self._axis = axis
        self.weight = nn.Buffer(integers.movedim(0, axis).contiguous())
        self.weight_steps = nn.Buffer(steps)
        self.zeros = nn.Buffer(torch.zeros(len(steps), dtype=torch.int8))
        self.step = nn.Buffer(reach.clamp(min=1e-12) / _LARGEST)
        self.zero = nn.Buffer(torch.zeros((), dtype=torch.int8))
        self.bias = nn.Buffer(bias)

    def _operands(self, values: Tensor) -> tuple[Tensor, Tensor]:
        rounded = _Rounded.apply(values, self.step, self.zero)
        return rounded, _Weights.apply(self.weight, self.weight_steps, self.zeros, self._axis)


class PairedConvolution(_Paired):
    def __init__(self, layer: nn.Conv2d, seen: Seen) -> None:
        super().__init__(layer.weight, bias_of(layer), torch.maximum(-seen.lowest, seen.highest).max(), axis=0)
        self._settings = layer.stride, layer.padding

    def forward(self, values: Tensor) -> Tensor:
        return _Convolution.apply(*self._operands(values), self.bias, self._settings)


class _Convolution(torch.autograd.Function):
    """The exporter's own wants weights whose shape it has inferred."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor, settings: tuple[Any, ...]) -> Tensor:
        return nn.functional.conv2d(values, weight, bias, *settings)

    @staticmethod
    def symbolic(graph: Any, values: Any, weight: Any, bias: Any, settings: tuple[Any, ...]) -> Any:
        return graph.op("Conv", values, weight, bias, strides_i=settings[0], pads_i=settings[1] * 2)


class PairedLinear(_Paired):
    def __init__(self, layer: nn.Linear, seen: Seen) -> None:
        weight = layer.weight.detach()
        centre, gain = seen.evened()
        super().__init__(weight / gain, bias_of(layer) + weight @ centre, torch.ones(()), axis=1)
        self.centre = nn.Buffer(centre)
        self.gain = nn.Buffer(gain)

    def forward(self, values: Tensor) -> Tensor:
        rounded, weight = self._operands((values.float() - self.centre) * self.gain)
        return rounded @ weight + self.bias
