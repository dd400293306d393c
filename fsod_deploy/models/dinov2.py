"""DINOv2's published weights, for the second stage and for a student."""

from pathlib import Path
from typing import Any

from ..errors import FsodError
from ..files import cache_root
from .helpers import DINOV2


def dinov2_folder(folder: str | None, remedy: str) -> Path:
    """`folder` is a copy of the model, or None for the hub's. `remedy` ends the message if it cannot be had.

    A copy of that name among the cache's weights stands in for the hub, and for a folder that is gone.
    """
    shelf = cache_root() / "weights" / Path(folder or DINOV2.name).name
    if shelf.is_dir() and not (folder and Path(folder).is_dir()):
        folder = str(shelf)
    if folder is None:
        DINOV2.file("config.json", remedy)
        return DINOV2.file("model.safetensors", remedy).parent
    if not Path(folder, "config.json").is_file():
        raise FsodError(f"The copy of DINOv2, {folder}, is not a folder with a config.json. {remedy}")
    return Path(folder)


def load_dinov2(folder: str | None, remedy: str) -> Any:
    """On a CPU, attention as plain products has the faster backward pass."""
    from transformers import Dinov2Model  # which takes half a second, and most students do without

    from .transformers_files import TransformersFiles

    place = str(dinov2_folder(folder, remedy))
    return TransformersFiles(place, place, remedy).model(Dinov2Model, attn_implementation="eager")
