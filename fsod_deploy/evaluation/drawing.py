"""Images with their detections drawn in."""

import colorsys
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from ..data import read_image
from ..errors import FsodError
from ..files import staged
from ..progress import log
from ..runtime import Detections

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


def draw_detections(source: Path, detections: Detections, target: Path) -> None:
    image, size = read_image(source)
    unit = max(1, round(max(size) / 500))
    pen = ImageDraw.Draw(image)
    for index, (label, score, box) in reversed(list(zip(detections.classes.tolist(), detections, strict=True))):
        colour = _colour(index)
        pen.rectangle(box, outline=colour, width=unit)
        name = " ".join(label.split())
        file = _font_for(name)
        font = ImageFont.truetype(file or _font_for("0"), 8 + 3 * unit)
        caption = f"{name if file else f'class {index}'} {score:.2f}"
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        left, top = max(min(box[0], size.width - width - 2 * unit), 0), max(box[1] - height - unit, 0)
        pen.rectangle((left, top, left + width + 2 * unit, top + height + unit), fill=colour)
        pen.text((left + unit, top), caption, "black", font)
    with staged(target) as scratch:
        text = PngInfo()
        text.add_text("Comment", _MARK)
        kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
        image.save(scratch, kind, quality=92, comment=_MARK, pnginfo=text)


@cache
def _font_for(name: str) -> str:
    """The file of a font that has all these characters, or "". matplotlib brings DejaVu, and lists the system's."""
    from matplotlib import font_manager

    plain = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    for font in sorted(
        plain, key=lambda font: (font.name != "DejaVu Sans", font.style != "normal", font.weight != 400)
    ):
        with suppress(OSError, RuntimeError):  # removed since it was listed, or without outlines
            if all(map(font_manager.get_font(font.fname).get_char_index, map(ord, name + "0"))):
                return str(font.fname)
    log.warning("No font here can write %r, so its boxes show the class's number. Install one, such as Noto.", name)
    return ""


def _colour(index: int) -> tuple[int, int, int]:
    """Light enough for black text. Steps of the golden ratio keep neighbouring classes apart."""
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb(index * 0.618034 % 1, 0.65, 1))
    return red, green, blue
