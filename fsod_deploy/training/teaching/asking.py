"""Asking a recipe's teachers about every training image."""

from typing import Any

from ...runtime import Detections
from ..fitting.loop import preliminary
from ..fitting.trainer import Trainer
from ..labels import Labels
from .negatives import assign_negatives, class_masks
from .outside import Outside
from .teachers import usable_teachers


def starting_labels(trainer: Trainer, outside: Outside) -> tuple[Labels, dict[str, Any]]:
    """The masks of the shots and the unlabelled images, and the content of the run's negatives.json."""
    recipe, shots, pool = trainer.recipe, trainer.shots, trainer.pool

    def ask(teacher: str) -> list[Detections]:
        if teacher == "zero-shot":
            return trainer.detect_frozen(pool.samples, "Looking for unlabelled objects")
        if teacher == "naive":
            masks, steps = class_masks(shots, "naive"), recipe.steps
            with preliminary():
                taught = trainer.fit_masks(
                    masks, range(len(shots)), steps=steps, stops={steps}, title="Training the teacher"
                )
            return trainer.detect(taught.states[steps], pool.samples)
        return trainer.comm.on_main(outside[teacher])[: len(pool)]

    answers = {teacher: ask(teacher) for teacher in usable_teachers(recipe, trainer.start.zero_shot)}
    masks, record = assign_negatives(pool, recipe, answers)
    return Labels(pool, len(shots), masks), record | {"images": record["images"][: len(shots)]}
