"""Finding TensorRT, and the record of what a plan was built for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import FsodError
from .hardware import first_gpu
from .repository import graph_path

PLAN_TARGET_FILE = "built_for.json"
REBUILD = "Build the plans again here: fsod-deploy rebuild REPO"
_INSTALL = "Install the extra fsod-deploy[tensorrt]: in the project's folder, pip install '.[tensorrt]'"


class PlanTarget(BaseModel, frozen=True):
    """A plan only loads where it was built."""

    tensorrt: str
    gpu: str
    capability: str

    def __str__(self) -> str:
        return f"TensorRT {self.tensorrt} on {self.gpu} (compute capability {self.capability})"


def import_tensorrt() -> Any:
    # The second is the same API without libraries of its own, for images that already hold them.
    for module in ("tensorrt", "tensorrt_bindings"):
        with suppress(ImportError):
            trt = import_module(module)
            if trt.__version__.split(".")[0] not in ("10", "11"):
                raise FsodError(f"TensorRT 10 or 11 is needed, and this is {trt.__version__}. {_INSTALL}")
            return trt
    raise FsodError(f"TensorRT is not installed. {_INSTALL}")


def import_cudart() -> Any:
    try:
        return import_module("cuda.bindings.runtime")
    except ImportError:
        raise FsodError(f"TensorRT needs cuda-bindings. {_INSTALL}") from None


def this_target(trt: Any) -> PlanTarget:
    gpu = first_gpu()
    if gpu is None:
        raise FsodError("TensorRT needs an NVIDIA GPU, and there is none here. Export with --format onnx for a CPU.")
    return PlanTarget(tensorrt=trt.__version__, gpu=gpu.name, capability=gpu.capability)


@cache
def logger_of(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one, which lives as long as the process."""
    return trt.Logger(trt.Logger.ERROR)


@contextmanager
def cuda_starts(trt: Any) -> Iterator[None]:
    """TensorRT's constructors raise a TypeError when CUDA does not start."""
    try:
        yield
    except TypeError:
        raise FsodError(
            f"TensorRT {trt.__version__} cannot start CUDA. Update the driver, or install a build for its CUDA version."
        ) from None


def built_for(step: Path) -> PlanTarget | None:
    """What the plan of a trunk or a head was built for, if it has a plan and that is known."""
    try:
        return PlanTarget.model_validate_json(graph_path(step, "tensorrt").with_name(PLAN_TARGET_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def check_plan(step: Path) -> None:
    """Explain why a plan would not load here. Without TensorRT's bindings, only the GPU can be compared."""
    target, gpu = built_for(step), first_gpu()
    if target is None or gpu is None:
        return
    release = target.tensorrt
    with suppress(FsodError):
        release = import_tensorrt().__version__
    if (release, gpu.capability) != (target.tensorrt, target.capability):
        here = PlanTarget(tensorrt=release, gpu=gpu.name, capability=gpu.capability)
        raise FsodError(f"{step} was built for {target}, and this machine has {here}. {REBUILD}")
