"""From a finished training to a run's files."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...evaluation import Training, write_report
from ...models import adapter_parameters
from ...runs import REPORT, Run, SecondStageRecord, write_run
from ..context import Context
from ..fitting.state import State, state_of
from ..fitting.trainer import Trainer
from ..labels import Labels
from ..planning.slicing import in_originals, slice_advice
from ..selection.cross_validation import Selection
from .figures import expected_figures, measured_by, selection_figures, unknown_figures, with_thresholds
from .grown import added_head, grown_decoding, kept_figures, of_added, with_capacity, with_earlier_labels
from .lineage import lineage


@dataclass(frozen=True)
class Outcome:
    """What a recipe gives. A network that was not trained to the end has no labels and no selection."""

    trainer: Trainer
    metrics: dict[str, Any]
    negatives: dict[str, Any] = field(default_factory=lambda: {"method": None, "teachers": {}, "images": []})
    labels: Labels | None = None
    selection: Selection | None = None
    second_stage: tuple[SecondStageRecord, State] | None = None

    def with_metrics(self, **metrics: object) -> "Outcome":
        return replace(self, metrics=self.metrics | metrics)


def write_outcome(context: Context, path: Path, outcome: Outcome) -> Run:
    job, trainer, selection, labels = context.job, outcome.trainer, outcome.selection, outcome.labels
    settings, split, growth = trainer.recipe.to_json(), (job.sliced or job).shots, job.growth
    measured = selection and measured_by(selection, job, trainer.decoding)
    decoding = with_thresholds(trainer, measured) if measured else trainer.decoding
    added_to = None
    if growth:
        head = added_head(growth, decoding.thresholds if decoding is not trainer.decoding else None)
        decoding, added_to = grown_decoding(decoding, growth, head, split), (growth.run, head)
        measured, split = measured and of_added(measured, growth, head), with_earlier_labels(split, growth)
        settings["candidates"] = with_capacity(trainer.recipe.candidates, head)

    thresholds = dict(zip(decoding.classes, decoding.thresholds, strict=True))
    metrics: dict[str, Any] = unknown_figures(decoding.classes) | outcome.metrics | {"thresholds": thresholds}
    metrics["weights"] = lineage(context, trainer, labels, metrics.pop("teachers", ()))
    if selection and measured:
        metrics |= selection_figures(selection, trainer) | expected_figures(job, selection, measured, thresholds)
    if growth:
        metrics |= kept_figures(metrics, growth)
    if job.sliced:
        decoding, metrics["slice"] = replace(decoding, slice=job.sliced.slicer.side), job.sliced.slicer.side
    elif advice := slice_advice(job):
        metrics["advice"] = f"{advice} {metrics.get('advice', '')}".strip()

    completed = found = None
    if labels and (labels.last or labels.dataset.completed):
        whole = in_originals(labels, job.sliced) if job.sliced else labels
        completed, found = None if job.pasted else whole.to_dataset(), whole.to_json()
        metrics["found_boxes"] = sum(len(image["boxes"]) for image in found["images"])
    losses = selection.histories if selection else {}
    documents = {"metrics": metrics, "negatives": outcome.negatives, "losses": {"trainings": losses}}
    network = trainer.network
    write_run(
        path,
        network,
        state_of(network).keys() | adapter_parameters(network).keys() | trainer.start.inherited,
        settings=settings,
        decoding=decoding,
        split=split,
        completed=completed,
        documents=documents | ({"found": found} if found else {}),
        overwrite=job.overwrite,
        second_stage=outcome.second_stage,
        added_to=added_to,
    )
    context.checkpoints.discard()
    if measured:
        pasted = ", on pasted crops: these figures may not hold on real images" * ("measured_on_pasted" in metrics)
        training = Training(
            context.shots, metrics, outcome.negatives, losses, labels.to_json() if labels and found else None
        )
        write_report(path / REPORT, path.name + pasted, measured, thresholds, training)
    return Run(path, trainer.recipe.model, decoding.classes, metrics)
