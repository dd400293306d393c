"""The public functions. Each imports what it needs when it is called."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..runs import Run
    from ..runtime import Detector, TaskGroup
    from ..serving import Connection

_Path = str | os.PathLike[str]


def finetune(
    data: _Path,
    out: _Path,
    *,
    images: _Path | None = None,
    config: _Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "Run":
    """Fine-tune a detector on the labels in `data`, and store it as the run `out`.

    `settings` are recipe keys, such as `model="owlvit-b32"`, `shots=10` or `negatives="naive"`. They override the
    recipe file `config`, which overrides the model's defaults. `images` is the images' folder, if they are not
    beside `data`. `device` is "cpu" or "cuda", by default the GPU if there is one. An existing run is replaced only
    with `overwrite`.
    """
    from ..training import gather_settings, plan, read_data

    settings = gather_settings(_optional(config), settings)
    job = plan(*read_data(Path(data), _optional(images), settings), Path(out), settings, device, overwrite)
    from ..training import finetune as train

    return train(job)


def export(
    run: _Path,
    out: _Path,
    *,
    name: str | None = None,
    format: str = "onnx",
    precision: str = "fp32",
    check: _Path | None = None,
    images: _Path | None = None,
    max_batch: int = 8,
    proposals: int | None = None,
    device: str | None = None,
) -> Path:
    """Add `run` to the Triton model repository `out`, and return the task's folder, which `load` takes.

    The task is called `name`, by default as the run's folder is. `format` is "onnx" or "tensorrt", and `precision`
    "fp32", "fp16" or "int8". The export is compared with the run, on the labelled data `check` (with its images in
    `images`) or else on some of the run's own. If they differ, `ParityError` is raised and `out` stays as it was.
    `proposals` lowers the number of regions that a Detic names.

    With `format="detectron2"`, the returned folder holds a Detic run as a checkpoint in the official layout.
    """
    if format == "detectron2":
        from ..export import export_checkpoint

        return export_checkpoint(Path(run), Path(out), name, precision, _optional(check))
    from ..export import check_request

    request = check_request(
        Path(run), Path(out), name, format, precision, _optional(check), _optional(images), max_batch, proposals
    )
    from ..export import export_run

    return export_run(request, device).path


def load(
    target: _Path,
    *,
    device: str | None = None,
    classes: Sequence[str] | None = None,
    precision: str | None = None,
    connection: "Connection | None" = None,
) -> "Detector":
    """Open a run, `REPO/TASK`, `http://HOST:PORT/TASK` or `grpc://HOST:PORT/TASK`. All give the same detections.

    `hf:NAME` opens a zero-shot detector of transformers, which looks for `classes`. A run on a GPU takes
    `precision="fp16"`. `connection` has the settings for a server.
    """
    from .targets import open_target

    return open_target(target, device, classes, connection=connection, precision=precision)


def load_tasks(
    target: _Path,
    tasks: Sequence[str] | None = None,
    *,
    device: str | None = None,
    connection: "Connection | None" = None,
) -> "TaskGroup":
    """Open some `tasks`, by default all, of a repository or of a server such as `grpc://HOST:PORT`."""
    from .targets import open_group

    return open_group(target, tasks, device, connection)


def _optional(path: _Path | None) -> Path | None:
    return None if path is None else Path(path)
