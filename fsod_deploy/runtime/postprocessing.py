"""From a head's candidates to detections: threshold, exact NMS, and back to the image's own pixels.

The last NMS runs here and not in the graph. After the threshold only a few candidates are left, so it
costs microseconds, and it is exact on every runtime.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data import Size
from ..errors import FsodError, ImageError
from .detections import Detections

# A head's outputs, per image: its K best (box, class) pairs, best first, as boxes [K, 4] on the canvas,
# scores [K] and classes [K]; and a flag [1], which is 0 if the trunk's NMS ran out of rounds.
CANDIDATE_NAMES = ("candidate_boxes", "candidate_scores", "candidate_classes", "candidates_settled")
MAX_SLICED_DETECTIONS = 2000
NMS_NOT_CONVERGED = (
    "The proposal NMS did not converge on this image, so no exact answer exists. "
    "Raise nms_rounds in the recipe, then fine-tune and export again."
)


@dataclass(frozen=True)
class Decoding:
    """A task's settings for this step."""

    classes: tuple[str, ...]
    thresholds: tuple[float, ...]  # per class; a request may replace them
    floor: float  # nothing at or under this score is ever returned
    nms_iou: float
    max_detections: int
    # Whether NMS also runs across classes, at any threshold but 0, and the pairs of classes that it spares.
    one_label: bool = False
    overlapping: tuple[tuple[int, int], ...] = ()
    slice: int | None = None  # the side of the slices that it was trained on, and so detects on

    @property
    def most_detections(self) -> int:
        """In an answer, which may come from many passes."""
        return max(self.max_detections, MAX_SLICED_DETECTIONS) if self.slice else self.max_detections


def parse_threshold(value: object) -> float:
    """A threshold from a number or its text."""
    try:
        threshold = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        threshold = math.nan
    if not 0 <= threshold <= 1:
        raise FsodError(f"The threshold must be a number from 0 to 1, such as 0.3; got {value!r}.")
    return threshold


def postprocess(
    candidates: Mapping[str, NDArray[Any]],
    size: Size,
    original: Size,
    decoding: Decoding,
    threshold: float | None = None,
) -> Detections:
    """Finish one image, which fills `size` of the canvas."""
    boxes, scores, classes, nms_converged = (candidates[name] for name in CANDIDATE_NAMES)
    if not nms_converged.all():
        raise ImageError(NMS_NOT_CONVERGED)
    thresholds = np.asarray(
        decoding.thresholds if threshold is None else [threshold] * len(decoding.classes), np.float32
    )
    across = decoding.one_label and threshold != 0
    # An object's best label stands for it, also where that is under its class's threshold and the next is not.
    least = thresholds.min() if across else thresholds[classes]
    (rows,) = np.nonzero((scores >= least) & (scores > decoding.floor) & np.isfinite(boxes).all(axis=1))
    rows = rows[class_wise_nms(boxes[rows], classes[rows], decoding.nms_iou, decoding.max_detections)]

    limits = np.array([original.width, original.height] * 2, np.float32)
    boxes = (boxes[rows] * (limits / np.array([size.width, size.height] * 2, np.float32))).clip(0, limits)
    visible = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    rows = rows[visible]
    labels = tuple(decoding.classes[index] for index in classes[rows])
    found = Detections(boxes[visible], scores[rows], classes[rows], labels)
    if across:
        found = one_label_each(found, decoding)
        return found[found.scores >= thresholds[found.classes]]
    return found


def one_label_each(found: Detections, decoding: Decoding) -> Detections:
    """What the task's thresholds choose among: the detections that repeat no better one under another class."""
    if not decoding.one_label:
        return found
    boxes, classes = found.boxes, found.classes
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    shared, areas = sides.clip(0).prod(axis=2), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    repeats = (shared > decoding.nms_iou * (areas[:, None] + areas - shared)) & (classes[:, None] != classes)
    for first, second in decoding.overlapping:
        pair = (classes[:, None] == first) & (classes == second)
        repeats &= ~(pair | pair.T)
    kept = np.ones(len(found), bool)
    for row in np.flatnonzero(repeats.any(axis=1)):
        if kept[row]:
            kept[row + 1 :] &= ~repeats[row, row + 1 :]
    return found[kept]


def class_wise_nms(boxes: NDArray[np.float32], classes: NDArray[np.int32], iou: float, limit: int) -> NDArray[np.intp]:
    """Greedy NMS within each class, over boxes sorted best first. Returns the first `limit` survivors."""
    x1, y1, x2, y2 = np.ascontiguousarray(boxes.T)
    areas = (x2 - x1) * (y2 - y1)
    alive = np.ones(len(boxes), bool)
    members = {index: np.flatnonzero(classes == index) for index in np.unique(classes).tolist()}
    kept: list[int] = []
    for row, index in enumerate(classes.tolist()):
        if not alive[row]:
            continue
        kept.append(row)
        if len(kept) == limit:
            break
        rivals = members[index]
        width = np.minimum(x2[rivals], x2[row]) - np.maximum(x1[rivals], x1[row])
        height = np.minimum(y2[rivals], y2[row]) - np.maximum(y1[rivals], y1[row])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        alive[rivals[shared > iou * (areas[rivals] + areas[row] - shared)]] = False
    return np.array(kept, np.intp)
