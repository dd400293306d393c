"""Exporting a run."""

from pathlib import Path

from .arguments import StrPath, optional_path


def export(
    run: StrPath,
    out: StrPath,
    *,
    name: str | None = None,
    format: str = "onnx",
    precision: str = "fp32",
    check: StrPath | None = None,
    images: StrPath | None = None,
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

        return export_checkpoint(Path(run), Path(out), name, precision, optional_path(check))
    from ..export import check_request

    request = check_request(
        Path(run), Path(out), name, format, precision, optional_path(check), optional_path(images), max_batch, proposals
    )
    from ..export import export_run

    return export_run(request, device).path
