"""Detecting objects in files and folders of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..data import list_images, read_dataset, unread_frames
from ..errors import FsodError, ImageError, UsageError
from ..evaluation import ResultsWriter, drawing_paths, save_drawing
from ..progress import log
from ..runtime import Detections, Detector, merged
from ..serving import Connection
from .arguments import Data, Names, StrPath, as_data, as_path, as_text, several
from .targets import Target, load_tasks, open_target, target_text


@dataclass(frozen=True)
class Prediction:
    image: str
    detections: Detections
    """With several tasks, their labels are TASK/LABEL."""
    by_task: dict[str, Detections] | None = None


def predict(
    target: Target,
    images: StrPath | Sequence[StrPath],
    *,
    threshold: float | None = None,
    tasks: Names | None = None,
    draw: StrPath | None = None,
    results: StrPath | None = None,
    ids: Data | None = None,
    classes: Names | None = None,
    device: str | None = None,
    precision: str | None = None,
    connection: Connection | None = None,
    on_result: Callable[[Prediction], object] | None = None,
    on_error: Callable[[ImageError], object] | None = None,
) -> list[Prediction]:
    """Detect objects in image files. For images in memory, `load` a detector and call it.

    Args:
        target: Whatever `load` takes, or an open `Detector`. With `tasks`, a repository or a server.
        images: A file or a folder, or a list of them. Other files, and further frames, are named in warnings.
        threshold: Replaces the run's own thresholds.
        tasks: Ask these tasks together.
        draw: Write the images into this folder, with their boxes.
        results: Write the detections to this COCO results file.
        ids: Labels whose image and category ids that file gets, as a path or a `Dataset`.
        classes, device, precision, connection: As for `load`.
        on_result: Called with each image's prediction as soon as it is there.
        on_error: Called with the error of an image that cannot be answered, which is then passed over. Without it,
            the error is raised.
    """
    if ids and not results:
        raise UsageError("--ids says which ids --results writes. Give --results FILE.json too.")
    if classes and not str(target).startswith(("hf:", "clip:")):
        raise UsageError("--classes is only for hf:NAME and clip: targets. Every other TARGET has its own classes.")
    if tasks and (results or precision or isinstance(target, Detector)):
        raise UsageError("--results, --precision and an open Detector are for one task. Leave out --task.")
    wanted = "files or folders (for images in memory, use load(target).predict)"
    paths = list_images([as_text(image, "images", wanted) for image in several(images)])
    if not paths:
        raise FsodError("`images` is empty. Give at least one file or folder.")
    drawings = drawing_paths(paths, as_path(draw, "draw")) if draw else {}
    dataset = read_dataset(as_data(ids, "ids"), role="test", need_images=False) if ids else None
    predictions = []
    with (
        load_tasks(target_text(target), tasks, device=device, connection=connection)
        if tasks
        else open_target(target, device, classes, precision=precision, connection=connection)
    ) as detector:
        writer = (
            ResultsWriter(as_path(results, "results"), paths, tuple(detector.classes), dataset) if results else None
        )
        for path in paths:
            try:
                found = detector.predict(path, threshold)
            except ImageError as error:
                if on_error is None:
                    raise
                on_error(error)
                continue
            if unread := unread_frames(path):
                log.warning("%s", unread)
            prediction = Prediction(path, merged(found), found) if isinstance(found, dict) else Prediction(path, found)
            predictions.append(prediction)
            if writer:
                writer.add(path, prediction.detections)
            if draw:
                save_drawing(prediction.detections.draw(path), drawings[path])
            if on_result:
                on_result(prediction)
    if writer:
        writer.write()
    return predictions
