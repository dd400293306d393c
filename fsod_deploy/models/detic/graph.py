"""What lets one forward pass serve both PyTorch and a traced graph whose only free axis is the batch."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..static import kept_constants

M = TypeVar("M", bound=nn.Module)


def fixed_shape(tensor: Tensor) -> tuple[int, ...]:
    """The sizes after the batch axis, as plain numbers, so that a graph holds no shape arithmetic."""
    with _meant_to_be_fixed():
        return tuple(int(size) for size in tensor.shape[1:])


def constant(values: NDArray[Any], beside: Tensor) -> Tensor:
    """`values` on the device of `beside`; a graph stores them as they are."""
    if (kept := kept_constants()) is None:
        with _meant_to_be_fixed():
            return torch.tensor(values, device=beside.device)
    key = values.shape, values.dtype, values.tobytes()
    if key not in kept:
        kept[key] = torch.tensor(values, device=beside.device)
    return kept[key]


def _meant_to_be_fixed() -> AbstractContextManager[object]:
    """The tracer warns about every value that it turns into a constant."""
    return warnings.catch_warnings(action="ignore") if torch.onnx.is_in_onnx_export() else nullcontext()


def keep_float(layer: M) -> M:
    """Match a layer that half-precision exports leave in float32."""
    vars(layer)["keep_float"] = True
    return layer


def in_float(layer: nn.Module, values: Tensor) -> Tensor:
    """Call a layer in float32, under autocast too."""
    with torch.autocast(values.device.type, enabled=False):
        return layer(values.float())
