"""Turning the arguments of the public functions into what the packages take."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
