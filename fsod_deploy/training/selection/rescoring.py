"""Whether a run serves the second stage, and how far it is trusted: the held-out AP must pay for its arithmetic."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import nms
from ...evaluation import held_out_score
from ...models import CropPredictions, Trust, distinct_boxes
from ...runs import SecondStageRecord
from ...runtime import Decoding, Detections
from ..context import Context
from ..fitting.cost import gigaflops_of_crops
from ..fitting.state import State
from ..fitting.trainer import Trainer
from ..labels import Labels
from ..teaching.candidates import Candidates, images_of
from ..teaching.round import best_refinement
from .cross_validation import Selection

_TRUSTS = Trust(0.25), Trust(0.5), Trust(0.6, naming=True)
# The AP that it must gain: for the noise, and for each time that it adds the network's arithmetic again.
_LEAST_GAIN, _GAIN_PER_COST = 1.0, 1.5
# It looks at this many boxes for each object in a crowded image, within these ends.
_BOXES_PER_OBJECT, _FEWEST, _MOST = 1.5, 8, 64
_SCORE_STEP = 2.0**-14


class Tried(NamedTuple):
    selection: Selection
    kept: tuple[SecondStageRecord, State] | None
    gain: float  # in held-out AP
    gigaflops: float


def try_rescoring(
    context: Context, trainer: Trainer, labels: Labels, selection: Selection, network_gigaflops: float
) -> Tried:
    """With infinite `network_gigaflops`, its time does not count."""
    shots, second_stage, canvas = trainer.shots, context.second_stage, trainer.network.canvas
    # It learns best from the mistakes of a head that has not seen the image.
    proposals = selection.by_shot()
    images = list(proposals)
    rest = [image for image in trainer.surveyed if image not in proposals]
    proposals |= zip(rest, trainer.detect(selection.state, shots.take(rest).samples), strict=True)

    def measure() -> Tried:
        second_stage.fit(labels.dataset, proposals, canvas, trainer.recipe.steps, last=True)
        count, held_out = trainer.recipe.second_look or _enough_boxes(labels), selection.held_out
        chosen = [_best_boxes(found, count) for found in selection.detections]
        rows, boxes, sizes = images_of(chosen), torch.cat(chosen), list(map(len, chosen))
        if selection.folds:
            second = second_stage.predict(shots.samples, torch.tensor(images)[rows], boxes, canvas, selection.folds)
        else:
            second = second_stage.predict(held_out.samples, rows, boxes, canvas)
        refinement = best_refinement(held_out, Candidates.unscored(rows, boxes, held_out), second.deltas)
        by_image = list(map(CropPredictions, second.logits.split(sizes), second.deltas.split(sizes)))
        answers = {
            trust: [
                _rescored(*one, trust, trainer.decoding)
                for one in zip(selection.detections, chosen, by_image, strict=True)
            ]
            for trust in (one._replace(refinement=refinement) for one in _TRUSTS)
        }
        metrics = {trust: held_out_score(held_out, detections) for trust, detections in answers.items()}
        trust = max(metrics, key=lambda one: metrics[one].ap)

        stage = second_stage.stage
        gain, cost = metrics[trust].ap - selection.after.ap, gigaflops_of_crops(stage, count)
        if gain < _LEAST_GAIN + _GAIN_PER_COST * cost / network_gigaflops:
            return Tried(selection, None, gain, cost)
        record = SecondStageRecord(
            boxes=count,
            score_step=_SCORE_STEP,
            encoder=context.encoder_folder,
            encoder_key=stage.encoder_key,
            patches=stage.patches,
            margin=stage.margin,
            **trust._asdict(),
        )
        return Tried(
            replace(selection, detections=answers[trust], rescored=metrics[trust]),
            (record, second_stage.state()),
            gain,
            cost,
        )

    return trainer.comm.on_main(measure)


def _enough_boxes(labels: Labels) -> int:
    objects = [len(sample.boxes) + sample.found.confidences.sum() for sample in labels.dataset.samples]
    return min(_FEWEST * math.ceil(_BOXES_PER_OBJECT * max(np.quantile(objects, 0.9), 1) / _FEWEST), _MOST)


def _best_boxes(found: Detections, count: int) -> Tensor:
    boxes, scores = torch.tensor(found.boxes), torch.tensor(found.scores)
    return distinct_boxes(boxes[None], scores[None], count, _SCORE_STEP)[0] if len(found) else boxes


def _rescored(
    found: Detections, chosen: Tensor, second: CropPredictions, trust: Trust, decoding: Decoding
) -> Detections:
    """The detections of one image, as a head with that second stage would give them."""
    if not len(found):
        return found
    count = len(decoding.classes)
    table = torch.eye(count)[torch.tensor(found.classes).long()] * torch.tensor(found.scores)[:, None]
    second = CropPredictions(second.logits[None], second.deltas[None])
    applied = trust.applied(torch.tensor(found.boxes)[None], table[None], chosen[None], second)
    boxes, scores = (one[0].numpy() for one in applied)
    rows, classes = np.nonzero(scores > decoding.floor)
    order = np.argsort(-scores[rows, classes], kind="stable")
    order = order[nms(boxes[rows[order]], decoding.nms_iou, classes[order], decoding.max_detections)]
    return decoding.detections(boxes[rows[order]], scores[rows, classes][order], classes[order].astype(np.int32))
