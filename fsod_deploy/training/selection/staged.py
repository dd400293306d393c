"""Training a trunk by turns with label completion, with one fold held out or, if the steps allow, each in turn."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

from ...evaluation import held_out_score
from ...progress import log, notice
from ...runtime import Detections
from ..fitting.loop import LossHistory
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

    The training is given up after a stage whose held-out AP is under `least_ap`.
    """
    network, recipe, validation, stages = trainer.network, trainer.recipe, trainer.validation, _stages(trainer)
    completes = _completes(trainer, labels) and bool(folds[0])
    steps = max(int(recipe.steps / (stages + _LAST_STAGE) / len(folds)), 1)
    lengths = [steps] * stages if completes else [steps * stages]
    start, searched, learned_from = state_of(network), searched_by(trainer, folds), labels
    states, histories, given_up = [start] * len(folds), dict[str, LossHistory](), False
    detections = {ZERO_SHOT: _answers(trainer, states, folds)} if trainer.start.zero_shot else {}
    for stage, length in enumerate(lengths, 1):
        title = f"Training, stage {stage} of {len(lengths) + 1}"
        trained, history = _stage(trainer, labels, states, folds, length, title)
        histories |= history
        answers, scored_on = _answers(trainer, trained, folds), validation or labels.held_out(folds)
        ap = held_out_score(scored_on, answers).ap
        log.info("After stage %d, the AP on held-out images is %.1f.", stage, ap)
        if stage > 1 and (lost := held_out_score(scored_on, detections[AS_TRAINED]).ap - ap) > _NOISE:
            notice("A stage of training lost %.1f AP on held-out images, so it is undone.", lost)
            labels = learned_from
            break
        states, detections[AS_TRAINED], learned_from = trained, answers, labels
        if given_up := ap < least_ap:
            break
        if completes:
            found = ChainMap(*(search(trainer, *pair) for pair in zip(states, searched, strict=True)))
            labels = completer.completed(trainer, labels, found, folds)
    load_state(network, states[0])
    steps_left = max(recipe.steps - steps * stages * len(folds), 1)
    return Staged(labels, folds, start, detections, histories, steps_left, given_up)


def last_stage(trainer: Trainer, staged: Staged) -> Selection:
    """Without validation data, the figures are those of the network before this stage."""
    validation = trainer.validation
    steps, scored_on = staged.steps_left, validation or staged.labels.held_out(staged.folds)
    states, history = trainer.fit(staged.labels, (), steps=steps, stops={steps}, title="Training, last stage")
    detections = staged.detections | (
        {AS_TRAINED: trainer.detect(states[steps], scored_on.samples)} if validation else {}
    )
    metrics = {candidate: held_out_score(scored_on, some) for candidate, some in detections.items()}
    chosen = choose(metrics, trusted=True) if validation else AS_TRAINED
    source, folds = ("validation", ()) if validation else ("held-out", staged.folds)
    state, histories = staged.start if chosen == ZERO_SHOT else states[steps], staged.histories | {"Training": history}
    return Selection(chosen, source, scored_on, metrics, detections[chosen], state, histories, folds)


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
