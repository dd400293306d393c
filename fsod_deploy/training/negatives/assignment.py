"""Settling what every training image says of each class, and recording it for the run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data import Dataset
from ...runtime import Detections
from ..recipe import Recipe
from .masks import ClassMask, PseudoLabels, class_mask
from .teachers import suspects


def class_masks(
    dataset: Dataset, negatives: str, mask: str = "image", suspected: Sequence[PseudoLabels] | None = None
) -> list[ClassMask]:
    """A class without boxes counts in no image: negatives alone could only teach the network to lose it."""
    unseen = np.array(dataset.box_counts()) == 0
    suspected = suspected or [PseudoLabels()] * len(dataset.samples)
    each = [
        class_mask(sample, len(unseen), negatives, mask, some)
        for sample, some in zip(dataset.samples, suspected, strict=True)
    ]
    return [replace(one, negatives=one.negatives & ~unseen, partial=one.partial | unseen) for one in each]


def assign_negatives(
    dataset: Dataset, recipe: Recipe, teachers: dict[str, Callable[[], list[Detections]]]
) -> tuple[list[ClassMask], dict[str, Any]]:
    """Ask the teachers, if there are any. Returns the evidence, and the content of the run's negatives.json."""
    suspected = None
    thresholds: list[NDArray[np.float32]] = []
    if teachers:
        suspected, thresholds = suspects(dataset, [ask() for ask in teachers.values()], recipe)
    evidence = class_masks(dataset, recipe.negatives, recipe.mask, suspected)

    names = np.array(dataset.names, object)
    images = []
    for sample, one in zip(dataset.samples, evidence, strict=True):
        labelled = np.isin(np.arange(len(names)), sample.classes)
        absent, masked = one.negatives & ~labelled, ~one.negatives & ~labelled
        # Of two long lists that are each other's complement, the shorter one says it all.
        key, classes = (
            ("negatives", absent) if len(names) <= 100 or absent.sum() <= masked.sum() else ("masked", masked)
        )
        regions = [
            {"label": name, "box": box}
            for name, box in zip(names[one.classes], one.boxes.round(1).tolist(), strict=True)
        ]
        images.append(
            {"id": sample.id, "labelled": list(names[labelled]), key: list(names[classes]), "regions": regions}
        )
    record = {
        "method": recipe.negatives,
        "teachers": {
            teacher: {name: round(limit, 4) for name, limit in zip(dataset.names, some.tolist(), strict=True)}
            for teacher, some in zip(teachers, thresholds, strict=True)
        },
        "images": images,
    }
    return evidence, record
