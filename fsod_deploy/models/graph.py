"""What lets one forward pass serve PyTorch, a CUDA graph and an exported graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def constant(values: NDArray[Any], beside: Tensor) -> Tensor:
    """`values` on the device of `beside`. They may depend on the canvas, but never on an image.

    A GPU gets one copy, for good: a CUDA graph cannot hold a transfer, and it keeps the address that it saw.
    """
    if beside.device.type == "cpu":
        return torch.tensor(values)
    return _on_device(values.tobytes(), values.dtype, values.shape, beside.device)


@cache
def _on_device(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or training could not use it later
        return torch.tensor(np.frombuffer(content, dtype).reshape(shape), device=device)


def in_float(layer: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Call a layer in float32, under autocast too."""
    with torch.autocast(values.device.type, enabled=False):
        return layer(values.float())
