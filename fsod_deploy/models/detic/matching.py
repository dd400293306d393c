"""Which labelled box a region stands for, and which regions a training step looks at."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from ..targets import Target

# Per stage, the least IoU of a foreground region.
_MATCH_IOU = (0.6, 0.7, 0.8)


def match(regions: Tensor, target: Target, stage: int) -> tuple[Tensor, Tensor]:
    """Labels [R] from 0 to C, and the boxes [R, 4] that the foreground ones should move to."""
    background = len(target.negatives)
    if not len(target.boxes):
        return target.classes.new_full((len(regions),), background), regions
    iou, nearest = box_iou(regions, target.boxes).max(1)
    return torch.where(iou >= _MATCH_IOU[stage], target.classes[nearest], background), target.boxes[nearest]


def sample(regions: Tensor, target: Target, count: int, generator: torch.Generator) -> Tensor:
    """The rows of up to `count` regions, of which at most a quarter are foreground."""

    def draw(among: Tensor, most: int) -> Tensor:
        (rows,) = torch.nonzero(among, as_tuple=True)
        return rows[torch.randperm(len(rows), generator=generator)[:most].to(rows.device)]

    labels, _ = match(regions, target, stage=0)
    is_foreground = labels < len(target.negatives)
    foreground = draw(is_foreground, max(count // 4, 1))
    return torch.cat([foreground, draw(~is_foreground, count - len(foreground))])
