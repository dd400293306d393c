"""From a TARGET to its detector. Only the runtime that it needs is imported."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import FsodError
from ..runtime import Detector, TaskGroup
from ..serving import Connection
from .arguments import StrPath


def load(
    target: StrPath,
    *,
    device: str | None = None,
    classes: Sequence[str] | None = None,
    precision: str | None = None,
    connection: Connection | None = None,
) -> Detector:
    """Open a run, `REPO/TASK`, `http://HOST:PORT/TASK` or `grpc://HOST:PORT/TASK`. All give the same detections.

    `hf:NAME` opens a zero-shot detector of transformers, which looks for `classes`. A run on a GPU takes
    `precision="fp16"`. `connection` has the settings for a server.
    """
    return open_target(target, device, classes, connection=connection, precision=precision)


def load_tasks(
    target: StrPath,
    tasks: Sequence[str] | None = None,
    *,
    device: str | None = None,
    connection: Connection | None = None,
) -> TaskGroup:
    """Open some `tasks`, by default all, of a repository or of a server such as `grpc://HOST:PORT`."""
    return open_group(target, tasks, device, connection)


def open_target(
    target: str | os.PathLike[str],
    device: str | None,
    classes: Sequence[str] | None = None,
    *,
    cached: bool = False,
    connection: Connection | None = None,
    precision: str | None = None,
) -> Detector:
    """`classes` are for `hf:NAME`. With `cached`, a run may use the feature cache, so it must not be timed."""
    text = os.fspath(target)
    if precision and not is_run(text):
        raise FsodError(f"Only a run takes a precision here, and {text} is none. An export has its own.")
    if "://" in text:
        from ..serving import TritonDetector

        return TritonDetector(text, connection)
    if text.startswith("hf:"):
        if not classes:
            raise FsodError(f"{text} needs the names of what to look for. Pass them as classes (--classes).")
        from ..models import HubDetector

        return HubDetector(text.removeprefix("hf:"), classes, device)

    check_target(text)
    path = Path(text).expanduser()
    if is_run(text):
        from ..runs import open_run

        return open_run(path, device, cached=cached, precision=precision or "fp32")
    from ..runtime import open_task

    return open_task(path, device)


def open_group(
    target: str | os.PathLike[str], tasks: Sequence[str] | None, device: str | None, connection: Connection | None
) -> TaskGroup:
    text = os.fspath(target)
    if "://" in text:
        from ..serving import TritonGroup

        return TritonGroup(text, tasks, connection)
    from ..runtime import ExportedGroup

    return ExportedGroup(Path(text).expanduser(), tasks, device)


def is_run(text: str) -> bool:
    return (Path(text).expanduser() / "run.json").is_file()


def check_target(text: str, connection: Connection | None = None) -> None:
    """Refuse a path or a server that is not there, without loading any model."""
    if "://" in text:
        open_target(text, None, connection=connection).close()
        return
    path = Path(text).expanduser()
    if text.startswith("hf:") or is_run(text):
        return
    from ..runtime import list_tasks

    if not list_tasks(path) and not list_tasks(path.resolve().parent):
        problem = "is neither a run nor a model repository" if path.exists() else "does not exist"
        raise FsodError(
            f"{text} {problem}. TARGET is a run, REPO/TASK, http://HOST:PORT/TASK or grpc://HOST:PORT/TASK."
        )
