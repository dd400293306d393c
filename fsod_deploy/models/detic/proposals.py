"""From CenterNet's outputs to a fixed number of proposals."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..boxes import exact_nms, fixed_point_nms, operator_nms, take_rows
from ..graph import constant
from ..ranking import only_best, stable_topk
from .centernet import Cells

_LEAST_HEAT = math.log(1e-4 / (1 - 1e-4))
_LEAST_SIDE = 0.01
_NMS_IOU = 0.9


class Limits(NamedTuple):
    per_level: int  # cells taken from each level
    candidates: int  # of those, the best that enter NMS
    proposals: int  # of the survivors, the best that are kept
    rounds: int  # of NMS, in a graph


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4], best first and not clipped; unused rows are zero
    scores: Tensor  # [B, R]; zero in unused rows
    nms_converged: Tensor  # [B, 1]


def propose(
    heatmap: Tensor, distances: Tensor, cells: Cells, limits: Limits, *, static: bool = False, by_operator: bool = False
) -> Proposals:
    """R is `limits.proposals`, or the number of candidates where a tiny canvas has fewer.

    With `static`, no shape depends on the data, and NMS has a fixed number of rounds unless it is `by_operator`.
    """
    heatmap, chosen = _candidates(heatmap, cells, limits, static)
    count = heatmap.shape[1]
    boxes = take_rows(_boxes(distances, cells), chosen)
    eligible = (heatmap > _LEAST_HEAT).float()
    priority = constant(np.arange(count, 0, -1, dtype=np.float32), heatmap)
    if by_operator:
        kept, changed = operator_nms(boxes, eligible, priority, _NMS_IOU, limits.proposals), torch.zeros_like(eligible)
    elif static:
        kept, changed = fixed_point_nms(boxes, eligible, _NMS_IOU, limits.rounds)
    else:
        kept, changed = exact_nms(boxes, eligible, _NMS_IOU), torch.zeros_like(eligible)

    taken, rows = (kept * priority).topk(min(limits.proposals, count), dim=1)  # only unused rows tie
    used = (taken > 0).float()
    # Changes after the last proposal cannot alter the answer.
    nms_converged = ((changed * priority).amax(1, keepdim=True) < taken[:, -1:].clamp(min=1.0)).float()
    return Proposals(
        take_rows(boxes, rows) * used[..., None], heatmap.gather(1, rows).sigmoid().sqrt() * used, nms_converged
    )


def _candidates(heatmap: Tensor, cells: Cells, limits: Limits, static: bool) -> tuple[Tensor, Tensor]:
    """The heatmap and the number of the best cells, each [B, N], best first."""
    sizes = [rows * columns for rows, columns in cells.shapes]
    firsts = np.cumsum([0, *sizes[:-1]])
    order = constant(
        np.concatenate([first + _shuffled(size) for first, size in zip(firsts, sizes, strict=True)]), heatmap
    )
    levels = heatmap.index_select(1, order).split(sizes, dim=1)
    taken = torch.cat([only_best(level, limits.per_level, static=static) for level in levels], 1)
    count = min(limits.candidates, sum(min(size, limits.per_level) for size in sizes))
    values, places = stable_topk(taken, count, static=static)
    return values, order[places]


@lru_cache(maxsize=64)
def _shuffled(count: int) -> NDArray[np.int64]:
    """The order in which a level's cells win ties. NumPy promises never to change this generator.

    All cells of a flat area tie. In reading order each box would wait for its neighbour's fate, and NMS would
    need a round per cell of the row; shuffled, it needs a handful.
    """
    return np.random.RandomState(0).permutation(count).astype(np.int64)


def _boxes(distances: Tensor, cells: Cells) -> Tensor:
    before, after = (distances * constant(cells.strides, distances)).split([2, 2], dim=2)
    centres = constant(cells.centres, distances)
    low = centres - before
    return torch.cat([low, torch.maximum(centres + after, low + _LEAST_SIDE)], 2)
