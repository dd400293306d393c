"""Whether this is the full package or fsod-deploy-runtime, and what to say of all that the runtime lacks."""

from importlib.util import find_spec
from pathlib import Path

from .errors import FsodError

RUNTIME_ONLY = Path(__file__).parent.name == "_fsod_deploy_runtime"
INSTALL_FULL = "Install it with `pip install .` in the project's folder, or give pip its wheel or git URL."
# The runtime's extras by their module: the extra's name, what needs it, and its packages.
EXTRAS = {
    "av": ("video", "Video", "av"),
    "matplotlib": ("plot", "Drawing", "matplotlib"),
    "imagecodecs": ("deep-images", "A PNG or TIFF of over 8 bits", "imagecodecs"),
    "tensorrt": ("tensorrt", "A TensorRT plan", "'tensorrt<12' cuda-bindings"),
}


def needs_full(what: str, instead: str = "") -> FsodError:
    problem = f"{what} needs the full package, fsod-deploy, and only fsod-deploy-runtime is installed."
    return FsodError(problem, fix=f"{INSTALL_FULL} {instead}".strip())


def require_extra(module: str) -> None:
    if RUNTIME_ONLY and not find_spec(module):
        raise lacking(module)


def lacking(module: str) -> FsodError:
    """For a module that the runtime does not have."""
    if module not in EXTRAS:
        return needs_full(f"This uses {module}, so it")
    extra, what, packages = EXTRAS[module]
    return FsodError(f"{what} needs the extra fsod-deploy-runtime[{extra}].", fix=f"Run: pip install {packages}")
