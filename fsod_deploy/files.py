"""Writing files whole or not at all, hashing them, and the user's cache folder."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path


def cache_root() -> Path:
    """Where downloads and trunk features are kept: $FSOD_DEPLOY_CACHE, else the platform's cache folder."""
    return Path(os.environ.get("FSOD_DEPLOY_CACHE") or user_cache_path("fsod-deploy"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden, unused path beside `target`, and rename it to `target` if the block succeeds.

    The block may make a file or a folder there. A file replaces an existing one.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:12]}")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with staged(target) as scratch:
        scratch.write_text(text, encoding="utf-8")
