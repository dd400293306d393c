"""Choosing, on labels that training did not see, when to stop and how far to move from zero-shot.

Regularisation is chosen after training, as a *strength*: the share of the way from the starting weights to
the trained ones. One training per fold therefore serves every candidate, and strength 0 is zero-shot itself.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..data import Dataset, Sample, shared_images
from ..evaluation import Metrics, score
from ..runtime import Detections
from .loop import State, Trainer
from .recipe import Recipe

# Finds objects, at threshold 0, with the network as it is at that moment.
Detect = Callable[[Sequence[Sample]], list[Detections]]

MAX_HELD_OUT = 300
# A candidate must beat the recipe's own setting by this many standard errors, kept within this range of AP.
_STANDARD_ERRORS = 2
_NEEDED_GAIN = (0.2, 3.0)


class Candidate(NamedTuple):
    share: float  # of the steps
    strength: float

    def stop(self, steps: int) -> int:
        return max(1, round(steps * self.share))


AS_TRAINED = Candidate(1, 1)
ZERO_SHOT = Candidate(1, 0)


@dataclass(frozen=True)
class Selection:
    chosen: Candidate
    source: str  # what the figures come from: "cross-validation", "validation" or "training"
    held_out: Dataset
    metrics: dict[Candidate, Metrics]
    detections: list[Detections]  # of the chosen candidate, on `held_out`


def held_out_images(dataset: Dataset, seed: int, limit: int = MAX_HELD_OUT) -> list[int]:
    """The images on which candidates are scored: all of them, or a random `limit` with boxes first."""
    order = np.random.default_rng(seed).permutation(len(dataset.samples)).tolist()
    return sorted(sorted(order, key=lambda image: dataset.samples[image].crowd.all())[:limit])


def subset(dataset: Dataset, images: Sequence[int]) -> Dataset:
    return replace(dataset, samples=tuple(dataset.samples[image] for image in images))


def deal_folds(dataset: Dataset, images: Sequence[int], count: int) -> list[list[int]]:
    """Deal the images, rarest class first, so that every fold gets a share of each class."""
    totals = np.array(dataset.box_counts())

    def rarest(image: int) -> tuple[int, int]:
        return min(((totals[index], index) for index in dataset.samples[image].classes), default=(0, 0))

    order = sorted(images, key=rarest)
    return [sorted(order[fold::count]) for fold in range(min(count, len(order)))]


def _outside(dataset: Dataset, fold: Sequence[int]) -> list[int]:
    """The images that may be trained on while `fold` is held out: neither its own nor copies of them."""
    held = subset(dataset, fold).samples
    barred = {*held, *shared_images(dataset, held)}
    return [image for image, sample in enumerate(dataset.samples) if sample not in barred]


def held_out_labels(dataset: Dataset, folds: Sequence[Sequence[int]]) -> Dataset:
    """The folds' images in order. A class whose boxes are all in one fold is not scored there: that fold's
    training has none of them, so it says nothing about a training that has."""
    samples = []
    for fold in folds:
        rest = subset(dataset, _outside(dataset, fold))
        unlearned = [index for index, boxes in enumerate(rest.box_counts()) if not boxes]
        for sample in subset(dataset, fold).samples:
            kept = sample.with_rows(~np.isin(sample.classes, unlearned))
            samples.append(replace(kept, partial=kept.partial.union(unlearned)))
    return replace(dataset, samples=tuple(samples))


def train_and_select(
    trainer: Trainer, shots: Dataset, validation: Dataset | None, recipe: Recipe, detect: Detect, zero_shot: bool
) -> Selection:
    """Leave the network at the best candidate, trained on all of `shots`."""
    candidates = [AS_TRAINED]
    if recipe.stop_early and recipe.steps > 1:
        candidates.append(Candidate(0.5, 1))
    if zero_shot:
        candidates += [Candidate(1, strength) for strength in (*recipe.strengths, 0) if strength != 1]
    everything = range(len(shots.samples))
    folds = deal_folds(shots, held_out_images(shots, recipe.seed), recipe.folds)
    held_out = held_out_labels(shots, folds)
    found: dict[Candidate, list[Detections]] = {candidate: [] for candidate in candidates}

    def trial(training: Sequence[int], samples: Sequence[Sample], title: str) -> dict[int, State]:
        steps = math.ceil(recipe.steps * len(training) / len(everything))
        states = trainer.fit(training, steps, {candidate.stop(steps) for candidate in found}, title)
        for candidate, detections in found.items():
            trainer.apply(states[candidate.stop(steps)], candidate.strength)
            detections += detect(samples)
        return states

    states = None
    if validation:
        source, held_out = "validation", validation
        states = trial(everything, held_out.samples, "Training")
    elif any(held_out.box_counts()):
        source = "cross-validation"
        for number, fold in enumerate(folds, 1):
            rest = _outside(shots, fold)
            trial(rest, subset(shots, fold).samples, f"Cross-validation, fold {number} of {len(folds)}")
    else:
        source, held_out = "training", subset(shots, held_out_images(shots, recipe.seed, 24))
        found = {candidate: [] for candidate in candidates if candidate in (AS_TRAINED, ZERO_SHOT)}
        states = trial(everything, held_out.samples, "Training")

    metrics = {candidate: score(held_out, detections) for candidate, detections in found.items()}
    chosen = AS_TRAINED if source == "training" else choose(metrics, trusted=source == "validation")
    stop = chosen.stop(recipe.steps)
    if chosen == ZERO_SHOT:
        trainer.apply(trainer.start)
    else:
        trainer.apply((states or trainer.fit(everything, recipe.steps, {stop}, "Training"))[stop], chosen.strength)
    return Selection(chosen, source, held_out, metrics, found[chosen])


def choose(metrics: Mapping[Candidate, Metrics], trusted: bool) -> Candidate:
    """The recipe's own setting, unless another is better beyond the noise.

    On `trusted` labels, any loss against zero-shot is enough to give it up. The shots are not such labels: they are
    few, and a class is only scored in its own images, which hides the false alarms that training removes elsewhere.
    """
    best = max(metrics, key=lambda candidate: metrics[candidate].ap)
    own = metrics[AS_TRAINED]
    if trusted and ZERO_SHOT in metrics and own.ap < metrics[ZERO_SHOT].ap:
        return best
    pairs = zip(metrics[best].per_class.values(), own.per_class.values(), strict=True)
    gains = np.array([new - old for new, old in pairs if new is not None and old is not None])
    error = gains.std(ddof=1) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
    return best if gains.mean() > np.clip(_STANDARD_ERRORS * error, *_NEEDED_GAIN) else AS_TRAINED
