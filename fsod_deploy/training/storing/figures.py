"""A run's thresholds, and what it tells the user to expect, from the images that its training held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data import Dataset, count_seen, listed
from ...evaluation import (
    UNKNOWN_AP,
    Measured,
    choose_thresholds,
    expected_ap,
    expected_on,
    read_trained,
    unmeasured,
    warn_of_unfound,
    without_repeats,
)
from ...progress import log
from ...runs import is_run
from ...runtime import Decoding, Detections, one_label_each
from ..fitting.trainer import Trainer
from ..planning.job import Job
from ..selection.cross_validation import ZERO_SHOT, Selection

_ON_SLICES = (
    " They are slices, so a whole image, with more background, may have more false alarms. "
    "`fsod-deploy calibrate` measures on whole images."
)
_KEPT_OF_SLICES = 0.75  # the least share of the AP on slices that whole images have kept, in docs/benchmarks.md
_ON_HELPED = (
    " The held-out boxes helped to label the unlabelled images, which flatters the figures. The low end of the AP "
    "allows for that, and --val DATA avoids it."
)


def measured_by(selection: Selection, job: Job, decoding: Decoding) -> Measured:
    detections = [one_label_each(found, decoding) for found in selection.detections]
    earlier, whole = Path(job.recipe.weights or ""), job.sliced and (job.sliced.validation or job.sliced.shots)
    # A run that this one goes on from may have been trained on these images, but not for classes that are added to it.
    continues = job.recipe.weights and is_run(earlier) and not job.growth
    seen = count_seen(whole or selection.held_out, read_trained(earlier), earlier) if continues else 0
    metrics = selection.after
    return Measured(selection.held_out, detections, metrics, selection.source, seen, scored=selection.detections)


def with_thresholds(trainer: Trainer, measured: Measured) -> Decoding:
    recipe, decoding = trainer.recipe, trainer.decoding
    if recipe.threshold is not None or measured.source == "training":
        return decoding
    best = choose_thresholds(measured.dataset, measured.detections, recipe.default_threshold, decoding.floor)
    # A class without any box is not trained, so the others say nothing of its scores.
    boxed = measured.dataset.boxed_names() | trainer.shots.boxed_names()
    before = zip(decoding.classes, decoding.thresholds, strict=True)
    return replace(decoding, thresholds=tuple(best.get(name, old) if name in boxed else old for name, old in before))


def selection_figures(selection: Selection, trainer: Trainer) -> dict[str, Any]:
    chosen, metrics, steps = selection.chosen, selection.metrics, trainer.recipe.steps
    if chosen == ZERO_SHOT and not selection.rescored:
        log.warning("Training did not improve on the pretrained model, so the run stays zero-shot.")
    elif ZERO_SHOT in metrics and selection.after.ap < metrics[ZERO_SHOT].ap:
        log.warning("AP is lower than before training, but these labels cannot settle that. --val DATA can.")
    where = "the training images" if selection.source == "training" else "held-out labels"
    warn_of_unfound(selection.after, trainer.decoding.classes, where)
    return {
        "steps": 0 if chosen == ZERO_SHOT else chosen.stop(steps),
        "strength": chosen.strength,
        "measured_on": selection.source,
        "before": metrics[ZERO_SHOT].to_json() if ZERO_SHOT in metrics else None,
        "after": selection.after.to_json(),
        "candidates": [
            {"steps": candidate.stop(steps), "strength": candidate.strength, "ap": result.ap}
            for candidate, result in metrics.items()
        ],
    }


def expected_figures(
    job: Job, selection: Selection, measured: Measured, thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """Only images that are new to the network, and that are not made up, tell anything."""
    pasted = job.pasted if measured.source != "validation" else ()
    figures = unknown_figures(list(thresholds))
    if not measured.seen and measured.source != "training":
        expected = expected_on(measured.dataset, measured.detections, thresholds, measured.source)
        scored: tuple[Dataset, Sequence[Detections]] = selection.held_out, selection.detections
        scored = without_repeats(*scored) if selection.folds else scored
        low, high = UNKNOWN_AP if pasted else expected_ap(*scored, job.shots.boxed_names())
        low = float(round(selection.lowered(low)))
        high = min(high + max(-round(selection.luck), 0), 100.0)
        if job.sliced:
            expected, low = replace(expected, basis=expected.basis + _ON_SLICES), float(int(_KEPT_OF_SLICES * low))
        if selection.helped:
            expected = replace(expected, basis=expected.basis + _ON_HELPED)
        figures = {"expected_ap": [low, high]} | expected.to_json()
    return figures | _on_pasted(figures, pasted) if pasted else figures


def unknown_figures(classes: Sequence[str]) -> dict[str, Any]:
    return {"expected_ap": list(UNKNOWN_AP)} | unmeasured(classes).to_json()


def _on_pasted(metrics: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Each crop is in several scenes, so not even the held-out ones are new."""
    ranges = metrics["expected"] | unmeasured(names).ranges
    others = ranges != unmeasured(list(ranges)).ranges
    return {
        "measured_on_pasted": list(names),
        "expected": ranges,
        "expected_basis": f"The thresholds of {listed(names)} come from crops pasted into made-up scenes, and "
        "may not hold on real images. Their AP, precision and recall there are unknown."
        + f" {metrics['expected_basis']}"
        * others,
        "expected_advice": "Run `fsod-deploy calibrate` on a few fully labelled real images, or pass those to --val.",
    }
