"""One set of found boxes from two rounds of label completion. It is better than either if their models differ."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...data import SAME_OBJECT_IOU, FoundBoxes, pairwise_iou
from ..labels import Round

# At equal F1 the later round counts this many times as much, so that a box which only it is sure of is trained on.
_LATER = 1.5


def merged(earlier: Round, later: Round) -> Round:
    """Each counts by the square of its F1 on held-out images. The evidence for each class is the better one's."""
    old, new = earlier.f1**2, _LATER * later.f1**2
    share = new / (old + new) if old else 1
    found = [_mean(*pair, share) for pair in zip(earlier.found, later.found, strict=True)]
    return Round(found, (later if later.f1 >= earlier.f1 else earlier).tallies)


def _mean(first: FoundBoxes, second: FoundBoxes, share: float) -> FoundBoxes:
    """With that `share` for the `second`. A box that one of them lacks has a confidence of 0 there."""
    ious = pairwise_iou(first.boxes, second.boxes) * (first.classes[:, None] == second.classes)
    rows, columns = linear_sum_assignment(ious * (ious > SAME_OBJECT_IOU), maximize=True)
    same = ious[rows, columns] > SAME_OBJECT_IOU
    kept, twins = rows[same], len(first) + columns[same]

    boxes = np.concatenate([first.boxes, second.boxes])
    confidences = np.concatenate([(1 - share) * first.confidences, share * second.confidences])
    confidences[kept] += confidences[twins]
    boxes[kept] += (boxes[twins] - boxes[kept]) * (confidences[twins] / confidences[kept])[:, None]
    confidences[twins] = 0
    return FoundBoxes(boxes, np.concatenate([first.classes, second.classes]), confidences)[confidences > 0]
