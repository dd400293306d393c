"""The cores and the GPU that this process may use."""

import ctypes
import math
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ..errors import FsodError

# CUdevice_attribute in the CUDA driver's API.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Gpu(NamedTuple):
    name: str
    capability: str


class Device(NamedTuple):
    kind: str | None  # "cpu" or "cuda", or None to take a GPU if there is one
    gpu: int | None = None  # the N of cuda:N


def parse_device(name: object) -> Device:
    if name is None:
        return Device(None)
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", str(name)):
        raise FsodError(f"There is no device {name!r}. Choose cpu, cuda or cuda:N.")
    kind, _, number = str(name).partition(":")
    return Device(kind, int(number) if number else None)


def no_gpu(number: int | None) -> FsodError:
    which = f" {number}" if number else ""
    return FsodError(f"There is no CUDA device{which} here.", fix="Check the driver and the GPUs with nvidia-smi.")


def find_gpu(number: int | None = None) -> Gpu | None:
    """By default the first. This asks the driver itself, so it needs no package and prints nothing without one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), number or 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    return None if failed else Gpu(name.value.decode(), f"{major.value}.{minor.value}")


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup 2, then cgroup 1
        try:
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
        except (OSError, ValueError):  # no such file, or the quota is "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores
