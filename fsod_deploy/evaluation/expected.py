"""The precision and recall to expect on new images, as ranges, from detections on held-out ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ..data import Dataset
from ..runtime import Detections
from .found import Estimate
from .matching import Outcomes, outcomes_of

_Z = NormalDist().inv_cdf(0.95)  # each end of a range is wrong one time in twenty
# Boxes of one image are found or missed together, so they are taken to be correlated by this much.
_CORRELATION = 0.25
_UNKNOWN = {"precision": [0.0, 1.0], "recall": [0.0, 1.0]}
_ORIGINS = {
    "cross-validation": "cross-validation on the shots",
    "held-out": "shots that were held out until the last stage of training",
    "validation": "the validation set",
    "calibration": "the calibration set",
    "test": "the test data",
}


@dataclass(frozen=True)
class Expected:
    ranges: dict[str, dict[str, list[float]]]  # by class: "precision" and "recall", each low and high, from 0 to 1
    basis: str  # what they rest on
    advice: str  # what would narrow them

    def to_json(self) -> dict[str, Any]:
        return {"expected": self.ranges, "expected_basis": self.basis, "expected_advice": self.advice}


def unmeasured(classes: Sequence[str]) -> Expected:
    basis = "No held-out image was scored at these thresholds, so precision and recall may be anything."
    return Expected(dict.fromkeys(classes, _UNKNOWN), basis, "Run `fsod-deploy calibrate` on fully labelled images.")


def expected_on(
    dataset: Dataset,
    detections: Sequence[Detections],
    thresholds: Mapping[str, float],
    source: str,
    estimate: Estimate | None = None,
) -> Expected:
    """At IoU 0.5. `source` is what `dataset` was to the detector, as in a run's "measured_on"."""
    if source not in _ORIGINS:
        return unmeasured(list(thresholds))
    ranges = dict.fromkeys(thresholds, _UNKNOWN)
    answers = unknown = 0
    for name, outcomes in zip(dataset.names, outcomes_of(dataset, detections, 0, estimate), strict=True):
        if name in thresholds:
            ranges[name], (some, open_) = _ranges(outcomes, thresholds[name])
            answers, unknown = answers + some, unknown + open_
    boxes = f"{sum(dataset.box_counts()):,} boxes in {len(dataset.samples):,} images"
    basis = f"The ranges rest on {boxes}, from {_ORIGINS[source]}, and are estimates for images like those."
    advice = "More labelled images would narrow them."
    if unknown:
        basis += f" {unknown:,} of the {answers:,} detections may be false alarms or unlabelled objects."
        advice = (
            "To narrow them, run `fsod-deploy calibrate` on fully labelled images, or pass such images to --val. "
            "If every object in your images has its box, say so with --complete-image '*'."
        )
    return Expected(ranges, basis, advice)


def _ranges(outcomes: Outcomes, threshold: float) -> tuple[dict[str, list[float]], tuple[int, int]]:
    """Also how many detections there are, and how many of them nobody can judge.

    The low end of precision takes those for false, and the high end for true. One on another class's box is false.
    """
    answers, boxes = [match for match in outcomes.matches if match.score >= threshold], outcomes.ground_truth
    hits = sum(match.true_positive for match in answers)
    unknown = sum(not match.evaluated and match.confused_with is None for match in answers)
    in_images = [match.image for match in answers]
    precision = [_wilson(hits, in_images)[0], _wilson(hits + unknown, in_images)[1]]
    return {"precision": precision, "recall": _wilson(hits, [box.image for box in boxes])}, (len(answers), unknown)


def _wilson(successes: int, images: Sequence[int]) -> list[float]:
    """Wilson's interval for a share of some trials, given as the image of each, rounded outwards."""
    if not images:
        return [0.0, 1.0]
    neighbours = float(np.square(np.bincount(images)).sum()) / len(images) - 1
    share, spread = successes / len(images), _Z**2 * (1 + _CORRELATION * neighbours) / len(images)
    middle, reach = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    low, high = (round(100 * (middle + side * reach) / (1 + spread), 6) for side in (-1, 1))
    return [math.floor(low) / 100, math.ceil(high) / 100]


def range_text(ends: Sequence[float]) -> str:
    return f"{100 * ends[0]:.0f} to {100 * ends[1]:.0f}"
