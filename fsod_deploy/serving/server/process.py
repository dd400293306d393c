"""The `tritonserver` process: its ports, its folder, its log and its end."""

import errno
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import FsodError

# Log lines after which Triton will never be ready, though it may not exit.
_LOAD_FAILURE = re.compile(r"(failed to load '|Poll failed for model|\S+: error while loading shared).*\n")


class TritonProcess:
    """`shared_memory` is how the names of its regions begin."""

    def __init__(self, command: list[str], environment: dict[str, str], log: Path, shared_memory: str) -> None:
        self._log = log
        self._shared_memory = shared_memory
        # setpriv has the kernel stop Triton if the thread that started it dies, even by SIGKILL.
        if threading.current_thread() is threading.main_thread() and (setpriv := shutil.which("setpriv")):
            command = [setpriv, "--pdeathsig=TERM", *command]
        with log.open("wb") as output:
            # In a process group of its own, Ctrl-C does not reach the steps before Triton has drained them.
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def wait_until(self, is_ready: Callable[[], bool], seconds: float, what: object) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and not _LOAD_FAILURE.search(self._log.read_text(errors="replace")):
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
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            region.unlink(missing_ok=True)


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
    """A folder for as long as a server runs. systemd clears old temporary files, except under a locked folder."""
    import fcntl

    with TemporaryDirectory(prefix="fsod-deploy-serve-") as folder, ExitStack() as stack:
        if shlex.quote(folder) != folder:
            raise FsodError(f"Triton hands {folder} to a shell as it is. Set TMPDIR to a path of plain characters.")
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield Path(folder)
