"""The teachers that are other detectors, or their results: checked before any work, and asked once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from ...data import Dataset, Sample
from ...errors import FsodError
from ...evaluation import read_results
from ...progress import track
from ...runs import is_run, read_manifest
from ...runtime import Detections, Detector
from ..fitting.checkpoints import Checkpoints, stamp
from ..planning.job import OpenTeacher
from ..settings import Recipe

# These two are the network that is being trained: as it starts, and after training with `naive`.
_OWN_TEACHERS = ("zero-shot", "naive")

Outside = Mapping[str, Callable[[], list[Detections]]]  # by name, each teacher's answers for all training images
_Ask = Callable[[Checkpoints], list[Detections]]


def outside_teachers(
    recipe: Recipe, dataset: Dataset, device: str, open_teacher: OpenTeacher | None, checkpoints: Checkpoints
) -> Outside:
    checked = check_teachers(recipe, dataset, device, open_teacher)
    return {name: cache(partial(ask, checkpoints)) for name, ask in checked.items()}


def check_teachers(
    recipe: Recipe, dataset: Dataset, device: str | None, open_teacher: OpenTeacher | None
) -> dict[str, _Ask]:
    def teacher(name: str) -> _Ask:
        if Path(name).is_file() and not name.lower().endswith(".onnx"):
            results = _results(Path(name), dataset)
            return lambda _: results
        if not (Path(name).exists() or Path(name).parent.name or ":" in name):
            raise FsodError(
                f"The teacher {name!r} is not {' or '.join(_OWN_TEACHERS)}, a TARGET or a COCO results file. "
                "Check the spelling or the path."
            )
        assert open_teacher
        opened = cache(partial(open_teacher, name, dataset.names, device))
        classes = read_manifest(Path(name)).decoding.classes if is_run(Path(name)) else opened().classes
        if unknown := sorted(set(dataset.names) - set(classes)):
            raise FsodError(f"The teacher {name} does not know the class {unknown[0]!r}. Use one that has every class.")
        return partial(_answers, name, opened, dataset)

    return {name: teacher(name) for name in recipe.teachers if recipe.has_teachers and name not in _OWN_TEACHERS}


def _results(path: Path, dataset: Dataset) -> list[Detections]:
    """The file is of whole images, so a slice gets what it shows of their boxes."""
    wholes = tuple(dict.fromkeys(sample.whole or sample for sample in dataset.samples))
    found = dict(
        zip(wholes, read_results(path, replace(dataset, samples=wholes), allow_other_images=True), strict=True)
    )
    return [_in_slice(found[sample.whole], sample) if sample.whole else found[sample] for sample in dataset.samples]


def _in_slice(found: Detections, sample: Sample) -> Detections:
    boxes = (found.boxes - sample.corner * 2).clip(0, (sample.width, sample.height) * 2).astype(np.float32)
    return replace(found, boxes=boxes)[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]


def _answers(name: str, opened: Callable[[], Detector], dataset: Dataset, checkpoints: Checkpoints) -> list[Detections]:
    """They are kept for a command that is killed, unless the teacher is a server or its files have changed since."""
    place = Path(name.removeprefix("hf:").removeprefix("clip:")).expanduser()
    files = [(file, file.stat().st_mtime_ns) for file in sorted([place, *place.rglob("*")]) if file.is_file()]

    def ask(sample: Sample) -> Detections:
        def work() -> list[torch.Tensor]:
            found = detector.predict(sample.path, 0)
            return list(map(torch.tensor, (found.boxes, found.scores, found.classes)))

        key = name, files, detector.classes, stamp(sample)
        boxes, scores, classes = (
            one.numpy() for one in (work() if "://" in name else checkpoints.remembered(key, work))
        )
        return Detections(boxes, scores, classes, tuple(detector.classes[index] for index in classes))

    with opened() as detector:
        return list(map(ask, track(dataset.samples, "Asking the teacher")))
