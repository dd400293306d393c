"""Each class's score threshold, from detections on held-out images."""

from collections.abc import Sequence

import numpy as np

from ..data import Dataset
from ..runtime import Detections
from .matching import outcomes_of

_RANGE = (0.05, 0.9)
# A class's own threshold is averaged with the one for all classes together, which weighs as this many hits.
_POOLED_WEIGHT = 5


def choose_thresholds(dataset: Dataset, detections: Sequence[Detections], default: float) -> dict[str, float]:
    """The thresholds with the best F1 at IoU 0.5. Where nothing was found there is no evidence, and `default` stays."""
    outcomes = outcomes_of(dataset, detections, floor=_RANGE[0] / 2)
    matches = {name: one.evaluated for name, one in zip(dataset.names, outcomes, strict=True)}
    counts = dataset.box_counts()
    pooled = _best_f1([match for some in matches.values() for match in some], sum(counts)) or default
    thresholds = {}
    for (name, some), count in zip(matches.items(), counts, strict=True):
        hits = sum(hit for _, hit in some)
        weight = hits / (hits + _POOLED_WEIGHT)
        blend = (_best_f1(some, count) or pooled) ** weight * pooled ** (1 - weight)
        thresholds[name] = round(float(np.clip(blend, *_RANGE)), 3)
    return thresholds


def _best_f1(matches: Sequence[tuple[float, bool]], boxes: int) -> float | None:
    """The score midway, on a log scale, between the last detection worth keeping and the next."""
    if not any(hit for _, hit in matches):
        return None
    scores, hits = np.array(sorted(matches, reverse=True)).T
    separable = np.append(scores[1:] < scores[:-1], True)  # no threshold parts equal scores
    last = int(np.argmax(separable * hits.cumsum() / (np.arange(1, len(hits) + 1) + boxes)))
    return float(np.sqrt(scores[last] * np.append(scores, _RANGE[0] / 2)[last + 1]))
