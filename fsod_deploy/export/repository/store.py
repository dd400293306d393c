"""What every change to a repository needs: its lock, and putting away the steps that no task runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...errors import FsodError
from ...progress import log
from ...runtime import DamagedTask, TaskRecord, read_task, steps_in_use

_LOCK_FILE = ".fsod-deploy.lock"


@contextmanager
def locked(repository: Path) -> Iterator[None]:
    """Make the repository if need be, and keep other writers out. A failure removes what was made for that."""
    lock = repository / _LOCK_FILE
    made = [path for path in (lock, *lock.absolute().parents) if not path.exists()]
    repository.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock):
            for leftover in (*repository.glob(".partial-*"), *repository.glob("[!.]*/.partial-*")):  # after a kill
                shutil.rmtree(leftover, ignore_errors=True) if leftover.is_dir() else leftover.unlink()
            yield
    except BaseException:
        for path in made:
            with suppress(OSError):  # another export has filled it meanwhile
                path.unlink() if path == lock else path.rmdir()
        raise


def current_version(task: Path) -> TaskRecord | None:
    """None for a new task, and for one whose config is damaged."""
    try:
        return read_task(task)
    except DamagedTask:
        return None


def retire(repository: Path, superseded: TaskRecord) -> None:
    """Move the steps that no task runs any longer into their version's folder, where Triton does not load them."""
    try:
        for name in set(superseded.steps.names) - steps_in_use(repository):
            (repository / name).rename(repository / superseded.name / str(superseded.version) / name)
    except (OSError, FsodError) as error:
        log.warning("The change is complete, but the steps of version %d stay in place: %s", superseded.version, error)
