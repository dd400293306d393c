"""From the files and folders that a user names to images."""

from collections.abc import Iterable
from pathlib import Path

from ...errors import FsodError
from ..images import SUFFIXES


def list_images(names: Iterable[str]) -> list[str]:
    """A folder stands for the images in and below it, without hidden ones. Any other name stays as it was typed."""
    images = []
    for name in names:
        folder = Path(name)
        if not folder.is_dir():
            images.append(name)
            continue
        inside = [
            str(path)
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in SUFFIXES
            and path.is_file()
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        ]
        if not inside:
            raise FsodError(f"{name} holds no images ({', '.join(sorted(SUFFIXES))}). Give another folder.")
        images += inside
    return images
