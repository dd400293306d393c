"""Choosing, on labels that training did not see, when to stop and how far to move from zero-shot.

Regularisation is chosen after training, as a *strength*: the share of the way from the starting weights to
the trained ones. One training per fold therefore serves every candidate, and strength 0 is zero-shot itself.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from ...data import Dataset, Sample
from ...evaluation import Metrics, held_out_score
from ...runtime import Detections
from ..fitting.loop import LossHistory, Trained, preliminary
from ..fitting.state import State, interpolate
from ..folds import deal_folds, held_out_images, held_out_labels, outside
from ..settings import Recipe

# Finds objects, at threshold 0, with the network in that state.
Detect = Callable[[State, Sequence[Sample]], list[Detections]]


class Fit(Protocol):
    def __call__(self, held_out: Sequence[int], *, steps: int, stops: Collection[int], title: str) -> Trained: ...


# The AP by which a candidate must beat the recipe's own setting.
_LEAST_GAIN = 0.2
# On the shots, zero-shot must beat the best one by this many standard errors, but by no more than this much AP.
_STANDARD_ERRORS, _MOST_NEEDED = 2, 3.0
# The share of a held-out AP that comes from boxes which were found with the help of the held-out ones.
_FLATTERED, _MOST_FLATTERED = 0.1, 0.5


class Candidate(NamedTuple):
    fraction: float  # of the steps
    strength: float

    def stop(self, steps: int) -> int:
        return max(1, round(steps * self.fraction))


AS_TRAINED = Candidate(1, 1)
ZERO_SHOT = Candidate(1, 0)


@dataclass(frozen=True)
class Selection:
    chosen: Candidate
    source: str  # what the figures come from: "cross-validation", "held-out", "validation" or "training"
    held_out: Dataset
    metrics: dict[Candidate, Metrics]
    detections: list[Detections]  # of the chosen candidate, on `held_out`
    state: State  # of the chosen candidate, trained on all the shots
    histories: dict[str, LossHistory]  # of each training, by its title
    folds: Sequence[Sequence[int]] = ()  # the shots that `held_out` consists of, if it does
    rescored: Metrics | None = None  # of `detections`, if they went through the second stage
    luck: float = 0  # the AP by which a teacher does better on `held_out` than on all the folds
    # Of the boxes that were trained on, the share that the boxes of `held_out` helped to find in unlabelled images.
    helped: float = 0
    teacher_ap: float | None = None  # on `held_out`, of a teacher that had no such help

    @property
    def after(self) -> Metrics:
        return self.rescored or self.metrics[self.chosen]

    @property
    def ap(self) -> float:
        return unflattered(self.after.ap, self.helped)

    def lowered(self, ap: float) -> float:
        """By what new images may not show. A student's whole lead over its teacher may come from the help."""
        if self.teacher_ap is None:
            ap *= 1 - _MOST_FLATTERED * self.helped
        elif self.helped:
            ap -= self.after.ap - min(self.ap, self.teacher_ap)
        return max(ap - max(self.luck, 0), 0)

    def by_shot(self) -> dict[int, Detections]:
        """The `detections` by their image's position among the shots. Empty if there are no `folds`."""
        return dict(zip(chain.from_iterable(self.folds), self.detections, strict=bool(self.folds)))


def unflattered(ap: float, helped: float) -> float:
    """A held-out AP that can be compared with that of a network which had no such help."""
    return ap * (1 - _FLATTERED * helped)


def train_and_select(
    fit: Fit, detect: Detect, start: State, shots: Dataset, validation: Dataset | None, recipe: Recipe, zero_shot: bool
) -> Selection:
    candidates = [AS_TRAINED]
    if recipe.stop_early and recipe.steps > 1:
        candidates.append(Candidate(0.5, 1))
    if zero_shot:
        candidates += [Candidate(1, strength) for strength in (*recipe.strengths, 0) if strength != 1]
    folds = deal_folds(shots, held_out_images(shots, recipe.seed), recipe.folds)
    held_out = held_out_labels(shots, folds)
    trials: dict[str, tuple[Sequence[int], Sequence[Sample]]]  # by title: the images to leave out, and to score on
    if validation:
        source, held_out, trials = "validation", validation, {"Training": ((), validation.samples)}
    elif any(held_out.box_counts()):
        source = "cross-validation"
        trials = {
            f"Cross-validation, fold {number} of {len(folds)}": (fold, shots.take(fold).samples)
            for number, fold in enumerate(folds, 1)
        }
    else:
        source, held_out = "training", shots.take(held_out_images(shots, recipe.seed, 24))
        trials = {"Training": ((), held_out.samples)}
        candidates = [candidate for candidate in candidates if candidate in (AS_TRAINED, ZERO_SHOT)]

    found: dict[Candidate, list[Detections]] = {candidate: [] for candidate in candidates}
    histories = {}
    for title, (fold, samples) in trials.items():
        steps = math.ceil(recipe.steps * len(outside(shots, fold)) / len(shots))
        with preliminary() if fold else nullcontext():
            states, histories[title] = fit(fold, steps=steps, stops={one.stop(steps) for one in found}, title=title)
        for candidate, detections in found.items():
            detections += detect(interpolate(start, states[candidate.stop(steps)], candidate.strength), samples)

    metrics = {candidate: held_out_score(held_out, detections) for candidate, detections in found.items()}
    chosen = AS_TRAINED if source == "training" else choose(metrics, trusted=source == "validation")
    stop = chosen.stop(recipe.steps)
    if chosen != ZERO_SHOT and "Training" not in histories:
        states, histories["Training"] = fit((), steps=recipe.steps, stops={stop}, title="Training")
    state = start if chosen == ZERO_SHOT else interpolate(start, states[stop], chosen.strength)
    return Selection(
        chosen,
        source,
        held_out,
        metrics,
        found[chosen],
        state,
        histories,
        folds if source == "cross-validation" else (),
    )


def choose(metrics: Mapping[Candidate, Metrics], trusted: bool) -> Candidate:
    """The best trained candidate, unless zero-shot is better still.

    On `trusted` labels it may be so by any margin. On the shots it must be so beyond the noise, as each fold's training
    had only part of them.
    """
    trained = [candidate for candidate in metrics if candidate != ZERO_SHOT]
    best = max(trained, key=lambda candidate: metrics[candidate].ap + _LEAST_GAIN * (candidate == AS_TRAINED))
    if ZERO_SHOT not in metrics:
        return best
    if metrics[best].ap < metrics[ZERO_SHOT].ap:
        best = max(trained, key=lambda candidate: metrics[candidate].ap)
    pairs = zip(metrics[ZERO_SHOT].per_class.values(), metrics[best].per_class.values(), strict=True)
    gains = np.array([new - old for new, old in pairs if new is not None and old is not None])
    error = gains.std(ddof=1) / math.sqrt(len(gains)) if len(gains) > 1 else math.inf
    needed = 0 if trusted else np.clip(_STANDARD_ERRORS * error, _LEAST_GAIN, _MOST_NEEDED)
    return ZERO_SHOT if gains.mean() > needed else best
