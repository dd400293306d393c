"""Where PyTorch computes, and at what precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import FsodError
from ..progress import log
from ..runtime import find_gpu, parse_device, too_old

_tf32_lock = threading.Lock()
_tf32_before: list[list[str]] = []  # an entry for each block that is open


def choose_device(name: str | None) -> torch.device:
    """The GPU if there is one, unless `name` says otherwise: cpu, cuda or cuda:N."""
    kind, gpu = parse_device(name)
    if kind != "cpu" and (error := too_old(find_gpu(gpu), torch.version.cuda)):
        if kind:
            raise FsodError(f"{error} Or pass --device cpu.")
        log.warning("%s Running on the CPU.", error)
        kind = "cpu"
    if kind == "cpu" or not (kind or torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise FsodError("PyTorch finds no CUDA device. Check the driver with nvidia-smi, or pass --device cpu.")
    if (gpu or 0) >= (count := torch.cuda.device_count()):
        raise FsodError(f"There is no {name}: PyTorch finds {count} CUDA devices, counted from 0.")
    return torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)


def has_bf16(device: torch.device) -> bool:
    """Whether it is a CPU with instructions for BF16 products. Others emulate them, which is slower than FP32."""
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def mixed_precision(device: torch.device, bf16: bool = False) -> torch.autocast:
    """Training's precision, where it is safe: FP16 on a GPU, and on a CPU FP32 unless `bf16` is set.

    A step may call a layer with and without gradients, so casts of its weights must not be cached.
    """
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=device.type == "cuda" or bf16, cache_enabled=False)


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


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Compute on `device` without TF32, which alone would use up the parity gate's limits.

    The flags belong to the whole process. The last thread to leave gives the caller's values back.
    """
    if device.type != "cuda":
        yield
        return
    flags = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with _tf32_lock:
        _tf32_before.append(_tf32_before[0] if _tf32_before else [flag.fp32_precision for flag in flags])
        for flag in flags:
            flag.fp32_precision = "ieee"
    try:
        with torch.cuda.device(device):
            yield
    finally:
        with _tf32_lock:
            before = _tf32_before.pop()
            for flag, value in zip(flags, () if _tf32_before else before, strict=False):
                flag.fp32_precision = value
