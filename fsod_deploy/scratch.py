"""Scratch files and folders that do not outlive their process for long, even if it is killed.

A process holds a shared lock on a folder while it has scratch paths there, and the system releases that when it ends.
A network file system may keep such a lock to one machine, so a name also says which machine made it.
"""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import gettempdir

_MACHINE = f"{zlib.crc32(socket.gethostname().encode(errors='replace')):08x}"
_UNLOCKED = "0" * 8
_NAME = "[0-9a-f]{20}"
# After this, a path that no lock can vouch for counts as abandoned.
_PATIENCE_SECONDS = 24 * 3600


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """An unused ending for names in `folder`. They are not `abandoned` while the block runs."""
    with _locked(folder, shared=True) as held:
        yield _name(held)


def abandoned(folder: Path, prefix: str) -> list[Path]:
    """The paths whose names are `prefix` and a `claimed` ending, and whose process is gone."""
    if not (paths := _matching(folder, re.escape(prefix) + _NAME)):
        return []
    with _locked(folder, shared=False) as free:
        return [path for path in paths if _is_old(path) or (free and _is_local(path))]


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden, unused path. Whatever is there after the block is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder.absolute())
    with claimed(folder) as name:
        try:
            yield folder / f".partial-{name}"
        finally:
            _delete(folder / f".partial-{name}")


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    """A private folder among the system's temporary files. `purpose` is a word in lower case.

    Its lock also keeps systemd from clearing old files out of it.
    """
    root = Path(gettempdir())
    for path in _matching(root, f"fsod-deploy-[a-z]+-{_NAME}"):
        with _locked(path, shared=False) as free:
            if free and (_is_local(path) or _is_old(path)):
                _delete(path)
    folder = root / f"fsod-deploy-{purpose}-{_name(False)}"
    folder.mkdir(0o700)
    with _locked(folder, shared=True) as held:
        try:
            folder = folder.rename(root / f"fsod-deploy-{purpose}-{_name(held)}")
            yield folder
        finally:
            _delete(folder)


@lru_cache(maxsize=1)  # many files in a row cost one listing
def _sweep(folder: Path) -> None:
    for path in abandoned(folder, ".partial-"):
        _delete(path)


@contextmanager
def _locked(folder: Path, *, shared: bool) -> Iterator[bool]:
    """Whether the lock was to be had at once. filelock's are files, which would themselves be left behind."""
    with ExitStack() as stack:
        held = False
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            held = True
        yield held


def _name(locked: bool) -> str:
    return (_MACHINE if locked else _UNLOCKED) + uuid.uuid4().hex[:12]


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return [folder / name for name in filter(re.compile(pattern).fullmatch, os.listdir(folder))]  # noqa: PTH208
    except OSError:
        return []


def _is_local(path: Path) -> bool:
    return path.name[-20:].startswith(_MACHINE)


def _is_old(path: Path) -> bool:
    try:
        return time.time() - path.lstat().st_ctime > _PATIENCE_SECONDS  # a rename sets this time too
    except OSError:
        return False


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
