"""One fine-tuning, from labels to a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, count
from pathlib import Path
from typing import Any

import torch

from ..data import Dataset, Sample, count_seen, listed
from ..errors import FsodError
from ..evaluation import (
    Measured,
    Training,
    choose_thresholds,
    diagnose,
    expected_on,
    read_shots,
    score,
    unmeasured,
    write_report,
)
from ..models import Network, true_float32
from ..prefetching import prefetch
from ..progress import log, track, under_torchrun
from ..runs import REPORT, FeatureCache, Run, TorchDetector, is_run, write_run
from ..runtime import Decoding, Detections
from .augmentation import fixed_views, render, with_fitting_crop
from .checkpoints import Checkpoints
from .comm import Comm, joined
from .initialisation import Initialisation, choose_prompts, starting_network
from .job import Job
from .launch import launch
from .loop import Diverged, LossHistory, train
from .losses import CachedLossComputer, LiveLossComputer, LossComputer
from .negatives.assignment import assign_negatives, class_masks
from .negatives.teachers import outside_teachers, usable_teachers
from .recipe import Recipe, make_recipe
from .selection import ZERO_SHOT, Selection, held_out_images, subset, train_and_select
from .state import State, applied, load_state, state_of, trained_parameters, unfreeze

# Below this share of labelled boxes with a proposal, no head can do well on the frozen trunk.
LOW_RECALL = 0.4


@dataclass(frozen=True)
class _Outcome:
    """All that a run stores besides the network's own tensors."""

    recipe: Recipe
    start: Initialisation
    decoding: Decoding
    metrics: dict[str, Any]
    negatives: dict[str, Any] = field(default_factory=lambda: {"method": None, "teachers": {}, "images": []})
    losses: dict[str, LossHistory] = field(default_factory=dict)
    measured: Measured | None = None


def finetune(job: Job) -> Run:
    if job.devices and job.devices > 1 and job.recipe.steps and not under_torchrun():
        return launch(job, job.devices)
    with joined(job.device, job.devices) as (comm, device):
        with torch.enable_grad(), true_float32(device):  # whatever the calling program has set
            outcome = _train(job, comm, device)
        return comm.on_main(lambda: _write(job, job.out, outcome))


