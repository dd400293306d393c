"""Writing the folder of one step: a Triton model that never changes once it is in a repository."""

import hashlib
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path, PurePosixPath

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ...runtime import CONFIG_FILE, format_config, graph_path
from ..backends.interface import TritonBackend
from .configs import filled_config
from .signatures import Signature, graph_signature

# All that the Python steps import. They carry these files, so a server needs only numpy and Pillow.
_LIBRARY = {
    "": ("errors",),
    "data": ("images",),
    "runtime": ("admission", "detections", "postprocessing", "preprocessing", "step_support"),
}


def step_name(role: str, *identity: object) -> str:
    """Users' text is hashed, because Triton passes a Python step's name and path through a shell."""
    return f"{role}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def python_step_files(role: str, config: ModelConfig) -> dict[str, bytes]:
    """The content of a Python step's folder, by relative path."""
    content = {
        CONFIG_FILE: format_config(config).encode(),
        "1/model.py": (files("fsod_deploy.model_repository") / f"{role}.py").read_bytes(),
    }
    for package, modules in _LIBRARY.items():
        folder = PurePosixPath("1/fsod_deploy", package)
        content[f"{folder}/__init__.py"] = "".join(f"from .{module} import *\n" for module in modules).encode()
        for module in modules:
            content[f"{folder}/{module}.py"] = files("fsod_deploy").joinpath(package, f"{module}.py").read_bytes()
    return content


def write_files(folder: Path, content: dict[str, bytes]) -> None:
    for name, data in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_graph_step(
    folder: Path, role: str, write: Callable[[Path], None], max_batch: int, backend: TritonBackend, device: str | None
) -> Signature:
    """Have `write` make the ONNX graph. The backend may compile it into what Triton loads."""
    graph = graph_path(folder)
    graph.parent.mkdir(parents=True)
    write(graph)
    signature = graph_signature(graph, role)
    config = filled_config(backend.name, signature, max_batch)
    backend.compile(folder, config, device)
    (folder / CONFIG_FILE).write_text(format_config(config), encoding="utf-8")
    return signature
