"""Keeping Triton alive. It does not replace a Python step that dies or hangs, and goes on calling itself ready."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ...errors import FsodError
from ...progress import log
from ...runtime import TaskRecord
from ..front.upstream import Address
from .hangs import LOOK_SECONDS
from .model_manager import ModelManager
from .process import TritonProcess

_FOLLOW_SECONDS = 0.3
_LOAD_SECONDS = 300
# It gives up at this many deaths in a row. A Triton that has served for a while ends the row.
MOST_DEATHS, STEADY_SECONDS = 5, 20
# It also gives up when it has been unable to watch or to start Triton for this long, as without file descriptors.
BLIND_SECONDS = 60
_TRIES_FOR_PORTS = 3


class Supervisor:
    """An `Upstream`. `launch` starts a Triton on the staged models, and `what` names them in messages."""

    def __init__(
        self, launch: Callable[[], TritonProcess], manager: ModelManager, start_timeout: float, what: object
    ) -> None:
        self.address: Address | None = None
        self._launch, self._manager, self._start_timeout, self._what = launch, manager, start_timeout, what
        self._stopping = threading.Event()
        self._changing = threading.Lock()  # the staged models, by following the repository or for a restart
        self._watcher = self._thread("watcher", self._watch, LOOK_SECONDS)
        self._follower = self._thread("follower", self._follow, _FOLLOW_SECONDS)
        self._failure: str | None = None
        self._deaths = 0
        self._reported: str | None = None  # why the present Triton must be replaced
        self._reporting = threading.Lock()
        self._complaints: deque[str] = deque(maxlen=8)  # so that a lasting fault is told once
        self.triton = launch()

    def start(self) -> None:
        for tries_left in reversed(range(_TRIES_FOR_PORTS)):
            try:
                self._await_ready()
                break
            except FsodError as error:  # any program's connection may take a free port before Triton binds it
                if not tries_left or "already in use" not in str(error):
                    raise
                self.triton.kill()
                self.triton = self._launch()
        self._watcher.start()
        if self._manager.live:
            self._follower.start()

    def is_whole(self) -> bool:
        try:
            return self.address is not None and self.triton.death(self._manager.models()) is None
        except OSError:
            return False

    def is_live(self) -> bool:
        return self._failure is None

    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def restart(self, address: Address, reason: str) -> None:
        with self._reporting:
            if address is self.address:
                self.address, self._reported = None, reason

    def tasks(self) -> dict[str, TaskRecord]:
        return {name: placed.record for name, placed in sorted(self._manager.serving.copy().items())}

    def wait(self) -> str:
        """Block until it gives up, and say why."""
        self._stopping.wait()
        return self._failure or "The server was closed."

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
                lambda: self._stopping.is_set() or (transport.is_ready() and self.triton.has_metrics()),
                self._start_timeout,
                self._what,
            )
        self.address = None if self._stopping.is_set() else self.triton.address
        self._ready_since = self._watched = time.monotonic()

    def _thread(self, name: str, step: Callable[[], None], seconds: float) -> threading.Thread:
        """It repeats `step`, whatever that raises. Should it end all the same, the server gives up."""

        def repeat() -> None:
            try:
                while not self._stopping.wait(seconds):
                    try:
                        step()
                    except Exception as error:
                        self._complain(f"The server's {name} failed, and tries again: {error!r}")
                        if name == "watcher" and time.monotonic() - self._watched > BLIND_SECONDS:
                            self._give_up(f"Triton cannot be watched, so the server stops: {error!r}")
            finally:
                if not self._stopping.is_set():
                    self._give_up(f"The server's {name} has ended, so the server stops.")

        return threading.Thread(target=repeat, name=name, daemon=True)

    def _complain(self, message: str) -> None:
        if message not in self._complaints and not self._stopping.is_set():
            self._complaints.append(message)
            log.warning("%s", message)

    def _give_up(self, reason: str) -> None:
        self._failure, self.address = reason, None
        self._stopping.set()

    def _watch(self) -> None:
        self.triton.note_steps(self._manager.models())
        if death := self._reported or self.triton.death(self._manager.models()) or self.triton.hang():
            with self._reporting:
                self.address, self._reported = None, death
            self.triton.kill()
            self._replace_triton(death)
        elif time.monotonic() - self._ready_since > STEADY_SECONDS:
            self._deaths = 0
        self._watched = time.monotonic()

    def _replace_triton(self, death: str) -> None:
        """If this fails, the next look tries again. An OSError is this process's fault, and counts as no death."""
        if self._deaths + 1 == MOST_DEATHS:
            self._give_up(f"Triton or a step died {MOST_DEATHS} times in a row, so the server stops.\n{death}")
            return
        self._complain(f"{death}\nStarting Triton again.")
        try:
            with self._changing:
                self._manager.reset()
                self.triton, self._reported = self._launch(), None
                self._await_ready()
        except FsodError as error:
            self._reported = str(error)
        except OSError:
            self._reported = death
            raise
        else:
            self._complaints.clear()
            log.info("Triton is ready again.")
        self._deaths += 1

    def _follow(self) -> None:
        try:
            with self._changing, self.triton.connect(_LOAD_SECONDS) as control:
                if self.is_whole():
                    self._manager.follow(control)
        except (FsodError, OSError) as error:
            if self.is_whole():
                self._complain(f"{self._what} cannot be followed just now: {error}")
