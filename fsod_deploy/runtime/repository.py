"""Reading a model repository. docs/repository.md has its layout.

A task's `config.pbtxt` holds its `TaskRecord`, so replacing that one file switches the task to a new
version, and a client gets the record from Triton's own config endpoint.
"""

import json
import os
import re
from pathlib import Path
from typing import Annotated

from google.protobuf import text_format
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..errors import FsodError, check_format_version
from .graph_formats import GRAPH_FORMATS, GraphFormat, Precision
from .postprocessing import Decoding
from .preprocessing import Canvas

FORMAT_VERSION = 2
CONFIG_FILE = "config.pbtxt"
RECORD_PARAMETER = "fsod_deploy"
# In the folder of each of a task's versions.
VERSION_CONFIG_FILE = "ensemble.pbtxt"
PROVENANCE_FILE = "provenance.json"
# The model that `serve` adds, which answers for several tasks at once. Its parameter holds the server's state.
ALL_TASKS = "all-tasks"
STATE_PARAMETER = "state"
STEP_NAME = re.compile(r"(preprocess|trunk|head|postprocess)-[0-9a-f]{12}")

# A record names folders, so it may name nothing but a step's.
_StepName = Annotated[str, Field(pattern=f"^{STEP_NAME.pattern}$")]


def _known_format(name: str) -> str:
    if name not in GRAPH_FORMATS:
        raise ValueError(f"this release reads {', '.join(GRAPH_FORMATS)}")
    return name


class Steps(BaseModel, frozen=True):
    """The names of the four Triton models behind a task, each a folder of the repository."""

    preprocess: _StepName
    trunk: _StepName
    head: _StepName
    postprocess: _StepName

    @property
    def names(self) -> tuple[str, ...]:
        return self.preprocess, self.trunk, self.head, self.postprocess


class TaskRecord(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    name: str
    version: int
    model: str
    format: Annotated[str, AfterValidator(_known_format)]
    precision: Precision
    max_batch: int
    steps: Steps
    trunk_key: str  # all that decides the trunk's ONNX graph
    canvas: Canvas
    decoding: Decoding

    @property
    def graph_format(self) -> GraphFormat:
        return GRAPH_FORMATS[self.format]


def parse_record(text: str, where: object) -> TaskRecord:
    try:
        fields = json.loads(text)
        check_format_version(fields, FORMAT_VERSION, where)
        return TaskRecord.model_validate(fields)
    except (json.JSONDecodeError, ValidationError) as error:
        raise FsodError(f"{where} has a damaged task record. Export the task again.\n{error}") from None


def graph_path(model: Path, format: str = "onnx") -> Path:
    """Where the folder of a trunk or a head has its graph. Every one keeps its ONNX graph."""
    return model / "1" / GRAPH_FORMATS[format].file


def read_config(folder: Path, file: str = CONFIG_FILE) -> ModelConfig:
    path = folder / file
    try:
        return text_format.Parse(path.read_text(encoding="utf-8-sig"), ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        copies = sorted(folder.glob(f"[0-9]*/{VERSION_CONFIG_FILE}"), key=os.path.getmtime)
        fix = f"Copy {copies[-1]} over it" if copies else "Restore it from a copy, or export into a new repository"
        raise FsodError(f"{path} is not a valid Triton config ({error}). {fix}.") from None


def find_step(repository: Path, name: str) -> Path | None:
    """A step's folder, whether it is in use or retired."""
    return repository / name if (repository / name).is_dir() else next(repository.glob(f"[!.]*/[0-9]*/{name}"), None)


def format_config(config: ModelConfig) -> str:
    return text_format.MessageToString(config, use_short_repeated_primitives=True)


def has_config(folder: Path) -> bool:
    """False too for a folder that may not be entered, such as a volume's lost+found."""
    return os.path.isfile(folder / CONFIG_FILE)  # noqa: PTH113  (Path.is_file raises there)


def read_task(folder: Path) -> TaskRecord | None:
    """The task in REPO/TASK, or None if that folder is not a task."""
    if not has_config(folder) or RECORD_PARAMETER.encode() not in (folder / CONFIG_FILE).read_bytes():
        return None  # unparsed, as someone else's model may have fields of a newer Triton
    parameters = read_config(folder).parameters
    if RECORD_PARAMETER not in parameters:
        return None
    record = parse_record(parameters[RECORD_PARAMETER].string_value, folder)
    name = Path(os.path.abspath(folder)).name  # noqa: PTH100  (as in Triton, the folder or the link gives the name)
    return record.model_copy(update={"name": name})


def list_tasks(repository: Path) -> list[TaskRecord]:
    """The current version of every task, by name."""
    folders = sorted(repository.glob("[!.]*")) if repository.is_dir() else []
    return [task for folder in folders if (task := read_task(folder))]


def require_tasks(repository: Path) -> list[TaskRecord]:
    if tasks := list_tasks(repository):
        return tasks
    raise FsodError(f"{repository} holds no exported task. Make one with: fsod-deploy export RUN --out REPO")


def find_task(path: Path) -> tuple[Path, TaskRecord]:
    """The repository and the task behind REPO/TASK, or behind REPO if it has one task."""
    if record := read_task(path):
        return path.resolve().parent, record
    if not list_tasks(path) and (siblings := list_tasks(path.parent)):
        names = ", ".join(task.name for task in siblings)
        raise FsodError(f"{path.parent} has no task {path.name!r}. Choose one of: {names}.")
    tasks = require_tasks(path)
    if len(tasks) > 1:
        names = ", ".join(task.name for task in tasks)
        raise FsodError(f"{path} has several tasks: {names}. Name one, as in {path / tasks[0].name}.")
    return path, tasks[0]


def list_versions(task: Path) -> dict[int, TaskRecord]:
    """Every stored version of REPO/TASK, oldest first."""
    versions = {}
    for file in task.glob(f"[0-9]*/{VERSION_CONFIG_FILE}"):
        text = read_config(file.parent, file.name).parameters[RECORD_PARAMETER].string_value
        record = parse_record(text, file)
        versions[record.version] = record.model_copy(update={"name": task.name})
    return dict(sorted(versions.items()))
