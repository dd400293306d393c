"""The `tritonserver` process: its ports, its folder, its log and its end."""

import errno
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from ...errors import FsodError
from ...runtime import STEP_NAME
from ...scratch import temporary_folder
from ..client.connection import Connection
from ..client.http import HttpTransport
from ..front.upstream import Address
from .hangs import IDLE_SECONDS, LOOK_SECONDS, StepWatch

# Triton's locked APIs, such as the one that would run any code that it is sent, answer only to this header's secret.
KEY = "fsod-deploy-control"
# Log lines after which Triton will never be ready, though it may not exit.
_LOAD_FAILURE = re.compile(r"(failed to load '|Poll failed for model|\S+: error while loading shared).*\n")
_COLLECTED_SECONDS = 5
# Its input ends when this process does, even by SIGKILL. It then clears away what `kill` and `scratch_folder` would.
_REAPER = 'read -r _; kill -s KILL -- "-$1"; sleep 1; rm -rf -- /dev/shm/"$2"* "$3"'


class TritonProcess:
    """It listens at `address`. `shared_memory` is how the names of its regions begin."""

    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        scratch: Path,
        *,
        address: Address,
        secret: str,
        shared_memory: str,
    ) -> None:
        self.address = address
        self._secret, self._shared_memory = secret, shared_memory
        self._log = scratch / "triton.log"
        self._steps: dict[psutil.Process, str] = {}  # the model that each runs
        self._ended: dict[psutil.Process, float] = {}  # since when
        self._watches: dict[psutil.Process, StepWatch] = {}
        self._stopped = 0.0  # seconds for which Triton itself has been suspended
        with self._log.open("wb") as output:
            # In a process group of its own, Ctrl-C does not reach the steps before Triton has drained them.
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                self._reaper = subprocess.Popen(
                    ["/bin/sh", "-c", _REAPER, "reaper", str(self.process.pid), shared_memory, scratch],
                    env={"PATH": os.defpath},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError:  # the next try would start a second Triton
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
                raise

    def connect(self, timeout: float) -> closing[HttpTransport]:
        """Never kept open, as Triton's stop waits for idle connections."""
        settings = Connection({KEY: self._secret}, timeout, retries=0)
        return closing(HttpTransport("http", self.address.host, self.address.http, settings))

    def has_metrics(self) -> bool:
        """It opens that port after the others."""
        with suppress(OSError), socket.create_connection((self.address.host, self.address.metrics), 5):
            return True
        return False

    def note_steps(self, needed: Collection[str] = ()) -> None:
        """Learn of new step processes, while they still show their model, and of those that have ended."""
        running = {model for each, model in self._steps.items() if _is_alive(each)}
        steps = {
            each: model
            for each, model in self._steps.items()
            if each.is_running() or (model in needed and model not in running)
        }
        with suppress(psutil.Error):
            for child in set(psutil.Process(self.process.pid).children()) - steps.keys():
                if name := STEP_NAME.search(" ".join(child.cmdline())):
                    steps[child] = name[0]
        self._steps = steps
        self._ended = {each: self._ended.get(each, time.monotonic()) for each in steps if not _is_alive(each)}

    def death(self, needed: Collection[str]) -> str | None:
        """What has died: Triton, or a process of one of the `needed` models.

        Triton also ends processes itself, as when it loads a model anew. It then has another, and collects the old one.
        """
        if (status := self.process.poll()) is not None:
            return f"Triton stopped with status {status}.\n{self.log_tail()}"
        steps, long_ago = self._steps, time.monotonic() - _COLLECTED_SECONDS
        dead = set(steps.values()) - {model for each, model in steps.items() if _is_alive(each)}
        dead |= {model for each, model in steps.items() if self._ended.get(each, math.inf) < long_ago}
        return next((f"The process of the step {model} died." for model in dead if model in needed), None)

    def hang(self) -> str | None:
        """What hangs. Call this every `LOOK_SECONDS`."""
        for gone in self._watches.keys() - self._steps.keys():
            self._watches.pop(gone).mark.unlink(missing_ok=True)
        for new in self._steps.keys() - self._watches.keys():
            self._watches[new] = StepWatch(new, self._steps[new], self._log.parent)
        with suppress(psutil.NoSuchProcess):
            stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
            self._stopped = self._stopped + LOOK_SECONDS if stopped else 0
        if self._stopped >= IDLE_SECONDS:
            return "Triton was suspended."
        return next((f"The step {each.model} {how}." for each in self._watches.values() if (how := each.look())), None)

    def wait_until(self, is_ready: Callable[[], bool], seconds: float, what: object) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and not _LOAD_FAILURE.search(self._log.read_text(errors="replace")):
            self.note_steps()
            if is_ready():
                return
            if time.monotonic() > deadline:
                raise FsodError(f"Triton was not ready after {seconds:g} s.\n{self.log_tail()}")
            time.sleep(0.1)
        failure = _LOAD_FAILURE.search(self._log.read_text(errors="replace"))
        reason = failure[0].split("\\n")[0].strip().rstrip('"')[:800] if failure else self.log_tail()
        raise FsodError(f"Triton cannot serve {what}.\n{reason}")

    def log_tail(self) -> str:
        """The end of its log."""
        lines = self._log.read_text(errors="replace").splitlines()[-5:]
        return "\n".join(line[:300] for line in lines) or "It logged nothing."

    def stop(self, seconds: float) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def kill(self) -> None:
        """End what is left of it, and remove the shared memory that only a clean exit frees."""
        if self._reaper.returncode is not None:  # done before, and the group's number may be another's by now
            return
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            region.unlink(missing_ok=True)
        self._reaper.kill()
        self._reaper.communicate()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_ports(host: str, wanted: dict[str, int]) -> tuple[str, dict[str, int]]:
    """The host's address and the ports, after binding all of them at once."""
    address = host
    ports: dict[str, int] = {}
    with ExitStack() as listeners:
        for service, port in wanted.items():
            if port in ports.values():
                raise FsodError(f"Port {port} is given twice. Choose another with --{service}-port.")
            try:
                address, ports[service] = listeners.enter_context(socket.create_server((host, port))).getsockname()
            except (OSError, OverflowError, TypeError) as error:
                if getattr(error, "errno", None) == errno.EADDRINUSE:
                    raise FsodError(
                        f"Port {port} is in use. Stop what listens there, or choose another with --{service}-port."
                    ) from None
                raise FsodError(
                    f"Cannot listen on {host}:{port} ({error}). Give --host an IPv4 address of this machine, "
                    f"and --{service}-port a port that you may use."
                ) from None
    return address, ports


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for as long as a server runs."""
    with temporary_folder("serve") as folder:
        if shlex.quote(str(folder)) != str(folder):
            raise FsodError(f"Triton hands {folder} to a shell as it is. Set TMPDIR to a path of plain characters.")
        yield folder
