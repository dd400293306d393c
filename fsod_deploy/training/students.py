"""The stages of a student: it learns from a teacher's labels for the time that is left, and both are compared."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from time import monotonic
from typing import NamedTuple

import torch

from ..evaluation import held_out_score
from ..models import Plan, Survey, build_network
from ..progress import log, notice
from ..scratch import temporary_folder
from .context import FOLDS, Context
from .fitting.checkpoints import Checkpoints
from .fitting.loop import Diverged
from .fitting.state import State, applied, state_of
from .fitting.trainer import Trainer
from .labels import Labels
from .planning.sizes import survey_of_labels
from .selection.cross_validation import AS_TRAINED, unflattered
from .selection.staged import first_stages, fold_to_hold_out, folds_of_a_student
from .settings import Recipe
from .stages import Ready, complete_labels, fit_and_select, on_labels_of, prepare
from .storing.outcome import Outcome
from .symmetry import TURNS, swapped_classes
from .teaching.completion import detect_by_folds, images_to_complete
from .teaching.mirroring import search

_TIE = 1.0  # in AP
# With under this share of its teacher's AP after a stage, a student is not worth the further ones.
_HOPELESS = 1 / 3
_MINUTES = {"cpu": 30, "cuda": 10}
# Of the time that is left, this much goes to a student's steps, and the rest to labelling again and the second stage.
_SHARE_OF_STEPS = 0.7
_LEAST_SHARE = 0.25  # of all the time, however long the teacher took
_FEWEST_STEPS, _TIMED_STEPS = 200, 12


class Teacher(NamedTuple):
    ready: Ready
    outcome: Outcome
    blind: str | None  # why its labels are of no use, if they are not
    start: State  # before its training

    @property
    def held_out_one_fold(self) -> bool:
        """As one that trains its trunk does. A student can be compared with it on that fold alone."""
        return bool(self.outcome.selection and len(self.outcome.selection.folds) == 1)

    def ap_beside(self, student: Ready) -> float:
        """On the images and the labels that the student is scored on."""
        assert student.staged
        return self.ap_on(student.labels, student.staged.folds)

    def ap_on(self, labels: Labels, folds: Sequence[Sequence[int]]) -> float:
        """Or on the validation data, if there is any."""
        selection = self.outcome.selection
        assert selection
        if selection.source == "validation":
            return selection.after.ap
        answers = selection.by_shot()
        scored = held_out_score(labels.held_out(folds), [answers[image] for image in chain(*folds)])
        return unflattered(scored.ap, selection.helped)


def keeps_up(student_ap: float, teacher_ap: float) -> bool:
    """A tie goes to the student, which costs far less to serve."""
    return student_ap >= teacher_ap - _TIE


def check_student(recipe: Recipe, model: str) -> None:
    """Weights that cannot be had are reported before the teacher's work."""
    student = recipe.as_student(model)
    build_network(student.family.spec(model, 1, classifier=student.classifier), student.weights)


def teach(context: Context, recipe: Recipe, blind: str | None) -> Teacher:
    """A blind one is trained all the same, as the detector that is left if a student fails."""
    recipe = recipe if context.job.validation else recipe.changed(folds=recipe.folds or FOLDS)  # to be compared on
    if blind:
        log.warning("%s cannot teach, because %s. The student starts from the drawn boxes alone.", recipe.model, blind)
        ready = prepare(context, recipe.changed(max_unlabelled=0))
    else:
        ready = complete_labels(context, prepare(context, recipe))
    start = state_of(ready.trainer.network)
    return Teacher(ready, fit_and_select(context, ready), blind, start)


def with_own_labels(context: Context, teacher: Teacher) -> Teacher:
    """Its labels so far come from short trainings. Now it searches again, having learned from those labels."""
    trainer, labels, selection = teacher.ready.trainer, teacher.outcome.labels, teacher.outcome.selection
    if not (labels and labels.last and selection) or trainer.recipe.trains_trunk:
        return teacher
    with applied(trainer.network, teacher.start):
        # If it was judged on validation data, it has seen every shot, so the folds train anew.
        found = selection.by_shot() or detect_by_folds(trainer, labels, "Labelling for the student", others=False)
    found |= search(trainer, {}, [image for image in images_to_complete(trainer) if image not in found])
    labels = context.completer.completed(trainer, labels, found, trainer.folds)
    return teacher._replace(ready=replace(teacher.ready, labels=labels))


def with_own_steps(recipe: Recipe) -> Recipe:
    """For a teacher: the steps that were given are its student's, and can only shorten its own training."""
    own = recipe.changed(steps=None)
    return own if own.steps <= recipe.steps else recipe


