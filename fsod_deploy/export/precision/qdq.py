"""INT8 for TensorRT: QuantizeLinear and DequantizeLinear pairs, which it fuses with the layer between them.

It takes only symmetric scales that are fixed, and one for a whole input.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .calibration import Seen
from .int8 import bias_of, dequantise, integer_weights, quantise

_LARGEST = 127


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
        rounded = dequantise(quantise(values, self.step, self.zero), self.step, self.zero)
        return rounded, dequantise(self.weight, self.weight_steps, self.zeros, self._axis)


class PairedConvolution(_Paired):
    def __init__(self, layer: nn.Conv2d, seen: Seen) -> None:
        super().__init__(layer.weight, bias_of(layer), torch.maximum(-seen.lowest, seen.highest).max(), axis=0)
        self._settings: tuple[Any, ...] = layer.stride, layer.padding, layer.dilation

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.conv2d(*self._operands(values), self.bias, *self._settings)

    def simulate(self, values: Tensor) -> Tensor:
        rounded = (values / self.step).round().clamp(-_LARGEST - 1, _LARGEST) * self.step
        weight = self.weight * self.weight_steps[:, None, None, None]
        return nn.functional.conv2d(rounded, weight, self.bias, *self._settings)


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

    def simulate(self, values: Tensor) -> Tensor:
        integers = ((values - self.centre) * self.gain / self.step).round().clamp(-_LARGEST - 1, _LARGEST)
        return (integers * self.step) @ (self.weight * self.weight_steps) + self.bias
