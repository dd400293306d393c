"""The state of a long training, kept on disk until its run is written, so that a killed command goes on."""

import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..files import staged

INTERVAL_SECONDS = 120


class Checkpoints:
    """One file per training or other result, in a hidden folder beside the run. Its name is a hash of its inputs."""

    def __init__(self, run: Path) -> None:
        self._folder = run.with_name(f".{run.name}.resume")
        self._saved = time.monotonic()

    def load(self, key: str) -> dict[str, Any] | None:
        path = self._folder / f"{key}.pth"
        return torch.load(path, map_location="cpu", weights_only=True) if path.is_file() else None

    def due(self, finished: bool) -> bool:
        return time.monotonic() - self._saved >= INTERVAL_SECONDS / (4 if finished else 1)

    def save(self, key: str, checkpoint: dict[str, Any]) -> None:
        self._write(key, checkpoint)
        self._saved = time.monotonic()

    def remembered(self, key: object, work: Callable[[], Any]) -> Any:
        """The tensors that `work` gives, or gave before the command was killed. `key` names all that decides them."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        if (stored := self.load(name)) is None:
            self._write(name, stored := {"result": work()})
        return stored["result"]

    def _write(self, key: str, content: dict[str, Any]) -> None:
        with staged(self._folder / f"{key}.pth") as scratch, scratch.open("wb") as file:
            torch.save(content, file)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
