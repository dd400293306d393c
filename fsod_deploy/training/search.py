"""`search`: the canvas, the tiles and how deep to train, chosen from the shots by way of a head on the frozen trunk."""

from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np

from ..evaluation import score
from ..models import Plan, Survey
from .completion.labels import Labels
from .recipe import Recipe
from .selection import held_out_labels
from .self_training import completion_folds, detect_by_folds
from .trainer import Trainer

# Below this share of labelled boxes with a proposal, no head can do well on the frozen trunk.
LOW_RECALL = 0.4
# What says how a trunk is trained, or on which canvas. A scout does without them.
_DEPTH = {"size", "train", "steps", "batch_size", "accumulation_steps", "learning_rate", "part_rates", "warmup_steps"}
_DEPTH |= {"weight_decay", "l2_sp", "crop", "folds", "sampled_boxes", "training_proposals"}


def scout_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For the model's default head on its frozen trunk, which is quick to train and hard to mislead."""
    return {key: value for key, value in settings.items() if key not in _DEPTH}


def survey_of(trainer: Trainer, zero_shot_ap: float | None = None, trained_ap: float | None = None) -> Survey:
    samples, canvas = trainer.shots.samples, trainer.network.canvas
    sizes = [
        np.sqrt(np.prod(one.boxes[:, 2:] - one.boxes[:, :2], axis=1) / (one.width * one.height))[~one.crowd]
        for one in samples
    ]
    aspect = median(sample.width / sample.height for sample in samples)
    window = canvas.height, canvas.width
    return Survey(trainer.recipe.model, aspect, np.concatenate(sizes).tolist(), window, zero_shot_ap, trained_ap)


def measured_survey(scout: Trainer, labels: Labels) -> Survey:
    """With the held-out AP before and after a short training of the head."""
    if not (folds := completion_folds(scout)) or not scout.start.zero_shot:
        return survey_of(scout)
    held_out = held_out_labels(scout.shots, folds)
    trained = detect_by_folds(
        scout.with_recipe(hflip=False, zoom_views=0), labels, folds, "Trying the head", others=False
    )
    before = score(held_out, scout.detect_frozen(held_out.samples)).ap
    return survey_of(scout, before, score(held_out, [trained[image] for fold in folds for image in fold]).ap)


def fallback_plan(recipe: Recipe, recall: float) -> Plan | None:
    """Another model, all of it trained, if this one is blind to the objects. Weights that were asked for stay."""
    if recall >= LOW_RECALL:
        return None
    reason = f"the proposals of {recipe.model} cover {recall:.0%} of the boxes, and no head can find the rest"
    if recipe.fallback and not recipe.weights:
        return Plan({"model": recipe.fallback, "weights": "imagenet", "negatives": "completed"}, reason)
    return Plan({"train": "all", "negatives": "completed"}, reason)


def advice(trainer: Trainer, recall: float, before: float | None, after: float) -> str | None:
    """What a default run says if `accurate` would take a way that is known to gain much."""
    recipe = trainer.recipe
    plan = fallback_plan(recipe, recall) or recipe.family.plan(survey_of(trainer, before, after))
    if plan.settings.keys() <= {"size"}:
        return None
    return f"--config accurate is likely to gain several AP here, in more time: {plan.reason}."
