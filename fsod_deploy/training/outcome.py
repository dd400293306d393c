"""From a finished training to a run: its thresholds, its figures and its files."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

from torch import nn

from ..data import count_seen
from ..evaluation import (
    Measured,
    Training,
    choose_thresholds,
    expected_on,
    read_trained,
    unmeasured,
    warn_of_unfound,
    write_report,
)
from ..models import adapter_parameters
from ..progress import log
from ..runs import REPORT, LookRecord, Run, is_run, write_run
from ..runtime import Decoding, one_label_each
from .completion.labels import Labels
from .context import Context
from .loop import LossHistory
from .selection import ZERO_SHOT, Selection
from .slicing import ON_SLICES, found_in_originals, slice_advice
from .state import trained_parameters
from .trainer import Trainer


@dataclass(frozen=True)
class Outcome:
    """All that a run stores besides the network's own tensors."""

    trainer: Trainer
    decoding: Decoding
    metrics: dict[str, Any]
    negatives: dict[str, Any] = field(default_factory=lambda: {"method": None, "teachers": {}, "images": []})
    losses: dict[str, LossHistory] = field(default_factory=dict)
    measured: Measured | None = None
    found: dict[str, Any] | None = None
    second_look: tuple[LookRecord, nn.Linear] | None = None


def with_selection(outcome: Outcome, selection: Selection, labels: Labels) -> Outcome:
    recipe, shots, decoding, held_out = (
        outcome.trainer.recipe,
        outcome.trainer.shots,
        outcome.decoding,
        selection.held_out,
    )
    chosen, metrics = selection.chosen, selection.metrics
    detections = [one_label_each(found, decoding) for found in selection.detections]
    estimate = labels.estimate(selection.folds)
    if recipe.threshold is None and selection.source != "training":
        found = choose_thresholds(held_out, detections, recipe.default_threshold, decoding.floor, estimate)
        # A class without any box is not trained, so the others say nothing of its scores.
        known = {name for data in (held_out, shots) for name in compress(data.names, data.box_counts())}
        before = zip(decoding.classes, decoding.thresholds, strict=True)
        thresholds = tuple(found.get(name, old) if name in known else old for name, old in before)
        decoding = replace(decoding, thresholds=thresholds)
    if chosen == ZERO_SHOT:
        log.warning("No trained candidate beat zero-shot on held-out labels, so the run stays zero-shot.")
    elif ZERO_SHOT in metrics and metrics[chosen].ap < metrics[ZERO_SHOT].ap:
        log.warning("AP is lower than before training, but these labels cannot settle that. --val DATA can.")
    warn_of_unfound(
        metrics[chosen], decoding.classes, "the shots" if selection.source == "training" else "held-out labels"
    )
    earlier = Path(recipe.weights or "")
    seen = count_seen(held_out, read_trained(earlier), earlier) if recipe.weights and is_run(earlier) else 0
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
    if found_record := labels.to_json():
        figures["found_boxes"] = sum(len(image["boxes"]) for image in found_record["images"])
    return replace(
        outcome,
        decoding=decoding,
        metrics=outcome.metrics | figures,
        losses=selection.histories,
        measured=Measured(held_out, detections, metrics[chosen], selection.source, seen, estimate),
        found=found_record,
    )


def write_outcome(context: Context, path: Path, outcome: Outcome) -> Run:
    trainer, decoding, measured = outcome.trainer, outcome.decoding, outcome.measured
    if measured and (sliced := context.job.sliced) and is_run(earlier := Path(trainer.recipe.weights or "-")):
        measured = replace(measured, seen=count_seen(sliced.validation or sliced.shots, read_trained(earlier), earlier))
    thresholds = dict(zip(decoding.classes, decoding.thresholds, strict=True))
    expected = unmeasured(decoding.classes)
    if measured and not measured.seen:
        expected = expected_on(measured.dataset, measured.detections, thresholds, measured.source, measured.estimate)
    split, found = context.job.shots, outcome.found
    if sliced := context.job.sliced:
        split, found = sliced.shots, found and found_in_originals(found, sliced.slicer)
        decoding = replace(decoding, slice=sliced.slicer.side)
        expected = replace(expected, basis=expected.basis + ON_SLICES * bool(measured and not measured.seen))
    metrics = outcome.metrics | {"thresholds": thresholds} | expected.to_json()
    metrics |= {"slice": decoding.slice} if sliced else {"advice": hint} if (hint := slice_advice(context.job)) else {}
    documents = {"metrics": metrics, "negatives": outcome.negatives, "losses": {"trainings": outcome.losses}}
    write_run(
        path,
        trainer.network,
        trained_parameters(trainer.network).keys()
        | adapter_parameters(trainer.network).keys()
        | trainer.start.inherited,
        settings=trainer.recipe.to_json(),
        decoding=decoding,
        split=split,
        documents=documents | ({"found": found} if found else {}),
        overwrite=context.job.overwrite,
        second_look=outcome.second_look,
    )
    context.checkpoints.discard()
    if measured:
        training = Training(context.shots, metrics, outcome.negatives, outcome.losses, outcome.found)
        write_report(path / REPORT, path.name, measured, thresholds, training)
    return Run(path, trainer.recipe.model, decoding.classes, metrics)
