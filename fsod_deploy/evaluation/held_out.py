"""The one measure by which training chooses its settings, and the range of AP that it gives for new images.

On fully labelled images it is plain AP. Elsewhere, scoring a class only where it is labelled would hide its false
alarms, so every detection counts. One that lies on a box of another class is false. The others are open, and are
weighed against the number of objects that label completion finds. Without found boxes, the measure leaves them out,
and the low end of the range takes them for false.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ..data import Dataset
from ..runtime import Detections
from .average_precision import protocol_for, rankings, score
from .bootstrap import Floats, Unlabelled, draw_weights, weighted_ap
from .matching import confused_with, rival_classes, unlabelled_objects
from .metrics import Metrics

UNKNOWN_AP = (0.0, 100.0)
# A range is set on the arcsine of the root of AP, where chance moves a low AP and a middling one alike.
# Resampling the images does not show how a user's next images differ from them, which is about this many radians.
_SHIFT = 0.045
# A class that is scored in n images gets too high an AP, by about this many radians divided by n.
_SMALL_SAMPLE = 0.12
_LEVEL = 0.95  # of each end
_RESAMPLES = 200
_TOO_WIDE = 35


def held_out_score(dataset: Dataset, detections: Sequence[Detections]) -> Metrics:
    """From detections at threshold 0. LVIS declares its own negatives, and keeps its own protocol."""
    if dataset.fully_labelled or protocol_for("auto", dataset) == "lvis":
        return score(dataset, detections)
    tables = _class_aps(dataset, detections, draw_weights(len(dataset), 0))
    by_iou = np.mean(list(tables.values()), axis=0)[:, 0]
    per_class = {name: float(tables[name].mean()) if name in tables else None for name in dataset.names}
    ap, ap50, ap75 = float(by_iou.mean()), float(by_iou[0]), float(by_iou[5])
    return Metrics(ap, ap50, ap75, per_class, {}, {}, {}, "coco", federated=True, images=len(dataset))


def expected_ap(dataset: Dataset, detections: Sequence[Detections], classes: Collection[str]) -> tuple[float, float]:
    """The mean AP of `classes` on new, fully labelled images. A class that `dataset` cannot score may have any."""
    weights, images = draw_weights(len(dataset), _RESAMPLES), sum(not sample.crowd.all() for sample in dataset.samples)
    if not (scored := dataset.boxed_names().intersection(classes)) or images < 2:
        return UNKNOWN_AP
    shown_in = Counter(dataset.names[index] for one in dataset.samples for index in set(one.classes[~one.crowd]))
    flattered = _SMALL_SAMPLE * fmean(1 / shown_in[name] for name in scored)

    def end(tables: dict[str, Floats], side: int) -> float:
        aps = np.array([table.mean(axis=0) for name, table in tables.items() if name in scored])
        angles = np.arcsin(np.sqrt(np.nanmean(aps[:, ~np.isnan(aps).all(axis=0)], axis=0).clip(0, 100) / 100))
        reach = special.stdtrit(images - 1, _LEVEL) * math.hypot(angles.std(), _SHIFT) + flattered * (side < 0)
        return 100 * math.sin(np.clip(angles[0] + side * reach, 0, math.pi / 2)) ** 2

    high = _class_aps(dataset, detections, weights)
    low = high if dataset.completed or dataset.fully_labelled else _class_aps(dataset, detections, weights, strict=True)
    return mean_range([(end(low, -1), end(high, 1)), UNKNOWN_AP], [len(scored), len(classes) - len(scored)])


def mean_range(ranges: Sequence[Sequence[float]], classes: Sequence[int]) -> tuple[float, float]:
    """From the ranges of several groups of that many classes, rounded outwards."""
    low, high = np.average(ranges, axis=0, weights=classes).round(6)
    return float(math.floor(low)), float(math.ceil(high))


def expected_ap_text(ends: Sequence[float]) -> str:
    low, high = ends
    if (low, high) == UNKNOWN_AP:
        return "The AP on new images is unknown, as it could not be measured on images that are real and were held out."
    if high - low > _TOO_WIDE:
        return f"The labels are too few to tell the AP on new images: it may be anywhere from {low:g} to {high:g}."
    return f"Expect an AP of {low:g} to {high:g} on new images like these."


def _class_aps(
    dataset: Dataset, detections: Sequence[Detections], weights: NDArray[np.float32], *, strict: bool = False
) -> dict[str, Floats]:
    """Of each class that has boxes: [IoU threshold, column of `weights`]. `strict` takes open detections for false."""
    count, rivals = len(dataset.names), rival_classes(dataset)
    known = np.array([sample.known(count, dataset.federated) for sample in dataset.samples])
    as_complete = (replace(sample, partial=frozenset()) for sample in dataset.samples)
    everywhere = replace(dataset, samples=tuple(as_complete), federated=False)
    ranked = dict(rankings(everywhere, detections, "coco"))
    pairs = zip(dataset.samples, detections, strict=True)
    confused = np.concatenate([confused_with(*pair, dataset.names, rivals) >= 0 for pair in pairs])
    starts = np.cumsum([0, *map(len, detections)])
    objects = unlabelled_objects(dataset, sum(int(ranking.hits[0].sum()) for ranking in ranked.values()))
    tables = {}
    for index, ranking in ranked.items():
        judged = known[ranking.images, index] | confused[starts[ranking.images] + ranking.rows]
        unlabelled = Unlabelled(ranking.false[0] & ~judged, objects[:, index]) if dataset.completed or strict else None
        tables[dataset.names[index]] = weighted_ap(ranking._replace(false=ranking.false & judged), weights, unlabelled)
    return tables
