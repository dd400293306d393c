"""Keeping Triton alive. It does not replace a Python step that dies, and goes on calling itself ready."""

import threading
import time
from collections.abc import Callable

from ...errors import FsodError
from ...progress import log
from ...runtime import TaskRecord
from ..front.upstream import Address
from .model_manager import ModelManager
from .process import TritonProcess

_WATCH_SECONDS = 0.2
_FOLLOW_SECONDS = 0.3
_LOAD_SECONDS = 300
# It gives up at this many deaths in a row. A Triton that has served for a while ends the row.
MOST_DEATHS, STEADY_SECONDS = 5, 20


class Supervisor:
    """An `Upstream`. `launch` starts a Triton on the staged models, and `what` names them in messages."""

    def __init__(
        self, launch: Callable[[], TritonProcess], manager: ModelManager, start_timeout: float, what: object
    ) -> None:
        self.address: Address | None = None
        self._launch, self._manager, self._start_timeout, self._what = launch, manager, start_timeout, what
        self._stopping = threading.Event()
        self._changing = threading.Lock()  # the staged models, by following the repository or for a restart
        self._watcher = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._follower = threading.Thread(target=self._follow, name="follower", daemon=True)
        self._failure = "The server was closed."
        self.triton = launch()

    def start(self) -> None:
        self._await_ready()
        self._watcher.start()
        if self._manager.live:
            self._follower.start()

    def is_whole(self) -> bool:
        return self.address is not None and self.triton.death(self._manager.models()) is None

    def tasks(self) -> dict[str, TaskRecord]:
        return {name: placed.record for name, placed in sorted(self._manager.serving.copy().items())}

    def wait(self) -> str:
        """Block until it gives up, and say why."""
        self._stopping.wait()
        return self._failure

    def drain(self, seconds: float) -> None:
        """Restart nothing any more, and let the requests in flight finish."""
        self._stopping.set()
        self._watcher.join()
        if self.is_whole():
            with self.triton.connect(seconds) as control:
                self._manager.drain(control, seconds)

    def close(self) -> None:
        self._stopping.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self.triton.kill()
        if self._follower.is_alive():
            self._follower.join()

    def _await_ready(self) -> None:
        with self.triton.connect(5) as transport:
            self.triton.wait_until(
                lambda: self._stopping.is_set() or transport.is_ready(), self._start_timeout, self._what
            )
        self.address = None if self._stopping.is_set() else self.triton.address
        self._ready_since = time.monotonic()

    def _watch(self) -> None:
        deaths = 0
        while not self._stopping.wait(_WATCH_SECONDS):
            self.triton.note_steps(self._manager.models())
            if (death := self.triton.death(self._manager.models())) is None:
                continue
            if time.monotonic() - self._ready_since > STEADY_SECONDS:
                deaths = 0
            while death and not self._stopping.is_set():
                self.address = None
                self.triton.kill()
                if (deaths := deaths + 1) == MOST_DEATHS:
                    self._failure = f"Triton or a step died {deaths} times in a row, so the server stops.\n{death}"
                    self._stopping.set()
                    return
                log.warning("%s\nStarting Triton again.", death)
                death = self._restart()

    def _restart(self) -> str | None:
        """Why it failed, if it did."""
        try:
            with self._changing:
                self._manager.reset()
                self.triton = self._launch()
                self._await_ready()
        except (FsodError, OSError) as error:
            return str(error)
        log.info("Triton is ready again.")
        return None

    def _follow(self) -> None:
        complained = ""
        while not self._stopping.wait(_FOLLOW_SECONDS):
            try:
                with self._changing, self.triton.connect(_LOAD_SECONDS) as control:
                    if self.is_whole():
                        self._manager.follow(control)
            except (FsodError, OSError) as error:
                if str(error) != complained and not self._stopping.is_set() and self.is_whole():
                    log.warning("%s cannot be followed just now: %s", self._what, error)
                complained = str(error)
