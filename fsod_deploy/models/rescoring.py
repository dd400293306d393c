"""A head whose best boxes go through the second stage."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data import SAME_OBJECT_IOU
from .boxes import fixed_point_nms, pairwise_iou, take_rows
from .interface import PIXELS, Features, Form, Head, Loss, Predictions
from .ranking import stable_topk
from .second_stage import CropPredictions, SecondStage, apply_deltas
from .targets import Target

# Heads answer several times for one object, so the boxes to look at are chosen among this many times as many.
_CHOICE = 8


class Trust(NamedTuple):
    """How far the second stage overrules the head."""

    weight: float  # its share in the geometric mean of the two scores
    naming: bool = False  # whether it alone names a box, and the head's best score stands for every class
    refinement: float = 0  # the share of the way to its box

    def scores(self, first: Tensor, second: Tensor) -> Tensor:
        if first.requires_grad or second.requires_grad:  # a power of zero has no finite gradient
            first, second = first.clamp(min=1e-12), second.clamp(min=1e-12)
        if self.naming:
            first = first.amax(dim=-1, keepdim=True)
        return first ** (1 - self.weight) * second**self.weight

    def applied(self, boxes: Tensor, scores: Tensor, chosen: Tensor, second: CropPredictions) -> tuple[Tensor, Tensor]:
        """`boxes` [B, R, 4] and `scores` [B, R, C], after the `chosen` box [B, K, 4] that each repeats, if any."""
        iou, nearest = pairwise_iou(boxes, chosen).max(dim=2)
        repeats = iou[..., None] > SAME_OBJECT_IOU
        if self.refinement:
            refined = take_rows(apply_deltas(chosen, second.deltas), nearest)
            boxes = torch.where(repeats, boxes + self.refinement * (refined - boxes), boxes)
        return boxes, torch.where(repeats, self.scores(scores, take_rows(second.logits.sigmoid(), nearest)), scores)


class RescoringHead(Head):
    def __init__(self, head: Head, stage: SecondStage, boxes: int, score_step: float, trust: Trust) -> None:
        super().__init__()
        self.head, self.stage, self.boxes, self.score_step, self.trust = head, stage, boxes, score_step, trust

    def in_form(self, form: Form) -> "RescoringHead":
        return RescoringHead(self.head.in_form(form), self.stage, self.boxes, self.score_step, self.trust)

    def float_layers(self) -> Iterable[nn.Module]:
        return [*self.head.float_layers(), *self.stage.float_layers()]

    def half_output_layers(self) -> Iterable[nn.Module]:
        return self.head.half_output_layers()

    def forward(self, features: Features) -> Predictions:
        first = self.head(features)
        chosen = distinct_boxes(first.boxes, first.scores.amax(dim=2), self.boxes, self.score_step)
        boxes, scores = self.trust.applied(first.boxes, first.scores, chosen, self._second(features, chosen))
        return first._replace(boxes=boxes, scores=scores)

    def proposals(self, features: Features) -> Tensor:
        return self.head.proposals(features)

    def classify(self, features: Features, boxes: Tensor) -> Tensor:
        probs = self._second(features, boxes[None]).logits[0].sigmoid()
        return self.trust.scores(self.head.classify(features, boxes), probs)

    def losses(
        self, examples: Sequence[Features], targets: Sequence[Target], generators: Sequence[torch.Generator]
    ) -> dict[str, Loss]:
        return self.head.losses(examples, targets, generators)

    def _second(self, features: Features, boxes: Tensor) -> CropPredictions:
        rows = self.stage(self.stage.crops(features[PIXELS], boxes))
        return CropPredictions(*(one.reshape(-1, boxes.shape[1], one.shape[1]) for one in rows))


def distinct_boxes(boxes: Tensor, scores: Tensor, count: int, score_step: float) -> Tensor:
    """The best `count` of `boxes` [B, R, 4] that repeat no better one, by Fast NMS, which needs no loop.

    On a plain background, scores differ by less than runtimes do. Rounded to `score_step`, they tie in every runtime.
    """
    scores = (scores / score_step).round() if score_step else scores
    scores, rows = stable_topk(scores, min(_CHOICE * count, boxes.shape[1]), static=True)
    boxes, ones = take_rows(boxes, rows), torch.ones_like(scores)
    kept, _ = fixed_point_nms(boxes, ones, SAME_OBJECT_IOU, rounds=1)
    return take_rows(boxes, (kept * boxes.shape[1] - ones.cumsum(1)).topk(min(count, boxes.shape[1]), dim=1).indices)
