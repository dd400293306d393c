"""Each loss by step, as lines for the report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_MOST_POINTS = 100


class LossCurve(NamedTuple):
    name: str
    steps: int
    highest: float
    lines: dict[str, list[tuple[float, float]]]  # by training: shares of `steps` and of `highest`


def loss_curves(trainings: Mapping[str, Mapping[str, Sequence[float]]]) -> list[LossCurve]:
    """A point is the mean of neighbouring steps, as one batch's loss is noisy."""
    names = dict.fromkeys(name for history in trainings.values() for name in ("total_loss", *history) if name != "lr")
    curves = []
    for name in names:
        series = {title: np.array(list(enumerate(history[name], 1))) for title, history in trainings.items()}
        lines = {
            title: np.array([part.mean(axis=0) for part in np.array_split(rows, min(len(rows), _MOST_POINTS))])
            for title, rows in series.items()
        }
        steps, highest = max(map(len, series.values())), max(line[:, 1].max() for line in lines.values())
        scaled = {title: [(x / steps, y / (highest or 1)) for x, y in line.tolist()] for title, line in lines.items()}
        curves.append(LossCurve(name, steps, float(highest), scaled))
    return curves
