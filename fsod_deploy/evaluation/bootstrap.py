"""AP on resampled images. A match never leaves its image, so drawing an image twice only doubles its weight."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from .average_precision import Ranking

RESAMPLES = 1000
_RECALLS = np.linspace(0, 1, 101)
_BLOCK = 100_000  # values at a time, which stay in the processor's cache


def draw_weights(images: int, resamples: int = RESAMPLES) -> NDArray[np.float32]:
    """[images, 1 + resamples]: how often each image is drawn. The first column is the data as it is."""
    random = np.random.default_rng(0)
    weights = np.ones((images, 1 + resamples), np.float32)
    for column in weights.T[1:]:
        column[:] = np.bincount(random.integers(images, size=images), minlength=images)
    return weights


def weighted_ap(ranking: Ranking, weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """One class's AP for each column of `weights`, with NaN where none of its boxes is drawn."""
    boxes = weights[ranking.boxes].sum(axis=0, dtype=np.float64)
    total = np.zeros(len(boxes))
    for hits, false in zip(ranking.hits, ranking.false, strict=True):
        if not (count := int(hits.sum())):
            continue
        next_hit = np.cumsum(hits)
        ahead = false & (next_hit < count)
        entries = np.ones(ahead.sum(), np.float32), (next_hit[ahead], ranking.images[ahead])
        false_before = sparse.csr_array(entries, shape=(count, len(weights))) @ weights
        own, step = weights[ranking.images[hits]], max(16, _BLOCK // count)
        for start in range(0, len(boxes), step):
            some = slice(start, start + step)
            total[some] += _interpolated(own[:, some], false_before[:, some], boxes[some])
    return np.where(boxes > 0, 100 * total / len(ranking.hits), np.nan)


def _interpolated(
    hits: NDArray[np.float32], false_before: NDArray[np.float32], boxes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """COCO's mean precision at 101 recalls. A row has one hit's weight, and that of the false ones since the last."""
    true, false = hits.cumsum(axis=0, dtype=np.float64), false_before.cumsum(axis=0, dtype=np.float64)
    precision = np.maximum.accumulate((true / np.maximum(true + false, 1))[::-1], axis=0)[::-1]
    recall = true / np.maximum(boxes, 1)
    nearest = (100 * recall + 0.5).astype(np.intp)
    reached = nearest + (_RECALLS[nearest] <= recall)
    return (precision * np.diff(reached, axis=0, prepend=0)).sum(axis=0) / len(_RECALLS)


def interval(found: float, resampled: NDArray[np.float64], images: int) -> tuple[float, float]:
    """A difference's 95% interval. It spans both the percentile interval and Student's, since with rare classes either
    alone is too narrow. Both are widened for the number of images, as few images understate their own spread."""
    deviations = special.stdtrit(images - 1, 0.975) * np.sqrt(images / (images - 1))
    low, high = np.nanquantile(resampled, special.ndtr([-deviations, deviations]))
    half = deviations * np.nanstd(resampled)
    return float(max(min(low, found - half), -100)), float(min(max(high, found + half), 100))
