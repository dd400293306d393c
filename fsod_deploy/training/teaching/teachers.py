"""From teachers' detections to the unlabelled objects that each training image may hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data import Dataset, pairwise_iou
from ...progress import log
from ...runtime import Decoding, Detections
from ..masks import PseudoLabels
from ..settings import Recipe

_NEAR_IOU = 0.3
# Calibration never lowers a threshold by more than this factor: further down, everything is a pseudo-label.
_LOWEST_SHARE = 0.25


def usable_teachers(recipe: Recipe, zero_shot: bool) -> list[str]:
    wanted = list(dict.fromkeys(recipe.teachers)) if recipe.has_teachers else []
    if "zero-shot" in wanted and not zero_shot:
        wanted.remove("zero-shot")
        completes = recipe.negatives == "completed"
        if not completes or wanted:
            log.warning(
                "A classifier that starts from random values is no zero-shot teacher%s. --teacher names another.",
                "" if wanted or completes else ", so every unlabelled class is a negative, as with --negatives naive",
            )
    return wanted


def with_others(own: list[Detections], others: Sequence[Sequence[Detections]], decoding: Decoding) -> list[Detections]:
    """Each image's detections by all. The others' scores are scaled, so that their best are as high as the own."""

    def level(detections: Sequence[Detections]) -> float:
        return max(sum(float(found.scores.max(initial=0)) for found in detections), 1e-6)

    index_of = {name: index for index, name in enumerate(decoding.classes)}
    gains, joined = [1, *(level(own) / level(other) for other in others)], []
    for answers in zip(own, *others, strict=True):
        boxes = np.concatenate([one.boxes for one in answers])
        scores = np.concatenate([gain * one.scores for gain, one in zip(gains, answers, strict=True)])
        classes = np.concatenate([_classes(one, index_of) for one in answers]).astype(np.int32)
        order = np.argsort(-scores, kind="stable")
        order = order[classes[order] >= 0]
        joined.append(decoding.detections(boxes[order], scores[order], classes[order]))
    return joined


def _classes(found: Detections, index_of: dict[str, int]) -> NDArray[np.int64]:
    """Positions among the dataset's classes, and -1 for a class that only the teacher has."""
    return np.array([index_of.get(label, -1) for label in found.labels], np.int64)


def _overlaps(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    return pairwise_iou(first, second) > _NEAR_IOU


def teacher_thresholds(
    dataset: Dataset, detections: Sequence[Detections], highest: float, recall: float
) -> NDArray[np.float32]:
    """Per class, the score at which the teacher finds `recall` of the labelled boxes, and at most `highest`."""
    thresholds = np.full(len(dataset.names), highest, np.float32)
    if not recall:
        return thresholds
    index_of = {name: index for index, name in enumerate(dataset.names)}
    scores: dict[int, list[float]] = {}
    for sample, found in zip(dataset.samples, detections, strict=True):
        boxes, classes = sample.boxes[~sample.crowd], sample.classes[~sample.crowd]
        hits = _overlaps(boxes, found.boxes) & (classes[:, None] == _classes(found, index_of))
        for index, best in zip(classes.tolist(), (hits * found.scores).max(axis=1, initial=0), strict=True):
            scores.setdefault(index, []).append(best)
    for index, some in scores.items():
        thresholds[index] = np.clip(np.quantile(some, 1 - recall, method="lower"), highest * _LOWEST_SHARE, highest)
    return thresholds


def pseudo_labels(
    dataset: Dataset, teachers: Sequence[Sequence[Detections]], recipe: Recipe
) -> tuple[list[PseudoLabels], list[NDArray[np.float32]]]:
    """What enough teachers agree on in each image, by default half of them, and each teacher's thresholds."""
    index_of = {name: index for index, name in enumerate(dataset.names)}
    limits = [teacher_thresholds(dataset, one, recipe.teacher_threshold, recipe.teacher_recall) for one in teachers]
    needed = min(recipe.teacher_votes or (len(teachers) + 1) // 2, len(teachers))
    agreed = []
    for answers in zip(*teachers, strict=True):
        seen = []
        for found, thresholds in zip(answers, limits, strict=True):
            classes = _classes(found, index_of)
            kept = (classes >= 0) & (found.scores >= thresholds[classes])
            seen.append(PseudoLabels(found.boxes[kept].astype(np.float64), classes[kept]))
        boxes, classes = np.concatenate([one.boxes for one in seen]), np.concatenate([one.classes for one in seen])
        votes = np.zeros(len(classes), np.int64)
        for one in seen:
            same = classes[:, None] == one.classes
            votes += (same & _overlaps(boxes, one.boxes) if recipe.mask == "region" else same).any(axis=1)
        agreed.append(PseudoLabels(boxes[votes >= needed], classes[votes >= needed]))
    return agreed, limits
