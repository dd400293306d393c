"""`cut`: the student with the least latency that keeps its teacher's AP, or the best that meets `max_latency`."""

from collections import deque
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ...errors import FsodError
from ...models import has_bf16
from ...progress import log
from ..context import Context
from ..fitting.cost import gigaflops
from ..fitting.trainer import Trainer
from ..folds import held_out_labels
from ..planning.job import Timer
from ..settings import Recipe
from ..stages import Ready, survey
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

_STUDENTS = "student-mobile-c4", "student-r18-c4"  # from the fastest
# A canvas of twice the area gains up to an eighth of the AP, so it is only tried where that may be enough.
_LARGER, _WITHIN_REACH = 2, 0.8
_TIMED_IMAGES = 4
# While `max_latency` is not met, the canvas shrinks by what is missing and this margin, as far as the last.
_MARGIN, _LEAST_SHARE = 0.8, 0.1


class Point(NamedTuple):
    name: str
    milliseconds: float
    gigaflops: float
    ap: float = 0


class _Try(NamedTuple):
    point: Point
    student: Ready
    teacher_ap: float  # each student completes the labels on which the two are scored

    @property
    def lead(self) -> float:
        return self.point.ap - self.teacher_ap


@dataclass
class _Stopwatch:
    timer: Timer
    timed_on: str = ""
    seen: list[Point] = field(default_factory=list)

    def __call__(self, trainer: Trainer) -> Point:
        samples, network = trainer.shots.samples, trainer.network
        images = [sample.path for sample in samples[:_TIMED_IMAGES]]
        milliseconds, self.timed_on = trainer.comm.on_main(
            lambda: self.timer(network, trainer.decoding, trainer.recipe.candidates, images)
        )
        name = f"{trainer.recipe.model} at {network.canvas.height}x{network.canvas.width}"
        log.info("%s takes %.1f ms.", name, milliseconds)
        self.seen.append(Point(name, milliseconds, gigaflops(network, samples[0])))
        return self.seen[-1]

    def too_slow(self, limit: float) -> FsodError:
        fastest = min(self.seen, key=lambda point: point.milliseconds)
        return FsodError(
            f"No candidate meets --max-latency {limit:g} in {self.timed_on}. The fastest is {fastest.name}, with "
            f"{fastest.milliseconds:.1f} ms.",
            fix="Raise the limit, or fine-tune on the machine that will serve.",
        )


def fast(context: Context, recipe: Recipe) -> Outcome:
    """Without a limit, students are tried from the fastest. With one, the largest that meets it is."""
    assert context.job.new_timer
    scored_on = context.job.validation or held_out_labels(context.shots, context.folds[:1])
    if not (context.can_judge and any(scored_on.box_counts())):
        raise FsodError(
            "Too few images are labelled, and real, to hold some out, so no student can be judged.",
            fix="Label each class in at least three images, or give --val DATA.",
        )
    recipe, limit = recipe.over({"bf16": has_bf16(context.device)}), recipe.max_latency
    teacher, students = _teacher_and_students(context, recipe)
    stopwatch = _Stopwatch(context.job.new_timer())
    full, tried = _try_students(context, teacher, students[::-1] if limit else students, stopwatch)
    best = max(tried, key=lambda one: one.lead, default=None)
    full = full._replace(ap=best.teacher_ap) if full and best else full
    usable = full if full and full.milliseconds <= (limit or full.milliseconds) else None
    if best and usable and not keeps_up(best.point.ap, usable.ap):
        best = None
    if best and (outcome := finish_student(context, best.student, teacher, rescue=not usable)):
        chosen = best.point
    elif usable and teacher:
        chosen, outcome = usable, teacher.outcome
    elif limit:
        raise stopwatch.too_slow(limit)
    else:
        raise FsodError("The training diverged.", fix="Lower learning_rate in a --config recipe.")
    log.info(choice := _verdict(chosen, full, limit))
    points = filter(None, (full, *(one.point for one in tried)))
    cuts = [point._asdict() | {"chosen": point is chosen} for point in points]
    return outcome.with_metrics(cuts=cuts, timed_on=stopwatch.timed_on, choice=choice)


def _try_students(
    context: Context, teacher: Teacher | None, students: list[Recipe], stopwatch: _Stopwatch
) -> tuple[Point | None, list[_Try]]:
    """The teacher's point, and the students in turn until one meets the limit or, without one, keeps the AP."""
    full, tried, limit = None, [], students[0].max_latency
    if teacher and teacher.outcome.selection:
        full = stopwatch(teacher.outcome.trainer)._replace(ap=teacher.outcome.selection.ap)
    has_aim = bool(full and teacher and not teacher.blind)
    areas = [_LARGER] if limit else [1, _LARGER] if has_aim and not students[0].size else [1]
    waiting = deque(product(students, areas))
    while waiting:
        share = 1 if limit else 1 / len(waiting)
        recipe, area = waiting.popleft()
        started = _within(context, recipe, area, teacher, stopwatch)
        slower = started and full and not limit and started[0].milliseconds > full.milliseconds
        if started and not slower and (student := train_student(context, started[1], share)):
            ap, teacher_ap = held_out_ap(context, student), teacher.ap_beside(student) if teacher and full else 0
            tried.append(_Try(started[0]._replace(ap=ap), student, teacher_ap))
            if limit or (has_aim and keeps_up(ap, teacher_ap)):
                break
            if ap >= _WITHIN_REACH * teacher_ap:
                continue
        waiting = deque(one for one in waiting if one[0] is not recipe)
    return full, tried


def _teacher_and_students(context: Context, recipe: Recipe) -> tuple[Teacher | None, list[Recipe]]:
    """A model that does not detect yet is the student itself."""
    if not recipe.pretrained:
        return None, [recipe.over({"negatives": "completed"})]
    models = [recipe.student] if recipe.student else list(_STUDENTS)
    for model in models:
        check_student(recipe, model)
    own = with_own_steps(recipe)
    teacher = with_own_labels(context, teach(context, own, survey(context, own).blind))
    return teacher, list(map(recipe.as_student, [recipe.fallback] if teacher.blind and recipe.fallback else models))


def _within(
    context: Context, recipe: Recipe, share: float, teacher: Teacher | None, stopwatch: _Stopwatch
) -> tuple[Point, Ready] | None:
    """A student that is not trained yet, with the largest area that meets the limit, up to `share` of the usual one."""
    surveyed, limit = survey_for(context, recipe, teacher), recipe.max_latency
    while True:
        ready = start_student(context, recipe, recipe.family.fast_plan(surveyed, share), teacher)
        point = stopwatch(ready.trainer)
        if not limit or point.milliseconds <= limit:
            return point, ready
        # A smaller backbone does better than a canvas of under half the area.
        least = 0.5 if recipe.model in _STUDENTS[1:] and not recipe.student and teacher else _LEAST_SHARE
        if share == least or recipe.size:
            return None
        share = max(share * _MARGIN * limit / point.milliseconds, least)


def _verdict(chosen: Point, full: Point | None, limit: float | None) -> str:
    if not full:
        return f"Chose {chosen.name}."
    if chosen is full:
        reason = "it meets the limit, and no student is better" if limit else "no student is faster and as accurate"
        return f"Kept {full.name}, because {reason}."
    return (
        f"Chose {chosen.name}: {full.milliseconds / chosen.milliseconds:.1f} times as fast as {full.name}, "
        f"at a held-out AP of {chosen.ap:.1f} against {full.ap:.1f}."
    )
