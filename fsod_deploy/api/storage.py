"""What the cache folder holds, and emptying it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..files import cache_root

# Per subfolder, the files that are ours.
KINDS = {"features": ("*.safetensors", ".partial-*"), "weights": ("*.pth", ".partial-*"), "pictures": ("*/*",)}


class Usage(NamedTuple):
    path: Path
    files: int
    bytes: int


def usage(kind: str) -> Usage:
    sizes = []
    for file in _files(kind):
        with suppress(FileNotFoundError):  # another process evicted it
            sizes.append(file.stat().st_size)
    return Usage(cache_root() / kind, len(sizes), sum(sizes))


def clear(kind: str) -> Usage:
    """Returns what was there."""
    freed = usage(kind)
    for file in _files(kind):
        file.unlink(missing_ok=True)
    return freed


def _files(kind: str) -> list[Path]:
    return [file for pattern in KINDS[kind] for file in (cache_root() / kind).glob(pattern) if file.is_file()]
