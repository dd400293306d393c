"""From settings to a network that is ready to train, and the labels that it starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..models import Plan
from ..progress import log
from .completion.labels import Labels
from .context import Context
from .cost import gigaflops
from .negatives.asking import starting_labels
from .recipe import make_recipe
from .search import LOW_RECALL, blindness, fallback_plan, measured_survey, scout_settings, survey_of
from .self_training import complete_by_folds
from .trainer import Trainer


@dataclass(frozen=True)
class Ready:
    """A network with its prompts and statistics settled, and the labels that its teachers give."""

    trainer: Trainer
    labels: Labels
    negatives: dict[str, Any]
    metrics: dict[str, Any]


def as_set(context: Context, settings: Mapping[str, Any]) -> Ready:
    """The network that `settings` describe. If its trunk is trained, a frozen scout completes its labels first."""
    recipe, metrics = make_recipe(settings), {}
    if recipe.trains_trunk and recipe.negatives == "completed" and recipe.weights != "imagenet":
        scout = _ready(context, context.trainer(scout_settings(settings)))
        labels = completed_labels(context, scout)
        trainer = context.trainer(settings)
        trainer.cache_images(trainer.surveyed, "Trunk features")
        return Ready(trainer, labels, scout.negatives, {"prompts": trainer.settle(context.job.validation)})
    trainer = context.trainer(settings)
    if not recipe.trains_trunk:
        recall = trainer.proposal_recall()
        metrics = {"proposal_recall": round(recall, 4)}
        deeper = _depth_for(recall, settings)
        if make_recipe(deeper).trains_trunk:
            ready = as_set(context, deeper)
            return replace(ready, metrics=metrics | ready.metrics)
        trainer = trainer.with_recipe(train=make_recipe(deeper).train)
    ready = _ready(context, trainer)
    return replace(ready, metrics=metrics | ready.metrics)


def searched(context: Context) -> Ready:
    """What the user set stays as it is, but for a model that is blind to the objects, with its own settings."""
    given, recipe = context.job.settings, context.job.recipe
    trainer = context.trainer(given if recipe.weights == "imagenet" else scout_settings(given) | {"max_unlabelled": 0})
    figures = {"default_gigaflops": gigaflops(trainer.network, context.shots.samples[0])}
    if recipe.weights == "imagenet":
        plan = recipe.family.plan(survey_of(trainer))
        plan = Plan(plan.settings | {"negatives": "completed"}, plan.reason)
    else:
        figures["proposal_recall"] = round(recall := trainer.proposal_recall(), 4)
        survey = measured_survey(trainer, _ready(context, trainer).labels)
        plan, blind = recipe.family.plan(survey), blindness(survey, recall)
        if blind and plan.settings and "train" not in plan.settings:  # the objects may only be too small
            trainer = context.trainer(plan.settings | scout_settings(given) | {"max_unlabelled": 0})
            recall = trainer.proposal_recall()
            blind = blindness(measured_survey(trainer, _ready(context, trainer).labels), recall)
        plan = fallback_plan(recipe, blind) if blind else plan
    chosen = {key: value for key, value in plan.settings.items() if key not in given or key == "model"}
    settings = {**given, **chosen}
    if "model" in chosen:
        settings = {
            key: value
            for key, value in settings.items()
            if key not in {*recipe.family.settings, "prompts", "class_vectors"}
        }
    said = ", ".join(f"{key}: {value}" for key, value in chosen.items()) or "the model's own settings"
    choice = f"Chose {said}, because {plan.reason}."
    (log.warning if "model" in chosen else log.info)(choice)
    del trainer
    ready = as_set(context, settings)
    return replace(ready, metrics=figures | ready.metrics | {"chosen": chosen, "choice": choice})


def _ready(context: Context, trainer: Trainer) -> Ready:
    if not trainer.recipe.trains_trunk:
        trainer.cache_images(range(len(trainer.shots), len(trainer.pool)), "Trunk features of unlabelled images")
    prompts = trainer.settle(context.job.validation)
    return Ready(trainer, *starting_labels(trainer, context.outside_teachers), {"prompts": prompts})


def completed_labels(context: Context, ready: Ready) -> Labels:
    recipe = ready.trainer.recipe
    if recipe.negatives != "completed" or context.pool.fully_labelled:
        return ready.labels
    return complete_by_folds(ready.trainer, ready.labels, context.naming_crops, recipe.completion_rounds)


def _depth_for(recall: float, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings with `--train auto` decided. Without it, low recall is a warning."""
    finding = f"The frozen trunk's proposals cover {recall:.0%} of the labelled boxes"
    if make_recipe(settings).train != ("auto",):
        if recall < LOW_RECALL:
            log.warning("%s, and no head can find the rest. --train auto trains the trunk too.", finding)
        return settings
    if recall < LOW_RECALL:
        log.info("%s, under %.0f%%, so all parts are trained.", finding, 100 * LOW_RECALL)
        return {**settings, "train": "all"}
    log.info("%s, which is enough, so it stays frozen.", finding)
    return {key: value for key, value in settings.items() if key != "train"}
