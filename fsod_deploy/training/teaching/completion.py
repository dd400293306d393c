"""Label completion: a detector finds candidates in images that are new to it, and the second stage names them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from ...models import CropPredictions
from ...progress import log, notice
from ...runtime import Detections
from ..fitting.loop import preliminary
from ..fitting.trainer import Trainer
from ..folds import unlabelled_shares
from ..labels import CONFIDENT, Labels, Round
from ..second_stage.trainer import SecondStageTrainer
from .candidates import Boxes
from .merging import merged
from .outside import Outside
from .round import complete
from .teachers import with_others

_FOLD_STEPS = 0.35  # a fold's steps in a round of completion, as a share of the recipe's


def images_to_complete(trainer: Trainer) -> list[int]:
    """Of a large labelled set, only the surveyed images. The rest keep their pseudo-negatives."""
    return [*trainer.surveyed, *range(len(trainer.shots), len(trainer.pool))]


def searched_by(trainer: Trainer, folds: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each fold's network, the fold and a share of the images that are in no fold."""
    rest, count = sorted(set(trainer.surveyed).difference(*folds)), len(folds)
    shares = unlabelled_shares(trainer.pool, len(trainer.shots), count)
    return [[*fold, *rest[number::count], *shares[number]] for number, fold in enumerate(folds)]


def detect_by_folds(trainer: Trainer, labels: Labels, title: str, *, others: bool = True) -> dict[int, Detections]:
    """In each of `labels`' images, after a short training without it. The `others`, of no fold, are shared out."""
    samples, folds, steps = labels.dataset.samples, trainer.folds, math.ceil(_FOLD_STEPS * trainer.recipe.steps)
    found: dict[int, Detections] = {}
    for number, (fold, images) in enumerate(zip(folds, searched_by(trainer, folds) if others else folds, strict=True)):
        with preliminary():
            own = f"{title}, fold {number + 1} of {len(folds)}"
            state = trainer.fit(labels, fold, steps=steps, stops={steps}, title=own).states[steps]
        found |= zip(images, trainer.detect(state, [samples[image] for image in images]), strict=True)
    return found


@dataclass(frozen=True)
class Completer:
    second_stage: SecondStageTrainer
    outside: Outside  # further teachers, whose boxes are candidates too

    def by_folds(self, trainer: Trainer, labels: Labels) -> Labels:
        """With a frozen trunk. It stops at the first round that finds nothing to train on."""
        trainer = trainer.with_recipe(hflip=False, zoom_views=0)
        for number in range(1, trainer.recipe.completion_rounds + 1) if trainer.folds else ():
            found = detect_by_folds(trainer, labels, f"Completing the labels, round {number}")
            labels = self.completed(trainer, labels, found, trainer.folds, searched_by(trainer, trainer.folds))
            if not any(len(mask.found) for mask in labels.masks()):
                break
        return labels

    def completed(
        self,
        trainer: Trainer,
        labels: Labels,
        detections: Mapping[int, Detections],
        folds: Sequence[Sequence[int]],
        named: Sequence[Sequence[int]] | None = None,
    ) -> Labels:
        """The `detections` are by networks that did not learn from `folds`. Each fold's second stage names the boxes
        in the fold, or in its images among the `named`, and the one that has seen every shot names the others.

        A trained trunk makes other mistakes than the earlier round, so the two are merged. A frozen one repeats them,
        so the better round is taken.
        """
        round_ = trainer.comm.on_main(lambda: self._round(trainer, labels, detections, folds, named or folds))
        if round_ is None:
            notice("The model finds too few of your own boxes to be trusted with others, so it adds no labels.")
            return labels
        if labels.last and trainer.recipe.trains_trunk:
            round_ = merged(labels.last, round_)
        elif labels.last and round_.f1 < labels.last.f1:
            log.info("This round finds your own boxes less well than the last, so the last round's labels stay.")
            return labels
        labels = labels.after(round_, CONFIDENT if trainer.recipe.trains_trunk else round_.cautious_confidence)
        counts = [len(mask.found) for mask in labels.masks()]
        log.info("Found %d unlabelled objects to train on, in %d images.", sum(counts), sum(map(bool, counts)))
        return labels

    def _round(
        self,
        trainer: Trainer,
        labels: Labels,
        own: Mapping[int, Detections],
        folds: Sequence[Sequence[int]],
        named: Sequence[Sequence[int]],
    ) -> Round | None:
        images, canvas, dataset = sorted(own), trainer.network.canvas, labels.dataset
        others = [[answers[image] for image in images] for answers in (ask() for ask in self.outside.values())]
        detections = with_others([own[image] for image in images], others, trainer.decoding)

        def predictions(boxes: Boxes) -> CropPredictions:
            self.second_stage.fit(dataset, dict(zip(images, detections, strict=True)), canvas, trainer.recipe.steps)
            return self.second_stage.predict(
                dataset.samples, torch.tensor(images)[boxes.images], boxes.boxes, canvas, named
            )

        held_out = [images.index(image) for image in chain.from_iterable(folds)]
        round_ = complete(dataset.take(images), detections, held_out, predictions)
        return round_ and round_.among(len(dataset), images)
