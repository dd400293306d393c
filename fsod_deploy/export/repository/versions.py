"""Choosing a task's current version, and removing a task. One rename decides each."""

import shutil
import uuid
from pathlib import Path

from ...errors import FsodError
from ...files import staged
from ...runtime import (
    CONFIG_FILE,
    VERSION_CONFIG_FILE,
    TaskRecord,
    find_step,
    find_task,
    list_tasks,
    list_versions,
    read_task,
)
from .store import locked, retire


def activate(task: Path, version: int | None = None, *, back: bool = False) -> TaskRecord:
    """Make `version` the current one: by default the newest or, with `back`, the one before the current."""
    repository, named = _find_real(task)
    folder = repository / named.name
    with locked(repository):
        current, versions = find_task(folder)[1], list_versions(folder)
        if version is None:
            version = max((number for number in versions if not back or number < current.version), default=None)
        if version not in versions:
            wanted = f"before {current.version}" if version is None else version
            raise FsodError(f"{folder} has no version {wanted}. It has: {', '.join(map(str, versions))}.")
        steps = {name: find_step(repository, name) for name in versions[version].steps.names}
        if missing := [name for name, place in steps.items() if place is None]:
            raise FsodError(f"Version {version} of {folder} lacks {missing[0]}. Export its run again.")
        for name, place in steps.items():
            if place:
                place.rename(repository / name)
        with staged(folder / CONFIG_FILE) as scratch:
            shutil.copyfile(folder / str(version) / VERSION_CONFIG_FILE, scratch)
        retire(repository, current)
    return versions[version]


def remove(task: Path) -> list[str]:
    """Delete a task with all its versions. Returns the steps that went with it, as no other task needs them."""
    if read_task(task) is None:
        repository, only = find_task(task)
        raise FsodError(f"{task} is a repository. Name the task to remove, as in {repository / only.name}.")
    repository, record = _find_real(task)
    folder = repository / record.name
    with locked(repository):
        others = [other for other in list_tasks(repository) if other.name != record.name]
        running = {name for other in others for name in other.steps.names}
        # Where each step belongs that only an earlier version of another task needs.
        homes = {
            name: repository / other.name / str(number) / name
            for other in others
            for number, version in list_versions(repository / other.name).items()
            for name in version.steps.names
            if name not in running
        }
        for name, home in homes.items():
            if (place := find_step(repository, name)) and folder in place.parents:
                place.rename(home)
        own = {name for version in (record, *list_versions(folder).values()) for name in version.steps.names}
        unneeded = sorted(own - running - homes.keys())
        places = [place for name in unneeded if (place := find_step(repository, name))]

        trash = repository / f".partial-{uuid.uuid4().hex[:12]}"
        folder.rename(trash)
        for place in filter(Path.exists, places):
            place.rename(trash / place.name)
        for name in own & homes.keys():
            if (repository / name).exists():
                (repository / name).rename(homes[name])
        shutil.rmtree(trash)
    return unneeded


def _find_real(task: Path) -> tuple[Path, TaskRecord]:
    """A link's name may be another task's in the repository that it leads to."""
    if task.is_symlink() and read_task(task):
        raise FsodError(f"{task} is a link. To change the task, name its own folder: {task.resolve()}")
    return find_task(task)