def _train(job: Job, comm: Comm, device: torch.device) -> _Outcome:
    recipe, shots, checkpoints = job.recipe, _as_scored(job), Checkpoints(job.out)
    outside = outside_teachers(recipe, job.shots, str(device))
    if "teachers" in job.settings and recipe.negatives != "pseudo":
        log.warning("Only --negatives pseudo asks a teacher, so %s is not used.", listed(recipe.teachers))
    log.info("%d classes, with %d boxes in %d images.", len(shots.names), sum(shots.box_counts()), len(shots.samples))
    log.info("Loading %s on the %s.", recipe.model, "GPU" if device.type == "cuda" else "CPU")
    start = starting_network(recipe, shots, device)
    decoding = _starting_decoding(recipe, start, shots.names)
    metrics: dict[str, Any] = {"steps": 0, "trained": []}
    if not recipe.steps:
        if not start.zero_shot:
            log.warning("This classifier starts from random values, so with --steps 0 its answers are random.")
        return _Outcome(recipe, start, decoding, metrics)

    # How deep to train.
    cache, surveyed = FeatureCache(start.network), held_out_images(shots, recipe.seed)
    frozen = TorchDetector(start.network, decoding, recipe.candidates, cache)
    if not recipe.trains_trunk:
        recall = comm.on_main(lambda: diagnose(frozen, subset(shots, surveyed), "Trunk features")[0].overall or 0)
        metrics["proposal_recall"] = round(recall, 4)
        recipe = make_recipe(_depth_for(recall, job.settings))
        if recipe.trains_trunk:  # which has defaults of its own
            start = starting_network(recipe, shots, device)
            cache = FeatureCache(start.network)
            frozen = TorchDetector(start.network, decoding, recipe.candidates, cache)
    network = start.network
    recipe = with_fitting_crop(recipe, shots.samples, network.canvas)
    _warn_of_empty_classes(shots, start)

    # What the frozen network settles: prompts, and the head's statistics.
    if not recipe.trains_trunk:
        comm.map(partial(_cache_views, cache, network, shots, recipe), surveyed)
    scored_on = job.validation or subset(shots, surveyed)
    metrics["prompts"] = choose_prompts(
        start, shots.names, lambda: score(scored_on, _detect(frozen, comm, scored_on.samples))
    )
    with torch.no_grad():
        network.head.calibrate(frozen.features(shots.samples[image].path)[0] for image in surveyed)

    # Negatives, training and selection.
    unfreeze(network, recipe.parts)
    metrics["trained"] = list(recipe.parts)
    compute: LossComputer = CachedLossComputer(network, shots, recipe, cache)
    detector = frozen
    if recipe.trains_trunk:  # cached features are only right while the trunk is as it started
        compute, detector = (
            LiveLossComputer(network, shots, recipe),
            TorchDetector(network, decoding, recipe.candidates),
        )
    fit = partial(train, compute, checkpoints=checkpoints, comm=comm)

    def detect(state: State, samples: Sequence[Sample]) -> list[Detections]:
        with applied(network, state):
            return _detect(detector, comm, samples, "Scoring" if recipe.trains_trunk else None)

    def ask(teacher: str) -> list[Detections]:
        if teacher == "zero-shot":
            return _detect(frozen, comm, shots.samples, "Asking the teacher")
        if teacher == "naive":
            everything, steps = range(len(shots.samples)), recipe.steps
            taught = fit(
                class_masks(shots, "naive"), everything, steps=steps, stops={steps}, title="Training the teacher"
            )
            return detect(taught.states[steps], shots.samples)
        return comm.on_main(outside[teacher])

    outcome = _Outcome(recipe, start, decoding, metrics)
    try:
        answers = {teacher: ask(teacher) for teacher in usable_teachers(recipe, start.zero_shot)}
        masks, negatives = assign_negatives(shots, recipe, answers)
        outcome = replace(outcome, negatives=negatives)
        selection = train_and_select(
            partial(fit, masks), detect, state_of(network), shots, job.validation, recipe, start.zero_shot
        )
    except Diverged as error:
        load_state(network, error.state)
        rescued = replace(outcome, metrics=metrics | {"steps": error.good_step})
        names = (job.out.with_name(f"{job.out.name}-last-good-{number}") for number in count(1))
        run = comm.on_main(lambda: _write(job, next(path for path in names if not path.exists()), rescued))
        raise FsodError(f"{error} The last good state, of step {error.good_step}, is the run {run.path}.") from None
    load_state(network, selection.state)
    return _with_selection(outcome, selection, shots)


def _as_scored(job: Job) -> Dataset:
    """Only `naive` vouches for a plain file. Otherwise an image is scored on its labelled and declared classes."""
    return replace(job.shots, federated=job.shots.federated or job.recipe.negatives != "naive")


def _default_threshold(recipe: Recipe) -> float:
    return recipe.family.threshold if recipe.threshold is None else recipe.threshold


def _starting_decoding(recipe: Recipe, start: Initialisation, names: tuple[str, ...]) -> Decoding:
    earlier = start.thresholds if recipe.threshold is None else {}
    thresholds = tuple(earlier.get(name, _default_threshold(recipe)) for name in names)
    return Decoding(names, thresholds, start.network.score_floor, recipe.nms_iou, recipe.max_detections)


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


def _warn_of_empty_classes(shots: Dataset, start: Initialisation) -> None:
    if empty := [name for name, boxes in zip(shots.names, shots.box_counts(), strict=True) if not boxes]:
        stay = f"stay {'as they are' if start.thresholds else 'zero-shot'}: nothing is trained for or against them"
        fate = stay if start.thresholds or start.zero_shot else "cannot be learned"
        log.warning("%s has no boxes of %s. Such classes %s.", shots.source, listed(empty), fate)


