"""Finding the steps that a new task can share with those in a repository, so that one trunk pass serves them all."""

from collections.abc import Collection
from operator import attrgetter
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from ...progress import log
from ...runtime import TaskRecord, has_config, is_outdated, list_tasks, read_config


def shared_preprocess(repository: Path, config: ModelConfig, trunk: str) -> str | None:
    """A stored step that does what one with `config` would, though another release may have written its source."""
    for task in sorted(list_tasks(repository), key=lambda task: task.steps.trunk != trunk):
        if has_config(folder := repository / task.steps.preprocess):
            stored = read_config(folder)
            outdated = is_outdated(stored)
            stored.parameters["revision"].CopyFrom(config.parameters["revision"])
            if stored == config:
                if outdated:
                    log.info(
                        "%s is of an earlier release. `serve` runs today's code in its place. For a tritonserver "
                        "that you start yourself, export into a new repository.",
                        folder,
                    )
                return task.steps.preprocess
    return None


def explain_unshared(repository: Path, new: TaskRecord, trunk_keys: Collection[str]) -> None:
    """Say why `new` needs a trunk pass of its own, beside a task that looks as if it could share one."""
    kind = attrgetter("model", "format", "precision", "canvas")
    alike = [task for task in list_tasks(repository) if task.name != new.name and kind(task) == kind(new)]
    first_steps = attrgetter("steps.preprocess", "steps.trunk")
    if not alike or first_steps(new) in map(first_steps, alike):
        return
    other = min(alike, key=lambda task: task.trunk_key not in trunk_keys)
    if other.trunk_key in trunk_keys and other.max_batch != new.max_batch:
        log.warning("With --max-batch %d, this task would share %s's trunk.", other.max_batch, other.name)
    else:
        log.info(
            "This task shares no trunk pass with %s, whose trunk has other weights, settings or graphs.", other.name
        )