def survey_for(context: Context, student: Recipe, teacher: Teacher | None) -> Survey:
    return survey_of_labels(student, teacher.ready.labels.dataset if teacher else context.shots)


def start_student(context: Context, recipe: Recipe, plan: Plan, teacher: Teacher | None) -> Ready:
    recipe = recipe.over({"completion_rounds": 2, **plan.settings})  # so that its own found boxes are tested
    if teacher and not teacher.blind:
        return on_labels_of(context, recipe, teacher.ready)
    # What no general model sees is seldom a photo with an up and a down.
    turns = bool(teacher) and not swapped_classes(context.shots, context.job.levels, TURNS)
    if turns and recipe.left_open({"rot90": turns}):
        notice(
            "The student also sees the images turned. If they have an up and a down, set the recipe key `rot90: false`."
        )
    return prepare(context, recipe.over({"rot90": turns}))


def train_student(
    context: Context, ready: Ready, share: float = 1, *, every_fold: bool = False, rival: Teacher | None = None
) -> Ready | None:
    """In that `share` of the time that is left, up to its last stage. None if it diverges.

    It is given up after a stage that leaves it far behind its `rival`.
    """
    trainer, validation = ready.trainer, context.job.validation
    try:
        if context.job.recipe.left_open({"steps": None}):
            trainer = trainer.with_recipe(steps=_affordable_steps(context, trainer, ready.labels, share))
        folds = folds_of_a_student(trainer, ready.labels) if every_fold else fold_to_hold_out(trainer)
        if not (folds or validation):
            return replace(ready, trainer=trainer)
        least_ap = _HOPELESS * rival.ap_on(ready.labels, folds) if rival else 0
        staged = first_stages(trainer, ready.labels, context.completer, folds or [[]], least_ap)
    except Diverged as error:
        log.warning("%s is given up. %s", trainer.recipe.model, error.what)
        return None
    return replace(ready, trainer=trainer, labels=staged.labels, staged=staged)


def finish_student(context: Context, student: Ready, teacher: Teacher | None, *, rescue: bool) -> Outcome | None:
    """After its last stage. None if it diverges there, unless its last good state is to be `rescue`d."""
    try:
        outcome = fit_and_select(context, student, rescue=rescue)
    except Diverged as error:
        log.warning("%s is given up. %s", student.trainer.recipe.model, error.what)
        return None
    if not (teacher and teacher.outcome.selection and student.staged and outcome.selection):
        return outcome
    selection, teacher_ap = outcome.selection, teacher.ap_beside(student)
    if not (teacher.blind or teacher.outcome.selection.helped):
        selection = replace(selection, teacher_ap=teacher_ap)
    if len(student.staged.folds) == 1:  # which may be much easier than the others, and only the teacher had them all
        selection = replace(selection, luck=teacher_ap - teacher.outcome.selection.ap)
        log.info("The teacher scores %+.1f AP on the student's held-out images, against all the folds.", selection.luck)
    return replace(outcome, selection=selection)


def held_out_ap(context: Context, student: Ready) -> float:
    assert student.staged
    scored_on = context.job.validation or student.labels.held_out(student.staged.folds)
    helped = 0 if context.job.validation else student.labels.share_in_unlabelled()
    return unflattered(held_out_score(scored_on, student.staged.detections[AS_TRAINED]).ap, helped)


def _affordable_steps(context: Context, trainer: Trainer, labels: Labels, share: float) -> int:
    """They are kept with the checkpoints, so that a command that was killed goes on with the same training."""
    whole = 60 * (trainer.recipe.minutes or _MINUTES[context.device.type])
    key = "steps", trainer.recipe, trainer.network.spec, trainer.shots.fingerprint(), share

    with temporary_folder("timing") as folder:  # or a stored result would be timed
        own = replace(trainer, checkpoints=Checkpoints(folder / "run"))
        for timed in (_TIMED_STEPS + 1, _TIMED_STEPS):  # the first decodes the same images, and warms up
            began = monotonic()
            own.fit(labels, (), steps=timed, stops={timed}, title="Timing the student")
    step = (monotonic() - began) / _TIMED_STEPS
    left = share * max(whole - (monotonic() - context.began), _LEAST_SHARE * whole)
    wanted = torch.tensor(max(round(_SHARE_OF_STEPS * left / step, -1), _FEWEST_STEPS))
    steps = int(trainer.comm.on_main(lambda: context.checkpoints.remembered(key, lambda: wanted)))
    notice("%s gets %d steps, which take about %.0f minutes here.", trainer.recipe.model, steps, steps * step / 60)
    return steps
