"""Which labelled box a region stands for, and which regions a training step looks at."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..targets import Target

# Per stage, the least IoU of a foreground region.
_MATCH_IOU = (0.6, 0.7, 0.8)


class Matches(NamedTuple):
    """Per region. All but the labels are the nearest labelled box's, and only count in the foreground."""

    labels: Tensor  # [R], from 0 to C
    gt_boxes: Tensor  # [R, 4]
    confidences: Tensor  # [R]


def match(regions: Tensor, target: Target, stage: int) -> Matches:
    background = len(target.negatives)
    if not len(target.boxes):
        return Matches(target.classes.new_full((len(regions),), background), regions, regions.new_ones(len(regions)))
    iou, nearest = box_iou(regions, target.boxes).max(1)
    confidences = target.confidences[nearest]
    # A found box is too inexact to tell the later stages that a better one is background.
    needed = torch.where(confidences < 1, _MATCH_IOU[0], _MATCH_IOU[stage])
    return Matches(torch.where(iou >= needed, target.classes[nearest], background), target.boxes[nearest], confidences)


def sample(regions: Tensor, target: Target, count: int, generator: torch.Generator) -> Tensor:
    """The rows of up to `count` regions, of which at most a quarter are foreground."""

    def draw(among: Tensor, most: int) -> Tensor:
        (rows,) = torch.nonzero(among, as_tuple=True)
        return rows[torch.randperm(len(rows), generator=generator)[:most].to(rows.device)]

    labels = match(regions, target, stage=0).labels
    is_foreground = labels < len(target.negatives)
    foreground = draw(is_foreground, max(count // 4, 1))
    return torch.cat([foreground, draw(~is_foreground, count - len(foreground))])
