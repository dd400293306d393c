"""The stages that the recipes share: survey, prepare, complete the labels, fit and select, and rescore."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from ..data import listed
from ..errors import DownloadError, FsodError
from ..models import Plan, Survey
from ..progress import log, notice
from .context import Context
from .fitting.cost import gigaflops
from .fitting.distillation import as_student
from .fitting.loop import Diverged, announce_precision
from .fitting.state import load_state, state_of
from .fitting.trainer import Trainer
from .labels import CONFIDENT, Labels
from .selection.cross_validation import Selection, train_and_select
from .selection.rescoring import try_rescoring
from .selection.staged import Staged, first_stages, fold_to_hold_out, last_stage
from .selection.survey import LOW_RECALL, blindness, measured_survey
from .settings import Recipe
from .storing.lineage import taught_by
from .storing.outcome import Outcome, write_outcome
from .teaching.asking import starting_labels

# With this many found boxes for each drawn one, mirror images add nothing that is worth their trunk passes.
_PLENTY = 3


class Surveyed(NamedTuple):
    trainer: Trainer
    survey: Survey
    recall: float  # of the trunk's proposals
    blind: str | None  # why the trunk does not see these objects, if it does not


@dataclass(frozen=True)
class Ready:
    """A network with its prompts and statistics settled, and the labels that it will learn from."""

    trainer: Trainer
    labels: Labels
    negatives: dict[str, Any]
    metrics: dict[str, Any]
    staged: Staged | None = None  # where all but the last stage of training its trunk is done

    def with_metrics(self, **metrics: object) -> "Ready":
        return replace(self, metrics=self.metrics | metrics)


def survey(context: Context, recipe: Recipe, plan: Plan | None = None) -> Surveyed:
    """With a head on the frozen trunk, on the canvas of `plan` or the model's own."""
    frozen = recipe.with_frozen_trunk().changed(max_unlabelled=0)
    trainer = context.trainer(frozen.over(plan.settings if plan else {}))
    recall = trainer.proposal_recall()
    measured = measured_survey(trainer, _ask_teachers(context, trainer).labels)
    return Surveyed(trainer, measured, recall, blindness(measured, recall))


def prepare(context: Context, recipe: Recipe) -> Ready:
    """A trunk that is to be trained gets its labels completed by a head on the frozen one, which is hard to mislead."""
    if recipe.trains_trunk and recipe.negatives == "completed" and recipe.pretrained and not context.pool.completed:
        teacher = _ask_teachers(context, context.trainer(recipe.with_frozen_trunk()))
        return on_labels_of(context, recipe, complete_labels(context, teacher))
    trainer = context.trainer(recipe)
    if recipe.trains_trunk:
        return _ask_teachers(context, trainer)
    recall = trainer.proposal_recall()
    recipe = _with_depth(recipe, recall)
    if recipe.trains_trunk:
        return prepare(context, recipe).with_metrics(proposal_recall=round(recall, 4))
    return _ask_teachers(context, trainer.with_recipe(train=recipe.train)).with_metrics(
        proposal_recall=round(recall, 4)
    )


def on_labels_of(context: Context, recipe: Recipe, other: Ready) -> Ready:
    """Any family learns from the labels that another has found, without the caution that a frozen trunk needs."""
    trainer = context.trainer(recipe)
    trainer.cache_images(trainer.surveyed if recipe.pretrained else (), "Analysing images")
    metrics = {"prompts": trainer.settle(), "teachers": taught_by(other.trainer)}
    return Ready(trainer, replace(other.labels, needed=CONFIDENT), other.negatives, metrics)


def complete_labels(context: Context, ready: Ready) -> Ready:
    """A trunk that is trained completes them between its stages instead. Labels that came with found boxes stay."""
    recipe, growth = ready.trainer.recipe, context.job.growth
    pool = growth.only_added(context.pool) if growth else context.pool
    if recipe.negatives != "completed" or recipe.trains_trunk or pool.fully_labelled or pool.completed:
        return ready
    return replace(ready, labels=context.completer.by_folds(ready.trainer, ready.labels))


def fit_and_select(context: Context, ready: Ready, *, rescue: bool = True) -> Outcome:
    """The network is left in the state that was chosen. With `rescue`, one that diverges is stored as it last was."""
    trainer = ready.trainer
    _warn_of_empty_classes(context, trainer)
    announce_precision(context.device, bool(trainer.recipe.bf16))
    outcome = Outcome(trainer, ready.metrics | {"trained": list(trainer.recipe.parts)}, ready.negatives)
    try:
        trainer, labels, selection = _fit(context, ready)
    except Diverged as error:
        raise _rescued(context, outcome, error) if rescue else error from None
    load_state(trainer.network, selection.state)
    if selection.folds and (trainer.recipe.trains_trunk or trainer.pool.completed):  # no fold kept to its own share
        selection = replace(selection, helped=labels.share_in_unlabelled())
    return replace(outcome, trainer=trainer, labels=labels, selection=selection)


