"""The files that hold drawn detections. Each is marked, so that only a drawing is ever replaced."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..errors import FsodError
from ..files import staged

_MARK = "Drawn by fsod-deploy"


def drawing_paths(images: Sequence[str], folder: Path) -> dict[str, Path]:
    """Where each image's drawing goes. Images of the same name keep the folders that tell them apart."""
    sources = {image: Path(image).parent.resolve() / Path(image).name for image in images}
    distinct = set(sources.values())
    names = Counter(source.name for source in distinct)
    root = os.path.commonpath([source.parent for source in distinct])
    targets = {}
    for image, source in sources.items():
        name = source.name if names[source.name] == 1 else os.path.relpath(source, root)
        targets[image] = folder / (name if source.suffix.lower() in (".jpg", ".jpeg", ".png") else f"{name}.png")
    if {target.resolve() for target in targets.values()} & {source.resolve() for source in distinct}:
        raise FsodError(f"--draw {folder} would overwrite the images themselves. Choose another folder.")
    for target in targets.values():
        if target.exists() and _MARK.encode() not in target.read_bytes():
            raise FsodError(f"--draw {folder} would overwrite {target}, which is no drawing. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return targets


def save_drawing(image: Image.Image, target: Path) -> None:
    with staged(target) as scratch:
        text = PngInfo()
        text.add_text("Comment", _MARK)
        kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
        image.save(scratch, kind, quality=92, comment=_MARK, pnginfo=text)
