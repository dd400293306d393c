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
    return next((_ROLES[word.lower()] for word in reversed(role_words(path))), None)


def role_words(path: Path) -> list[str]:
    return list(filter(names_a_role, re.findall("[A-Za-z]+", path.as_posix())))


def names_a_role(word: str) -> bool:
    return word.lower() in _ROLES
