"""Each class's score threshold, from detections on held-out images."""

from collections.abc import Sequence

import numpy as np

from ..data import Dataset
from ..runtime import Detections
from .found import Estimate
from .matching import outcomes_of

_LOWEST, _HIGHEST = 0.05, 0.9
# A class's own threshold is averaged with the one for all classes together, which weighs as this many hits.
_POOLED_WEIGHT = 5


def choose_thresholds(
    dataset: Dataset,
    detections: Sequence[Detections],
    default: float,
    floor: float = _LOWEST,
    estimate: Estimate | None = None,
) -> dict[str, float]:
    """The thresholds with the best F1 at IoU 0.5. Where nothing was found there is no evidence, and `default` stays.

    Partial labels hide the false alarms that low scores bring, unless an `estimate` stands in for the missing ones.
    Only then, or on full labels, do thresholds go down to the model's `floor`.
    """
    lowest = min(floor, _LOWEST) if dataset.fully_labelled or estimate else _LOWEST
    outcomes = outcomes_of(dataset, detections, lowest / 2, estimate)
    matches = {
        name: one.estimated if estimate else one.evaluated for name, one in zip(dataset.names, outcomes, strict=True)
    }
    counts = [len(one.ground_truth) + one.unlabelled for one in outcomes]
    pooled = _best_f1([match for some in matches.values() for match in some], sum(counts), lowest) or default
    thresholds = {}
    for (name, some), count in zip(matches.items(), counts, strict=True):
        hits = sum(hit for _, hit in some)
        weight = hits / (hits + _POOLED_WEIGHT)
        blend = (_best_f1(some, count, lowest) or pooled) ** weight * pooled ** (1 - weight)
        thresholds[name] = round(float(np.clip(blend, lowest, _HIGHEST)), 3 if blend >= _LOWEST else 4)
    return thresholds


def thresholds_for_precision(
    dataset: Dataset, detections: Sequence[Detections], precision: float
) -> dict[str, float | None]:
    """Per class, the threshold that finds most at that precision, or None if none reaches it.

    A detection that nobody can judge counts as false, so that partial labels never flatter a threshold.
    """
    thresholds: dict[str, float | None] = {}
    for name, outcomes in zip(dataset.names, outcomes_of(dataset, detections), strict=True):
        scores = np.array([match.score for match in outcomes.matches])
        hits = np.cumsum([match.true_positive for match in outcomes.matches])
        separable = scores > np.append(scores[1:], 0)
        found = hits * (separable & (hits >= precision * np.arange(1, len(hits) + 1)))
        thresholds[name] = float(scores[found.argmax()]) if found.any() else None
    return thresholds


def _best_f1(matches: Sequence[tuple[float, float]], boxes: float, lowest: float) -> float | None:
    """The score midway, on a log scale, between the last detection worth keeping and the next."""
    if not any(hit for _, hit in matches):
        return None
    scores, hits = np.array(sorted(matches, reverse=True)).T
    separable = np.append(scores[1:] < scores[:-1], True)  # no threshold parts equal scores
    last = int(np.argmax(separable * hits.cumsum() / (np.arange(1, len(hits) + 1) + boxes)))
    return float(np.sqrt(scores[last] * np.append(scores, lowest / 2)[last + 1]))
