"""Training a trunk by turns with label completion, with one fold held out or, if the steps allow, each in turn."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...evaluation import held_out_score
from ...progress import log, notice
from ...runtime import Detections
from ..fitting.loop import Diverged, LossHistory
from ..fitting.state import State, applied, load_state, state_of
from ..fitting.trainer import Trainer
from ..folds import held_out_labels
from ..labels import Labels
from ..teaching.completion import Completer, searched_by
from ..teaching.mirroring import search
from .cross_validation import AS_TRAINED, ZERO_SHOT, Candidate, Selection, choose

# A stage is undone if it loses more held-out AP than this, as the labels that it learned from then do harm.
_NOISE = 3.0
_LAST_STAGE = 0.75  # of an earlier one's steps
_STEPS_OF_A_FOLD = 250  # in a stage, from which a student is good enough to search for objects


@dataclass(frozen=True)
class Staged:
    """Where a training of the trunk stands before its last stage. The network has that state."""

    labels: Labels
    folds: Sequence[Sequence[int]]  # that were held out, each by a network of its own. The first one's goes on.
    start: State
    detections: dict[Candidate, list[Detections]]  # there or on validation data, and zero-shot if there is that
    histories: dict[str, LossHistory]
    steps_left: int
    given_up: bool  # as its AP was too low


class _Stage(NamedTuple):
    """Of each fold's network."""

    states: list[State]
    labels: Labels  # that they learned from
    answers: list[Detections]


def _completes(trainer: Trainer, labels: Labels) -> bool:
    given = trainer.pool.completed
    return trainer.recipe.negatives == "completed" and not (labels.dataset.fully_labelled or given)


def fold_to_hold_out(trainer: Trainer) -> Sequence[Sequence[int]]:
    """The one that is held out of every stage but the last. There is none if the shots or the steps are too few."""
    folds = trainer.folds[:1]
    return folds if any(held_out_labels(trainer.shots, folds).box_counts()) and trainer.recipe.steps > 1 else []


def folds_of_a_student(trainer: Trainer, labels: Labels) -> Sequence[Sequence[int]]:
    """All of them, if the steps are enough to share. A student gains little from more steps, but much from labels of
    networks that have not learned those images by heart, and from being judged on every shot."""
    enough = trainer.recipe.steps >= _STEPS_OF_A_FOLD * len(trainer.folds) * (_stages(trainer) + _LAST_STAGE)
    of_use = _completes(trainer, labels) or not trainer.validation
    return trainer.folds if enough and of_use else fold_to_hold_out(trainer)


def first_stages(
    trainer: Trainer, labels: Labels, completer: Completer, folds: Sequence[Sequence[int]], least_ap: float = 0
) -> Staged:
    """After each, the labels are completed anew. The networks of the `folds` share a stage's steps.

    A later stage is undone if it diverges or loses AP. The training is given up after one whose held-out AP is under
    `least_ap`.
    """
    network, recipe, stages = trainer.network, trainer.recipe, _stages(trainer)
    completes = _completes(trainer, labels) and bool(folds[0])
    steps = max(int(recipe.steps / (stages + _LAST_STAGE) / len(folds)), 1)
    lengths = [steps] * stages if completes else [steps * stages]
    start, histories, given_up = state_of(network), dict[str, LossHistory](), False
    kept = _Stage([start] * len(folds), labels, [])
    zero_shot = {ZERO_SHOT: _answers(trainer, kept.states, folds)} if trainer.start.zero_shot else {}

    def trained(on: Labels, length: int, title: str) -> _Stage:
        states, history = _stage(trainer, on, kept.states, folds, length, title)
        histories.update(history)
        return _Stage(states, on, _answers(trainer, states, folds))

    for number, length in enumerate(lengths, 1):
        title = f"Training, stage {number} of {len(lengths) + 1}"
        scored_on = trainer.validation or labels.held_out(folds)
        # Detic from ImageNet weights can lose by its own found boxes, which its gain from more steps would hide.
        compared = recipe.family.pretrained and labels.last and not kept.labels.last
        try:
            stage = trained(labels, length, title)
            kept = trained(kept.labels, length, f"{title}, without found boxes") if compared else kept
        except Diverged as error:
            if number == 1:
                raise
            log.warning("%s That stage is undone.", error.what)
            labels = kept.labels
            break
        ap = held_out_score(scored_on, stage.answers).ap
        log.info("After stage %d, the AP on held-out images is %.1f.", number, ap)
        if number > 1 and _undone(held_out_score(scored_on, kept.answers).ap - ap, bool(compared)):
            labels = kept.labels
            break
        kept = stage
        if given_up := ap < least_ap:
            break
        if completes:
            pairs = zip(kept.states, searched_by(trainer, folds), strict=True)
            labels = completer.completed(trainer, labels, ChainMap(*(search(trainer, *pair) for pair in pairs)), folds)
    load_state(network, kept.states[0])
    steps_left = max(recipe.steps - steps * stages * len(folds), 1)
    return Staged(labels, folds, start, zero_shot | {AS_TRAINED: kept.answers}, histories, steps_left, given_up)


