"""The folder that Triton is given: a repository's tasks, set up for this server.

Triton writes `__pycache__` beside Python steps and passes their paths through a shell. With a folder of its own,
the repository may be read-only, may lie anywhere, and may be changed while it is served.
"""

import compileall
import hashlib
import json
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput

from ...errors import FsodError
from ...files import staged, write_text
from ...runtime import (
    CONFIG_FILE,
    LAST,
    RECORD_PARAMETER,
    TaskRecord,
    decodes_on_gpu,
    find_step,
    format_config,
    graph_path,
    is_outdated,
    parse_record,
    read_config,
    sources_of,
    write_files,
)
from .additions import extend_step
from .wiring import add_relay, add_slots, pool_config, put_on_slot, set_device, set_parameter

_DECODER = {"gpu": 0}  # as the embedded Triton numbers the one that it uses


@dataclass(frozen=True, eq=False)
class StagedVersion:
    """A version of a task whose steps are in the staging repository."""

    record: TaskRecord
    slot: int
    ensemble: ModelConfig
    pool: str | None
    trunk: str  # the model that runs it

    @property
    def models(self) -> set[str]:
        return {step.model_name for step in self.ensemble.ensemble_scheduling.step}


class StagingRepository:
    """With `pooled`, heads run in shared Python processes. Where `device` gives None, Triton takes every GPU.

    `queue` holds the arguments of the `Admission` that each first step keeps. `gpu` is the one that was asked for.
    """

    def __init__(
        self,
        repository: Path,
        scratch: Path,
        device: Callable[[TaskRecord], str | None],
        *,
        pooled: bool,
        queue: dict[str, object],
        slots: int,
        gpu: int | None = None,
    ) -> None:
        self.repository = repository
        self.folder = scratch / "models"
        self._slot_folder = scratch / "slots"
        self.decoding_lock = self._slot_folder / "decoding"
        self._device = device
        self._pooled, self._gpu = pooled, gpu
        self._queue = queue
        self._slot_count = slots
        self._free = deque(range(slots))

    def place(self, name: str) -> StagedVersion:
        """Bring in the steps of a task's current version. Its ensemble is left to `publish`."""
        ensemble = read_config(self.repository / name)
        record = parse_record(ensemble.parameters[RECORD_PARAMETER].string_value, self.repository / name)
        record = record.model_copy(update={"name": name})
        steps = _steps_of(self.repository, record)
        configs = {role: read_config(folder) for role, folder in steps.items()}
        if not self._free:
            raise FsodError(
                f"This server has room for {self._slot_count} tasks. Restart it, which makes room for more."
            )

        for config in configs.values():
            config.dynamic_batching.preserve_ordering = True  # `ModelManager.drain` relies on it
        add_slots(configs["preprocess"], self._slot_count)
        add_relay(configs["preprocess"])
        set_parameter(configs["preprocess"], "slots", str(self._slot_folder))
        set_parameter(configs["preprocess"], "queue", self._queue)
        set_parameter(configs["postprocess"], "task", name)
        device = self._device(record)
        for role in ("trunk", "head"):
            set_device(configs[role], device)
        pooled = self._pooled and not record.decoding.slice  # its many passes would hold up the pool's other tasks
        if record.decoding.slice:
            set_parameter(configs["postprocess"], "slots", str(self._slot_folder))
        on_gpu = self._pooled and _is_gpu(device)
        whole = pooled and (record.own_trunk or on_gpu)
        names = {role: folder.name for role, folder in steps.items()}
        if on_gpu and decodes_on_gpu(record, self._gpu):  # tasks that have not passed that gate keep the stored step
            names["preprocess"] = _step_name("preprocess", names["preprocess"])
            set_parameter(configs["preprocess"], "decoder", _DECODER)
        for role in ("preprocess",) if whole else ("preprocess", "trunk") if pooled else steps:
            fill = _linker(steps[role], record.format) if role in ("trunk", "head") else _copier(steps[role])
            if role == "preprocess" and (is_outdated(configs[role]) or names[role] != steps[role].name):
                fill = partial(write_files, content=sources_of(role))
            self._add(names[role], configs[role], fill)
        pool = self._add_pool(record, configs, steps["trunk"] if whole else None, on_gpu) if pooled else None

        placed = StagedVersion(record, self._free.popleft(), ensemble, pool, pool if pool and whole else names["trunk"])
        put_on_slot(ensemble, placed.slot, names["preprocess"], pool, whole=whole)
        self._write_slot(placed, steps["head"])
        return placed

    def find_again(self, placed: StagedVersion) -> None:
        """Point at its graphs where they are now, as an export moves those of the version before it."""
        steps = _steps_of(self.repository, placed.record)
        for model, step in ((placed.trunk, steps["trunk"]), (steps["head"].name, steps["head"])):
            if model in placed.models:
                graph_path(self.folder / model, placed.record.format).unlink(missing_ok=True)
                _linker(step, placed.record.format)(self.folder / model / "1")
        self._write_slot(placed, steps["head"])

    def _write_slot(self, placed: StagedVersion, head: Path) -> None:
        record = placed.record
        graph = graph_path(head, record.format).resolve()
        fields = {"task": record.name, "pool": placed.pool, "head": str(graph), "decoding": asdict(record.decoding)}
        write_text(self._slot_folder / f"{placed.slot}.json", json.dumps(fields))

    def publish(self, name: str, ensemble: ModelConfig) -> None:
        """Write an ensemble for Triton to load, in place of any other of that name."""
        (version,) = ensemble.version_policy.specific.versions
        (self.folder / name / str(version)).mkdir(parents=True, exist_ok=True)
        if ensemble.backend == "python":
            shutil.copyfile(Path(__file__).with_name("no_tasks.py"), self.folder / name / str(version) / "model.py")
        write_text(self.folder / name / CONFIG_FILE, format_config(ensemble))
        for folder in (self.folder / name).glob("[0-9]*"):
            if folder.name != str(version):
                shutil.rmtree(folder)

    def expect_last_request(self) -> None:
        (self._slot_folder / LAST).touch()

    def release(self, placed: StagedVersion) -> None:
        (self._slot_folder / f"{placed.slot}.json").unlink()
        self._free.append(placed.slot)

    def delete(self, models: Iterable[str]) -> None:
        for name in models:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def keep_only(self, models: Collection[str]) -> None:
        self.delete([folder.name for folder in self.folder.iterdir() if folder.name not in models])

    def _add_pool(self, task: TaskRecord, configs: dict[str, ModelConfig], trunk: Path | None, replays: bool) -> str:
        """With a `trunk`, the pool runs that too, so that no features leave its process."""
        head, last = configs["head"], configs["postprocess"]
        if trunk:
            (pixels,) = (each for each in configs["preprocess"].output if each.name == "pixels")
            inputs = [ModelInput(name=pixels.name, data_type=pixels.data_type, dims=pixels.dims)]
            config = pool_config(configs["trunk"], inputs, last, self._slot_count)
            # A task that slices may need a shared trunk under its own name.
            name = trunk.name if task.own_trunk else _step_name("head", trunk.name)
        else:
            config = pool_config(head, head.input, last, self._slot_count)
            name = _step_name("head", format_config(config))
        set_parameter(config, "replays", replays)
        set_parameter(config, "slots", str(self._slot_folder))

        def fill(version: Path) -> None:
            shutil.copyfile(Path(__file__).with_name("head_pool.py"), version / "model.py")
            if trunk:
                _linker(trunk, "onnx")(version)

        self._add(name, config, fill)
        return name

    def _add(self, name: str, config: ModelConfig, fill: Callable[[Path], object]) -> None:
        if (self.folder / name).exists():
            return
        with staged(self.folder / name) as folder:
            (folder / "1").mkdir(parents=True)
            fill(folder / "1")
            if config.backend == "python":
                extend_step(folder / "1", self.folder.parent)
            (folder / CONFIG_FILE).write_text(format_config(config), encoding="utf-8")
        # Or the step would write its own bytecode, which Triton takes for a change that needs a reload.
        compileall.compile_dir(self.folder / name, quiet=2)


def _is_gpu(device: str | None) -> bool:
    return device == "cuda"


def _step_name(role: str, key: str) -> str:
    return f"{role}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def _steps_of(repository: Path, task: TaskRecord) -> dict[str, Path]:
    """The folder of each step, by role."""
    steps = {role: find_step(repository, name) or repository / name for role, name in task.steps}
    needed = [folder / CONFIG_FILE for folder in steps.values()]
    needed += [graph_path(steps[role], task.format) for role in ("trunk", "head")]
    needed += [steps[role] / "1" / "model.py" for role in ("preprocess", "postprocess")]
    for path in needed:
        if not path.is_file():
            raise FsodError(f"The task {task.name} lacks {path}. Restore it, or export into a new repository.")
    return steps


def _linker(step: Path, format: str) -> Callable[[Path], object]:
    graph = graph_path(step, format)
    return lambda version: (version / graph.name).symlink_to(graph.resolve())


def _copier(step: Path) -> Callable[[Path], object]:
    def copy(version: Path) -> None:
        for source in (step / "1").rglob("*.py"):
            target = version / source.relative_to(step / "1")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)

    return copy
