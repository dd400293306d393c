"""Where PyTorch computes, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import FsodError


def choose_device(name: str | None) -> torch.device:
    """The GPU if there is one, unless `name` says otherwise."""
    if name not in (None, "cpu", "cuda"):
        raise FsodError(f"The device must be cpu or cuda; got {name!r}.")
    if name == "cuda" and not torch.cuda.is_available():
        raise FsodError("PyTorch finds no CUDA device. Check the driver with nvidia-smi, or pass --device cpu.")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def mixed_precision(device: torch.device) -> torch.autocast:
    """Training's precision: FP16 where it is safe on a GPU, and plain FP32 on a CPU.

    A step may call a layer with and without gradients, so casts of its weights must not be cached.
    """
    return torch.autocast(device.type, dtype=torch.float16, enabled=device.type == "cuda", cache_enabled=False)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Ask CUDA for kernels that add in a fixed order. The CPU's do so already."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def true_float32(device: torch.device) -> None:
    """Stop cuDNN from rounding FP32 convolutions to TF32, which alone would use up the parity gate's limits."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False
