"""Which set a file or folder holds, by its name."""

import re
from pathlib import Path
from typing import Literal

Role = Literal["train", "val", "test"]
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def role_of(path: Path) -> Role | None:
    """By the last word that names one, in a path inside the dataset's folder."""
    words = re.findall("[a-z]+", path.as_posix().lower())
    return next((_ROLES[word] for word in reversed(words) if word in _ROLES), None)


def names_a_role(word: str) -> bool:
    return word.lower() in _ROLES
