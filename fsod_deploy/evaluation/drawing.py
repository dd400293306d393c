"""The files that hold drawn detections. Each is marked, so that only a drawing is ever replaced."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..errors import FsodError
from ..files import staged
from ..runtime import DRAWING_MARK, VideoSource


def drawing_paths(images: Sequence[str], folder: Path, videos: Sequence[VideoSource] = ()) -> dict[str, Path]:
    """Where each drawing goes, by its source's name. Files of the same name keep the folders that tell them apart."""
    clips = {video.name for video in videos if video.kind == "file"}
    sources = {file: Path(file).parent.resolve() / Path(file).name for file in (*images, *clips)}
    distinct = set(sources.values())
    names = Counter(source.name for source in distinct)
    root = os.path.commonpath([source.parent for source in distinct] or [folder])
    targets = {}
    for file, source in sources.items():
        name = source.name if names[source.name] == 1 else os.path.relpath(source, root)
        kept = (".mp4",) if file in clips else (".png", ".jpg", ".jpeg")
        targets[file] = folder / (name if source.suffix.lower() in kept else name + kept[0])
    if {target.resolve() for target in targets.values()} & {source.resolve() for source in distinct}:
        what = "files" if clips else "images"
        raise FsodError(f"--draw {folder} would overwrite the {what} themselves. Choose another folder.")
    for target in targets.values():
        if target.exists() and not _is_drawing(target):
            raise FsodError(f"--draw {folder} would overwrite {target}, which is no drawing. Choose another folder.")
    for video in videos:
        if video.kind != "file":
            targets[video.name] = _recording_path(video, folder, targets.values())
    folder.mkdir(parents=True, exist_ok=True)
    return targets


def save_drawing(image: Image.Image, target: Path) -> None:
    with staged(target) as scratch:
        text = PngInfo()
        text.add_text("Comment", DRAWING_MARK)
        kind = "PNG" if target.suffix.lower() == ".png" else "JPEG"
        image.save(scratch, kind, quality=92, comment=DRAWING_MARK, pnginfo=text)


def _is_drawing(path: Path) -> bool:
    if path.suffix.lower() != ".mp4":
        return DRAWING_MARK.encode() in path.read_bytes()
    from ..runtime import is_drawn_video

    return is_drawn_video(path)


def _recording_path(video: VideoSource, folder: Path, taken: Collection[Path]) -> Path:
    """What a stream showed cannot be drawn again, so its drawing gets a new name each time."""
    place = video.name.partition("://")[2].partition("?")[0].rpartition("@")[2] or f"camera {Path(video.name).name}"
    stem = "-".join([*re.findall(r"[A-Za-z0-9][\w.]*", place[:80], re.ASCII), time.strftime("%Y%m%d-%H%M%S")])
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.mp4" for number in count(1))
    return next(path for path in paths if not path.exists() and path not in taken)
