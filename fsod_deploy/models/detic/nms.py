"""Greedy NMS over N boxes that are sorted best first, in three forms that keep the same boxes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.onnx.ops import symbolic
from torchvision.ops import nms

from .graph import constant


def exact_nms(boxes: Tensor, eligible: Tensor, iou: float) -> Tensor:
    """From boxes [B, N, 4] and 0/1 floats [B, N] to 0/1 floats [B, N] that mark the survivors."""
    kept = torch.zeros_like(eligible)
    for image, flags in enumerate(eligible):
        (rows,) = torch.nonzero(flags, as_tuple=True)
        kept[image, rows[nms(boxes[image, rows], -rows.float(), iou)]] = 1
    return kept


def operator_nms(boxes: Tensor, eligible: Tensor, priority: Tensor, iou: float, most: int) -> Tensor:
    """The same by ONNX's own operator, which stops at `most` survivors an image. It can only be exported.

    `priority` [N] falls from N to 1.
    """
    flags = eligible[:, None]
    limits = torch.tensor([most]), torch.tensor([iou]), torch.tensor([0.5])
    unknown: Any = eligible.sum().long().item()  # it only stands for a size that comes with the data
    picked = symbolic("NonMaxSuppression", (boxes, flags * priority, *limits), dtype=torch.int64, shape=(unknown, 3))
    ones = symbolic("GatherND", (flags, picked), dtype=flags.dtype, shape=(unknown,))
    return symbolic("ScatterND", (torch.zeros_like(flags), picked, ones), dtype=flags.dtype, shape=flags.shape)[:, 0]


def fixed_point_nms(boxes: Tensor, eligible: Tensor, iou: float, rounds: int) -> tuple[Tensor, Tensor]:
    """The same with static shapes and no control flow. Also returns 1 for each box that the last round changed.

    Each round keeps the boxes that no better, kept box overlaps. A box depends on better ones only, so all
    that come before the first change are final.
    """
    count = boxes.shape[1]
    x1, y1, x2, y2 = boxes.split([1] * 4, dim=2)  # each [B, N, 1]
    width = (torch.minimum(x2, x2.transpose(1, 2)) - torch.maximum(x1, x1.transpose(1, 2))).relu()
    height = (torch.minimum(y2, y2.transpose(1, 2)) - torch.maximum(y1, y1.transpose(1, 2))).relu()
    shared, area = width * height, (x2 - x1) * (y2 - y1)
    rank = constant(np.arange(count, dtype=np.float32), boxes)
    suppresses = ((shared / (area + area.transpose(1, 2) - shared) > iou) & (rank[:, None] < rank)).float()

    start = before = kept = eligible[:, None]
    for _ in range(rounds):
        before, kept = kept, (start - kept @ suppresses).relu()
    return kept.reshape(-1, count), (kept - before).abs().reshape(-1, count)
