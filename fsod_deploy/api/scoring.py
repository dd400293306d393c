"""Scoring any TARGET on labelled data."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack, cast

from ..data import Dataset, count_seen, read_dataset
from ..errors import FsodError, UsageError
from ..evaluation import (
    Measured,
    Metrics,
    Protocol,
    Recall,
    as_trained,
    check_destination,
    check_scorable,
    detect_all,
    read_history,
    read_results,
    read_trained,
    score,
    warn_of_unfound,
    write_report,
)
from ..progress import log
from ..runtime import PROVENANCE_FILE, Detector, find_task, one_label_each
from ..serving import Connection
from .arguments import Data, LabelOptions, Names, StrPath, as_data, as_label_mapping, as_names, optional_path
from .targets import Target, check_target, names_a_run, open_target, target_text


def evaluate(
    target: Target,
    data: Data,
    *,
    protocol: Protocol = "auto",
    novel: Names | None = None,
    diagnose: bool = False,
    report: StrPath | None = None,
    images: StrPath | None = None,
    device: str | None = None,
    precision: str | None = None,
    connection: Connection | None = None,
    **label_options: Unpack[LabelOptions],
) -> Metrics:
    """Measure average precision, from all of a detector's detections whatever its thresholds.

    Args:
        target: Whatever `load` takes, an open `Detector`, or a COCO results file. Classes are matched by name.
        data: An annotation file, a dataset's folder, whose test set is taken, or a `Dataset`.
        protocol: "coco" or "lvis". "auto" is LVIS's for LVIS data and its splits.
        novel: Classes to report apart from the rest.
        diagnose: For a run: whether to also measure its proposal recall, and how it names the labelled boxes.
        report: Also write this HTML page, which shows where the detector fails.
        images: The images' folder, if they are not beside the labels.
        device, precision, connection: As for `load`.
        **label_options: `rename`, `drop`, `complete_classes` and `complete_images`, as for `load_dataset`. The
            renames and drops that a run was trained with hold without them.
    """
    is_open = isinstance(target, Detector)
    name = repr(target) if is_open else target_text(target)
    path, is_run = Path(name).expanduser(), not is_open and names_a_run(name)
    is_results = not is_open and path.is_file()
    given, page, novel = as_data(data), optional_path(report, "report"), as_names(novel, "novel")
    if diagnose and not is_run:
        raise UsageError(f"--diagnose looks inside a network, so it needs a run, and {name} is none.")
    if not is_open and not is_results:
        check_target(name, connection)
    if page:
        check_destination(page)
    history = read_history(path) if page and is_run else None
    mapping, former = as_label_mapping(label_options), _former_classes(target, path, is_run)
    dataset = read_dataset(given, optional_path(images, "images"), role="test", need_images=not is_results)
    dataset = as_trained(dataset, former, mapping)
    check_scorable(dataset, protocol, novel)
    seen = count_seen(dataset, read_trained(path), name) if is_run else 0

    decoding = recall = naming = None
    known = dataset.names
    if is_results:
        detections = read_results(path, dataset)
    else:
        opened = open_target(target, device, dataset.names, cached=True, connection=connection, precision=precision)
        with opened as detector:
            detections, decoding = detect_all(detector, dataset), detector._own_decoding()
            known = tuple(map(dataset.name_now, detector.classes))
            if diagnose:
                recall, naming = _diagnose(detector, dataset)
    metrics = score(dataset, detections, protocol=protocol, novel=novel)
    warn_of_unfound(metrics, known, dataset.source)
    if page:
        thresholds = None
        if decoding:
            thresholds = dict(zip(map(dataset.name_now, decoding.classes), decoding.thresholds, strict=True))
            detections = [one_label_each(found, decoding) for found in detections]
        write_report(page, name, Measured(dataset, detections, metrics, "test", seen), thresholds, history)
        log.info("Wrote %s.", page)
    return replace(metrics, proposal_recall=recall, naming_accuracy=naming)


def _former_classes(target: Target, path: Path, is_run: bool) -> Mapping[str, str | None]:
    """What a run, open or not, or a task's run was trained to rename or drop."""
    if isinstance(target, Detector):
        return getattr(target, "former_classes", {})
    if is_run:
        from ..runs import read_manifest

        return read_manifest(path).former_classes
    if not path.is_dir():
        return {}
    repository, task = find_task(path)
    file = repository / task.name / str(task.version) / PROVENANCE_FILE
    try:
        return dict(json.loads(file.read_bytes()).get("former_classes", {})) if file.is_file() else {}
    except (ValueError, TypeError, AttributeError):
        raise FsodError(f"{file} is damaged. Export the task's run again.") from None


def _diagnose(detector: Detector, dataset: Dataset) -> tuple[Recall, Recall]:
    from ..evaluation import diagnose
    from ..runs import TorchDetector

    return diagnose(cast(TorchDetector, detector), dataset, "Diagnosing")
