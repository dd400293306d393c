"""An ONNX graph on ONNX Runtime."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

from .hardware import Device, no_gpu, parse_device, too_old

# Recent releases report usage to their maker unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

from ..errors import FsodError
from ..progress import log
from .hardware import find_gpu, usable_cores
from .session import Arrays

_CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"


class OnnxSession:
    """A `Session`. Without a `device` it takes CUDA where that works, and warns if a GPU goes unused."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        asked = parse_device(device)
        self._gpu = asked.gpu or 0
        if not path.is_file():
            raise FsodError(f"{path} is missing. Export the task again, into a new repository.")
        self._session = _open(path, asked)
        self.device = "cuda" if _CUDA in self._session.get_providers() else "cpu"
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        return {name: value.numpy() for name, value in self._bound(inputs, "cpu").items()}

    @contextmanager
    def resident(self, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        yield self._bound(inputs, self.device)

    def _bound(self, inputs: Mapping[str, Any], device: str) -> dict[str, Any]:
        """Run with I/O binding, which reads inputs where they are and leaves the outputs on `device`."""
        if (session := self._session) is None:
            raise FsodError("This model is closed. Load it again.")
        binding = session.io_binding()
        for name in self._inputs:
            if isinstance(inputs[name], onnxruntime.OrtValue):
                binding.bind_ortvalue_input(name, inputs[name])
            else:
                binding.bind_cpu_input(name, inputs[name])
        for name in self._outputs:
            binding.bind_output(name, device, self._gpu if device == "cuda" else 0)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return dict(zip(self._outputs, binding.get_outputs(), strict=True))

    def close(self) -> None:
        self._session = None


def working_providers() -> tuple[str, list[str]]:
    """The version, and the providers that really start. Raises if a GPU is there and cannot be used."""
    from onnxruntime.datasets import get_example

    path = Path(get_example("mul_1.onnx"))
    return onnxruntime.__version__, (_open_on_cuda(path) if find_gpu() else _load(path, [_CPU])).get_providers()


def _open(path: Path, device: Device) -> Any:
    if device.kind == "cuda" or (device.kind is None and find_gpu()):
        try:
            return _open_on_cuda(path, device.gpu)
        except FsodError as error:
            if device.kind:
                raise FsodError(f"{error} Or pass --device cpu.") from None
            log.warning("%s Running on the CPU.", error)
    return _load(path, [_CPU])


def check_onnx_gpu(number: int | None) -> None:
    """Raise what can be told without starting CUDA."""
    if (gpu := find_gpu(number)) is None:
        raise no_gpu(number)
    if _CUDA not in onnxruntime.get_available_providers():
        raise FsodError("This onnxruntime has no CUDA.", fix="Replace it: pip install onnxruntime-gpu.")
    if error := too_old(gpu, onnxruntime.cuda_version):
        raise error


def _open_on_cuda(path: Path, number: int | None = None) -> Any:
    check_onnx_gpu(number)
    with redirect_stdout(StringIO()):  # it prints advice, and stdout is for results
        onnxruntime.preload_dlls()
    # TF32 keeps 10 bits of mantissa, too few to match the run.
    session = _load(path, [(_CUDA, {"use_tf32": "0", "device_id": str(number or 0)}), _CPU])
    if _CUDA not in session.get_providers():
        raise FsodError(
            "ONNX Runtime cannot start CUDA.", fix="Install its libraries: pip install 'onnxruntime-gpu[cuda,cudnn]'."
        )
    return session


@cache
def _share_arena() -> None:
    """Give all graphs one pool of working memory, so that a further head costs only its weights."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # the program has registered its own
        onnxruntime.create_and_register_allocator(memory, None)


def _load(path: Path, providers: list[Any]) -> Any:
    _share_arena()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.log_severity_level = 3  # errors only
    options.intra_op_num_threads = usable_cores()
    # Threads spin between a graph's operators, but stop with it: the trunk and the head take turns on the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base
        fix = "Export the task again, into a new repository."
        if providers != [_CPU] and re.search(r"\b(CUDA|CUDNN|CUBLAS) failure", str(error)):
            fix = "The file is not at fault. Check the GPU with nvidia-smi and `fsod-deploy doctor`."
        raise FsodError(f"ONNX Runtime cannot load {path} ({str(error).strip()}).", fix=fix) from None
