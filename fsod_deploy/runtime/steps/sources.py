"""The source files of Triton's Python steps. Each carries what it imports, so it runs without fsod-deploy."""

from importlib.resources import files
from pathlib import Path, PurePosixPath

# Raise this when the first step is corrected. `serve` then runs its own code in place of an earlier revision's.
PREPROCESS_REVISION = 4

_LIBRARY = {
    "": ("errors",),
    "data": ("boxes", "compiled_nms", "deep_images", "images", "resizing"),
    "runtime": (
        *("detections", "gpu_decoding", "hardware", "inference", "postprocessing", "preprocessing", "stages"),
        *("slicing.merging", "steps.admission", "steps.sent_images", "steps.slicing", "steps.support"),
    ),
}


def sources_of(role: str) -> dict[str, bytes]:
    """By their path in the folder of the step's version."""
    sources = {"model.py": (files("fsod_deploy.model_repository") / f"{role}.py").read_bytes()}
    for package, modules in _LIBRARY.items():
        folder = PurePosixPath("fsod_deploy", package)
        sources[f"{folder}/__init__.py"] = "".join(f"from .{module} import *\n" for module in modules).encode()
        for module in modules:
            path = PurePosixPath(package, module.replace(".", "/") + ".py")
            sources[f"fsod_deploy/{path}"] = files("fsod_deploy").joinpath(str(path)).read_bytes()
            sources.setdefault(f"fsod_deploy/{path.with_name('__init__.py')}", b"")
    return sources


def write_files(folder: Path, content: dict[str, bytes]) -> None:
    for name, data in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
