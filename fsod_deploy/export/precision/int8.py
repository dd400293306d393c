"""INT8 layers for ONNX Runtime on a CPU, written into the graph. No scale depends on an image's batch.

Most layers have fixed ranges, from some images. A linear layer that those do not suit gives each row of its input
(one token or box) its own range at run time, which is slower.
"""

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn

from .calibration import Seen

# Weights keep 7 bits: without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_INPUT = 255


def integer_weights(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Weights [O, ...] as int8, and the step [O] of each output."""
    steps = weight.detach().flatten(1).abs().amax(dim=1).clamp(min=1e-12) / largest
    return (weight.detach() / steps.reshape(-1, *[1] * (weight.ndim - 1))).round().to(torch.int8), steps


def bias_of(layer: nn.Linear | nn.Conv2d) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias.detach()


class _IntegerProduct(torch.autograd.Function):
    """Rows [N, I] of at least zero, in units of `steps` [N], times int8 weights [I, O]."""

    @staticmethod
    def forward(context: Any, rows: Tensor, steps: Tensor, weight: Tensor) -> Tensor:
        return (rows / steps[:, None]).round() @ weight.float()

    @staticmethod
    def symbolic(graph: Any, rows: Any, steps: Any, weight: Any) -> Any:
        product = graph.op("MatMulInteger", graph.op("QuantizeLinear", rows, steps, axis_i=0), weight)
        return graph.op("Cast", product, to_i=TensorProto.FLOAT)


class RowWiseLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, steps = integer_weights(layer.weight, _LARGEST_WEIGHT)
        self.weight = nn.Buffer(weight.T.contiguous())
        self.weight_steps = nn.Buffer(steps)
        self.sums = nn.Buffer(self.weight.sum(dim=0)[None] * steps)
        self.bias = nn.Buffer(bias_of(layer))

    def forward(self, values: Tensor) -> Tensor:
        between = [int(size) for size in values.shape[1:-1]]
        rows = values.reshape(-1, int(values.shape[-1]))
        lowest = rows.amin(dim=1, keepdim=True)
        steps = (rows.amax(dim=1, keepdim=True) - lowest).clamp(min=1e-12) / _LARGEST_INPUT
        product = _IntegerProduct.apply(rows - lowest, steps.flatten(), self.weight)
        result = torch.addmm(product * self.weight_steps * steps + self.bias, lowest, self.sums)
        return result.reshape(-1, *between, len(self.bias))


class _FixedProduct(torch.autograd.Function):
    """Values from 0 to 255 times int8 weights [I, O] in units of `steps` [O], plus a bias, in one kernel."""

    @staticmethod
    def forward(context: Any, values: Tensor, one: Tensor, weight: Tensor, steps: Tensor, bias: Tensor) -> Tensor:
        return values.round().clamp(0, _LARGEST_INPUT) @ weight.float() * steps + bias

    @staticmethod
    def symbolic(graph: Any, values: Any, one: Any, weight: Any, steps: Any, bias: Any) -> Any:
        integers = graph.op("QuantizeLinear", values, one)
        zeros = [graph.op("Constant", value_t=torch.zeros((), dtype=kind)) for kind in (torch.uint8, torch.int8)]
        result = graph.op("com.microsoft::MatMulIntegerToFloat", integers, weight, one, steps, *zeros, bias)
        sizes = [*values.type().varyingSizes()[:-1], bias.type().sizes()[0]] if values.type().dim() else None
        return result.setType(values.type().with_sizes(sizes))


class FixedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, seen: Seen) -> None:
        super().__init__()
        centre, gain = seen.evened()
        self.gain = nn.Buffer(gain * _LARGEST_INPUT / 2)
        self.shift = nn.Buffer(_LARGEST_INPUT / 2 - centre * self.gain)
        weight, steps = integer_weights(layer.weight / self.gain, _LARGEST_WEIGHT)
        self.weight = nn.Buffer(weight.T.contiguous())
        self.steps = nn.Buffer(steps)
        self.one = nn.Buffer(torch.ones(()))
        # The bias makes the output exact for the mean input, whatever the weights' rounding does to it.
        mean = torch.cat(seen.rows).mean(dim=0)
        exact = layer.weight.detach().double() @ mean.double() + bias_of(layer)
        self.bias = nn.Buffer((exact - weight.double() @ (mean * self.gain + self.shift).double() * steps).float())

    def forward(self, values: Tensor) -> Tensor:
        return _FixedProduct.apply(values * self.gain + self.shift, self.one, self.weight, self.steps, self.bias)


class _IntegerConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, settings: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        _, _, weight, *_ = tensors
        return nn.functional.conv2d(values, weight.float(), None, *settings) * 0  # only its shape is traced

    @staticmethod
    def symbolic(graph: Any, values: Any, settings: tuple[Any, ...], *tensors: Any) -> Any:
        stride, padding = settings
        given, taken = tensors[:2], tensors[5:7]
        integers = graph.op("QuantizeLinear", values, *given)
        result = graph.op("QLinearConv", integers, *tensors, strides_i=stride, pads_i=padding * 2)
        return graph.op("DequantizeLinear", result, *taken)


class QuantisedConvolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, seen: Seen) -> None:
        super().__init__()
        weight, steps = integer_weights(layer.weight, _LARGEST_WEIGHT)
        given, taken = _unsigned(seen.lowest.min(), seen.highest.max()), _unsigned(*seen.output_range)
        bias = (bias_of(layer) / (given[0] * steps)).round().clamp(-(2**30), 2**30).int()
        self._settings = layer.stride, layer.padding
        # QLinearConv's inputs after the first, in order.
        for index, tensor in enumerate((*given, weight, steps, torch.zeros_like(steps).to(torch.int8), *taken, bias)):
            self.register_buffer(str(index), tensor)

    def forward(self, values: Tensor) -> Tensor:
        return _IntegerConvolution.apply(values, self._settings, *self.buffers())


def _unsigned(lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    """The step and the zero point of a range, widened to hold zero."""
    lowest, highest = lowest.clamp(max=0), highest.clamp(min=0)
    step = (highest - lowest).clamp(min=1e-12) / _LARGEST_INPUT
    return step, (-lowest / step).round().to(torch.uint8)
