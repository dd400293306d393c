"""Choosing a task's current version, and removing a task. One rename decides each."""

import math
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from ...errors import FsodError
from ...files import staged
from ...runtime import (
    CONFIG_FILE,
    VERSION_CONFIG_FILE,
    DamagedTask,
    TaskRecord,
    find_step,
    find_task,
    list_tasks,
    list_versions,
    read_task,
    steps_in_use,
    steps_named_in,
)
from .store import current_version, locked, retire


def activate(task: Path, version: int | None = None, *, back: bool = False) -> TaskRecord:
    """Make `version` the current one: by default the newest or, with `back`, the one before the current."""
    folder = _real_folder(task)
    repository = folder.parent
    with locked(repository):
        current, versions = read_task(folder) if back else current_version(folder), list_versions(folder)
        before = current.version if current and back else math.inf
        if version is None:
            version = max((number for number in versions if number < before), default=None)
        if version not in versions:
            wanted = version or (f"before {before}" if back else "that is whole")
            raise FsodError(f"{folder} has no version {wanted}. It has: {', '.join(map(str, versions))}.")
        steps = {name: find_step(repository, name) for name in versions[version].steps.names}
        if missing := [name for name, place in steps.items() if place is None]:
            raise FsodError(f"Version {version} of {folder} lacks {missing[0]}. Export its run again.")
        for name, place in steps.items():
            if place:
                place.rename(repository / name)
        with staged(folder / CONFIG_FILE) as scratch:
            shutil.copyfile(folder / str(version) / VERSION_CONFIG_FILE, scratch)
        if current:
            retire(repository, current)
    return versions[version]


def remove(task: Path) -> list[str]:
    """Delete a task with all its versions. Returns the steps that went with it, as no other task needs them."""
    folder = _real_folder(task)
    repository = folder.parent
    if folder != task.resolve():
        raise FsodError(f"{task} is a repository. Name the task to remove, as in {task / folder.name}.")
    with locked(repository):
        others = [other for other in list_tasks(repository) if other.name != folder.name]
        running = steps_in_use(repository, but=folder.name)
        # Where each step belongs that only an earlier version of another task needs.
        homes = {
            name: repository / other.name / str(number) / name
            for other in others
            for number, version in list_versions(repository / other.name).items()
            for name in version.steps.names
            if name not in running
        }
        for name, home in (homes | {name: repository / name for name in running}).items():
            if (place := find_step(repository, name)) and folder in place.parents:
                place.rename(home)
        own = steps_named_in(folder)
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


def _real_folder(task: Path) -> Path:
    """A link's name may be another task's in the repository that it leads to."""
    is_task = True
    with suppress(DamagedTask):
        is_task = bool(read_task(task))
    if not is_task:
        repository, only = find_task(task)
        return repository.resolve() / only.name
    if task.is_symlink():
        raise FsodError(f"{task} is a link. To change the task, name its own folder: {task.resolve()}")
    return task.resolve()