def rescore(context: Context, outcome: Outcome, *, at_any_cost: bool = False) -> Outcome:
    """With the second stage, if that pays, and with what serving will cost."""
    trainer, labels, selection = outcome.trainer, outcome.labels, outcome.selection
    asked, cost = trainer.recipe.second_look, gigaflops(trainer.network, context.shots.samples[0])
    outcome = outcome.with_metrics(gigaflops=cost)
    unasked = asked is None and trainer.recipe.negatives == "completed" and not context.job.growth
    if not (labels and selection and (asked or unasked)):
        return outcome
    if selection.source == "training" or not context.can_judge or not all(context.shots.box_counts()):
        notice("No second stage is tried, as some class is labelled in too few images to test one.")
        return outcome
    try:
        tried = try_rescoring(context, trainer, labels, selection, math.inf if at_any_cost or asked else cost)
    except DownloadError as error:
        if asked:
            raise
        log.warning("No second stage is tried, though it often gains several AP. %s", error)
        return outcome
    trial = {"kept": bool(tried.kept), "gain": round(tried.gain, 2), "gigaflops": tried.gigaflops}
    outcome = replace(outcome, selection=tried.selection, second_stage=tried.kept)
    return outcome.with_metrics(second_look=trial, gigaflops=cost + tried.gigaflops * bool(tried.kept))


def _ask_teachers(context: Context, trainer: Trainer) -> Ready:
    if not trainer.recipe.trains_trunk:
        trainer.cache_images(range(len(trainer.shots), len(trainer.pool)), "Analysing unlabelled images")
    prompts = trainer.settle()
    return Ready(trainer, *starting_labels(trainer, context.outside_teachers), {"prompts": prompts})


def _with_depth(recipe: Recipe, recall: float) -> Recipe:
    """With `--train auto` decided. Without it, low recall is a warning."""
    finding = f"The pretrained model proposes a box for {recall:.0%} of the labelled objects"
    if recipe.train != ("auto",):
        if recall < LOW_RECALL:
            log.warning("%s, and cannot learn to find the rest. --train auto trains all of it.", finding)
        return recipe
    if recall < LOW_RECALL:
        notice("%s, under %.0f%%, so all parts are trained.", finding, 100 * LOW_RECALL)
        return recipe.changed(train="all")
    notice("%s, which is enough, so only its head is trained.", finding)
    return recipe.changed(train=None)


def _fit(context: Context, ready: Ready) -> tuple[Trainer, Labels, Selection]:
    trainer, labels, staged, validation = ready.trainer, ready.labels, ready.staged, context.job.validation
    in_stages = trainer.recipe.trains_trunk and trainer.recipe.negatives == "completed"
    if not staged and in_stages and (folds := fold_to_hold_out(trainer)):
        staged = first_stages(trainer, labels, context.completer, folds)
    if staged:
        return trainer, staged.labels, last_stage(trainer, staged)

    if not trainer.recipe.trains_trunk:
        if sum(len(mask.found) for mask in labels.masks()) >= _PLENTY * sum(trainer.shots.box_counts()):
            trainer = trainer.with_recipe(hflip=False)
        trainer.cache_views()
    if trainer.recipe.self_distillation:
        trainer = as_student(trainer, labels)
    fit, start = partial(trainer.fit, labels), state_of(trainer.network)
    shots, zero_shot = labels.shots, trainer.start.zero_shot
    return trainer, labels, train_and_select(fit, trainer.detect, start, shots, validation, trainer.recipe, zero_shot)


def _rescued(context: Context, outcome: Outcome, error: Diverged) -> FsodError:
    out = context.job.out
    load_state(outcome.trainer.network, error.state)
    outcome = outcome.with_metrics(steps=error.good_step)
    names = (out.with_name(f"{out.name}-last-good-{number}") for number in count(1))
    run = context.comm.on_main(
        lambda: write_outcome(context, next(path for path in names if not path.exists()), outcome)
    )
    return FsodError(f"{error} The last good state, of step {error.good_step}, is the run {run.path}.")


def _warn_of_empty_classes(context: Context, trainer: Trainer) -> None:
    shots, start, kept = trainer.shots, trainer.start, context.job.growth.kept if context.job.growth else ()
    counts = zip(shots.names, shots.box_counts(), strict=True)
    if empty := [name for name, boxes in counts if not boxes and name not in kept]:
        stay = f"stay {'as they are' if start.thresholds else 'zero-shot'}: nothing is trained for or against them"
        fate = stay if start.thresholds or start.zero_shot else "cannot be learned"
        log.warning("%s has no boxes of %s. Such classes %s.", shots.source, listed(empty), fate)