def last_stage(trainer: Trainer, staged: Staged) -> Selection:
    """Without validation data, the figures are those of the network before this stage."""
    validation, steps = trainer.validation, staged.steps_left
    scored_on = validation or staged.labels.held_out(staged.folds)
    state, detections, histories = state_of(trainer.network), staged.detections, staged.histories
    try:
        states, history = trainer.fit(staged.labels, (), steps=steps, stops={steps}, title="Training, last stage")
    except Diverged as error:
        log.warning("%s That stage is undone.", error.what)
    else:
        answers = trainer.detect(states[steps], validation.samples) if validation else detections[AS_TRAINED]
        if not _undone(held_out_score(scored_on, detections[AS_TRAINED]).ap - held_out_score(scored_on, answers).ap):
            state, detections = states[steps], detections | {AS_TRAINED: answers}
            histories = histories | {"Training": history}
    metrics = {candidate: held_out_score(scored_on, some) for candidate, some in detections.items()}
    chosen = choose(metrics, trusted=True) if validation else AS_TRAINED
    source, folds = ("validation", ()) if validation else ("held-out", staged.folds)
    state = staged.start if chosen == ZERO_SHOT else state
    return Selection(chosen, source, scored_on, metrics, detections[chosen], state, histories, folds)


def _undone(lost: float, by_found_boxes: bool = False) -> bool:
    """`lost` is in held-out AP, against the stage before or, `by_found_boxes`, against the same one without them."""
    if by_found_boxes and lost > 0:
        notice("The found boxes cost %.1f AP on held-out images, so training goes on without them.", lost)
    elif lost > _NOISE:
        notice("A stage of training lost %.1f AP on held-out images, so it is undone.", lost)
    else:
        return False
    return True


def _stage(
    trainer: Trainer, labels: Labels, states: Sequence[State], folds: Sequence[Sequence[int]], steps: int, title: str
) -> tuple[list[State], dict[str, LossHistory]]:
    """Each fold's network goes on from its state. One of several does not learn from the images that it will search."""
    trained, histories, searches = [], {}, len(folds) > 1 and _completes(trainer, labels)
    for number, (state, fold) in enumerate(zip(states, folds, strict=True)):
        own = title + f", fold {number + 1}" * (len(folds) > 1)
        shares = [other for other in range(len(folds)) if other != number] if searches else None
        with applied(trainer.network, state):
            ends, histories[own] = trainer.fit(labels, fold, steps=steps, stops={steps}, title=own, shares=shares)
        trained.append(ends[steps])
    return trained, histories


def _stages(trainer: Trainer) -> int:
    return max(min(trainer.recipe.completion_rounds, trainer.recipe.steps - 1), 1)


def _answers(trainer: Trainer, states: Sequence[State], folds: Sequence[Sequence[int]]) -> list[Detections]:
    """Of the first network on validation data, or of each on its fold."""
    if trainer.validation:
        return trainer.detect(states[0], trainer.validation.samples)
    pairs = zip(states, folds, strict=True)
    return [found for state, fold in pairs for found in trainer.detect(state, trainer.shots.take(fold).samples)]
