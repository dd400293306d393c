"""Whether two sets of detections are the same, within the limits of a precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from ..runtime import Detections

_CONFIDENT = 0.1
_AT_LEAST = 20
# A box of a few pixels can lose its IoU to a rounding error, so one this close on every side always matches.
_SAME_PIXELS = 0.01


class Limits(NamedTuple):
    matched: float
    iou: float
    score: float
    ap_lost: float


LIMITS = {
    "fp32": Limits(0.99, 0.99, 0.002, 0.2),
    "fp16": Limits(0.97, 0.9, 0.02, 0.2),
    "int8": Limits(0.9, 0.8, 0.1, 0.5),
}


@dataclass(frozen=True)
class Agreement:
    compared: int
    matched: int
    worst_score_error: float  # among the matched

    @property
    def share(self) -> float:
        return self.matched / self.compared if self.compared else 1.0


def agreement(expected: Sequence[Detections], found: Sequence[Detections], limits: Limits) -> Agreement:
    """Compare both ways, so that lost and invented detections count alike, and return the worse."""
    results = []
    for asked, answering in ((expected, found), (found, expected)):
        pairs = [_match(one, other, limits) for one, other in zip(asked, answering, strict=True)]
        errors = [error for _, some in pairs for error in some]
        results.append(Agreement(sum(count for count, _ in pairs), len(errors), max(errors, default=0.0)))
    return min(results, key=lambda result: result.share)


def _match(asked: Detections, answering: Detections, limits: Limits) -> tuple[int, list[float]]:
    """How many of `asked` are compared, and the score errors of those that have a partner of their own."""
    count = min(max(int((asked.scores > _CONFIDENT).sum()), _AT_LEAST), len(asked))
    boxes = asked.boxes[:count]
    errors = np.abs(asked.scores[:count, None] - answering.scores)
    overlapping = box_iou(torch.tensor(boxes), torch.tensor(answering.boxes)).numpy() >= limits.iou
    alike = (
        (asked.classes[:count, None] == answering.classes)
        & (errors <= limits.score)
        & (overlapping | (np.abs(boxes[:, None] - answering.boxes).max(axis=2) <= _SAME_PIXELS))
    )
    rows, columns = linear_sum_assignment(np.where(alike, errors - 1, 0))
    return count, errors[rows, columns][alike[rows, columns]].tolist()
