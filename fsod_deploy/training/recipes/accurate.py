"""`search`: the best AP that the shots and the time allow, from a teacher or from the student that it teaches."""

from ...models import Plan, has_bf16
from ...progress import log
from ..context import Context
from ..fitting.cost import gigaflops
from ..settings import Recipe
from ..stages import Ready, rescore, survey
from ..storing.outcome import Outcome
from ..students import (
    Teacher,
    check_student,
    finish_student,
    held_out_ap,
    keeps_up,
    start_student,
    survey_for,
    teach,
    train_student,
    with_own_labels,
    with_own_steps,
)

_ENOUGH_UNLABELLED = 30
# Without validation data a student is scored before its last stage, which adds about this share to its AP.
_STILL_TO_GAIN = 0.05
_OF_THE_SURVEY = "default_gigaflops", "proposal_recall"


def accurate(context: Context, recipe: Recipe) -> Outcome:
    recipe = recipe.over({"bf16": has_bf16(context.device)})
    if not recipe.pretrained:
        return _with_advice(context, _with_student(context, recipe.over({"negatives": "completed"}), None))
    if recipe.student:
        check_student(recipe, recipe.student)
    teacher = _teacher(context, with_own_steps(recipe) if recipe.student else recipe)
    if not (model := (teacher.blind and recipe.fallback) or recipe.student):
        return teacher.outcome
    return _with_advice(context, _with_student(context, recipe.as_student(model), teacher))


def _teacher(context: Context, recipe: Recipe) -> Teacher:
    trainer, surveyed, recall, blind = survey(context, recipe)
    plan = recipe.family.plan(surveyed)
    figures = {
        "proposal_recall": round(recall, 4),
        "default_gigaflops": gigaflops(trainer.network, context.shots.samples[0]),
    }
    if blind and plan.settings:  # the objects may only be too small
        blind = survey(context, recipe, plan).blind
    if blind and not (recipe.student or recipe.fallback):
        plan, blind = Plan({"train": "all", "negatives": "completed"}, blind), None
    chosen = {} if blind else recipe.left_open(plan.settings)
    reason = plan.reason if chosen or not plan.settings else "you gave its canvas or tiles"
    said = ", ".join(f"{key}: {value}" for key, value in chosen.items()) or "the model's own settings"
    log.info(choice := f"Chose {said} for {recipe.model}, because {blind or reason}.")
    teacher = teach(context, recipe.over(chosen), blind)
    outcome = teacher.outcome.with_metrics(**figures | teacher.outcome.metrics, chosen=chosen, choice=choice)
    if blind:
        return teacher._replace(outcome=outcome)
    rescored = rescore(context, outcome, at_any_cost=True)  # first, as the labels gain from that training
    return (with_own_labels(context, teacher) if recipe.student else teacher)._replace(outcome=rescored)


def _with_student(context: Context, recipe: Recipe, teacher: Teacher | None) -> Outcome:
    if teacher and not teacher.blind and not context.can_judge:
        return _kept(teacher, "no real images can be held out to compare a student with it")
    plan = recipe.family.plan(survey_for(context, recipe, teacher))
    started = start_student(context, recipe, plan, teacher)
    rival, every_fold = None if teacher and teacher.blind else teacher, not (teacher and teacher.held_out_one_fold)
    student = train_student(context, started, every_fold=every_fold, rival=rival)
    if teacher and student and student.staged and student.staged.given_up:
        scores, record = _compared(student, held_out_ap(context, student), teacher.ap_beside(student))
        return _kept(teacher, f"{scores}, so the student's training was ended early").with_metrics(student=record)
    # Without a teacher, a student that diverged does so again, and its last good state is stored.
    outcome = (
        finish_student(context, student or started, teacher, rescue=not teacher) if student or not teacher else None
    )
    if not outcome:
        assert teacher
        return _kept(teacher, "the student diverged")
    outcome = rescore(context, outcome, at_any_cost=True).with_metrics(
        chosen={"model": recipe.model} | recipe.left_open(plan.settings),
        choice=f"Chose {recipe.model}, which no other model could teach.",
    )
    return _better(teacher, student, outcome) if teacher and student else outcome


def _better(teacher: Teacher, student: Ready, finished: Outcome) -> Outcome:
    """On the same held-out images, each with its second stage."""
    finished = finished.with_metrics(**{key: teacher.outcome.metrics[key] for key in _OF_THE_SURVEY})
    if not (student.staged and finished.selection):
        return finished.with_metrics(student=_record(student))
    own, other = finished.selection.ap, teacher.ap_beside(student)
    scores, record = _compared(student, own, other)
    before_last_stage = finished.selection.folds and "Training" in finished.selection.histories  # unless it diverged
    final = own * (1 + _STILL_TO_GAIN) if before_last_stage else own
    why = ", as the student was trained further since" if final > own else ""
    tie = f", which counts as a tie{why}" if own < other else ""
    chosen = finished.with_metrics(choice=f"Chose the student: {scores}{tie}.")
    return (chosen if keeps_up(final, other) else _kept(teacher, scores)).with_metrics(student=record)


def _compared(student: Ready, own: float, other: float) -> tuple[str, dict[str, object]]:
    """Its AP and its teacher's, in words and for metrics.json."""
    record = _record(student)
    words = f"on the same held-out images, {record['model']} scores {own:.1f} AP and its teacher {other:.1f}"
    return words, record | {"ap": round(own, 2), "teacher_ap": round(other, 2)}


def _record(student: Ready) -> dict[str, object]:
    return {"model": student.trainer.recipe.model, "steps": student.trainer.recipe.steps}


def _kept(teacher: Teacher, reason: str) -> Outcome:
    return teacher.outcome.with_metrics(choice=f"Kept the teacher: {reason}. {teacher.outcome.metrics['choice']}")


def _with_advice(context: Context, outcome: Outcome) -> Outcome:
    if (count := len({sample.whole or sample for sample in context.job.unlabelled})) >= _ENOUGH_UNLABELLED:
        return outcome
    return outcome.with_metrics(
        advice=f"A student learns most from images without labels, and it had {count}. A hundred or more, as "
        "--unlabelled DIR, give it several times the objects to learn from."
    )