def _cache_views(
    cache: FeatureCache, network: Network, shots: Dataset, recipe: Recipe, images: Sequence[int]
) -> list[int]:
    views = [view for image in images for view in fixed_views(image, shots.samples[image], recipe)[1:]]
    rendered = prefetch(lambda view: render(view, shots.samples[view.image], network.canvas), views)
    for prepared in track(rendered, "Trunk features of other views", len(views)):
        cache.features(prepared)
    return list(images)


def _detect(
    detector: TorchDetector, comm: Comm, samples: Sequence[Sample], title: str | None = None
) -> list[Detections]:
    return comm.map(
        lambda own: [detector.predict(one.path, 0) for one in (track(own, title) if title else own)], samples
    )


def _with_selection(outcome: _Outcome, selection: Selection, shots: Dataset) -> _Outcome:
    recipe, decoding, held_out = outcome.recipe, outcome.decoding, selection.held_out
    chosen, metrics = selection.chosen, selection.metrics
    if recipe.threshold is None and selection.source != "training":
        found = choose_thresholds(held_out, selection.detections, _default_threshold(recipe), decoding.floor)
        # A class without any box is not trained, so the others say nothing of its scores.
        known = {name for data in (held_out, shots) for name in compress(data.names, data.box_counts())}
        before = zip(decoding.classes, decoding.thresholds, strict=True)
        thresholds = tuple(found.get(name, old) if name in known else old for name, old in before)
        decoding = replace(decoding, thresholds=thresholds)
    if chosen == ZERO_SHOT:
        log.warning("No trained candidate beat zero-shot on held-out labels, so the run stays zero-shot.")
    elif ZERO_SHOT in metrics and metrics[chosen].ap < metrics[ZERO_SHOT].ap:
        log.warning("AP is lower than before training, but these labels cannot settle that. --val DATA can.")
    earlier = Path(recipe.weights or "")
    seen = count_seen(held_out, read_shots(earlier), earlier) if recipe.weights and is_run(earlier) else 0
    figures = {
        "steps": 0 if chosen == ZERO_SHOT else chosen.stop(recipe.steps),
        "strength": chosen.strength,
        "measured_on": selection.source,
        "before": metrics[ZERO_SHOT].to_json() if ZERO_SHOT in metrics else None,
        "after": metrics[chosen].to_json(),
        "candidates": [
            {"steps": candidate.stop(recipe.steps), "strength": candidate.strength, "ap": result.ap}
            for candidate, result in metrics.items()
        ],
    }
    measured = Measured(held_out, selection.detections, metrics[chosen], selection.source, seen)
    return replace(
        outcome, decoding=decoding, metrics=outcome.metrics | figures, losses=selection.histories, measured=measured
    )


def _write(job: Job, path: Path, outcome: _Outcome) -> Run:
    network, decoding = outcome.start.network, outcome.decoding
    thresholds = dict(zip(decoding.classes, decoding.thresholds, strict=True))
    expected, measured = unmeasured(decoding.classes), outcome.measured
    if measured and not measured.seen:
        expected = expected_on(measured.dataset, measured.detections, thresholds, measured.source)
    metrics = outcome.metrics | {"thresholds": thresholds} | expected.to_json()
    write_run(
        path,
        network,
        trained_parameters(network).keys() | outcome.start.inherited,
        settings=outcome.recipe.to_json(),
        decoding=decoding,
        split=job.shots,
        documents={"metrics": metrics, "negatives": outcome.negatives, "losses": {"trainings": outcome.losses}},
        overwrite=job.overwrite,
    )
    Checkpoints(job.out).discard()
    if outcome.measured:
        training = Training(_as_scored(job), metrics, outcome.negatives, outcome.losses)
        write_report(path / REPORT, path.name, outcome.measured, thresholds, training)
    return Run(path, outcome.recipe.model, decoding.classes, metrics)
