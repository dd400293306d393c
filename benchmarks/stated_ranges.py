"""Whether runs' stated ranges hold on fully labelled test data, and how good their thresholds are there."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import torch
from _common import Targets
from torchvision.ops import box_iou

import fsod_deploy
from fsod_deploy.evaluation.evaluator import detect_all
from fsod_deploy.evaluation.matching import outcomes_of
from fsod_deploy.runs.detector import open_run

_PATH = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("runs", type=_PATH, nargs=-1, required=True)
@click.argument("test", type=_PATH)
def main(runs: tuple[Path, ...], test: Path) -> None:
    dataset, figures = fsod_deploy.load_dataset(test, subset="test"), defaultdict(list)
    for run in runs:
        for name, value in _figures(run, dataset):
            figures[name].append(value)
    held, own, best = figures["held"], np.mean(figures["own"]), np.mean(figures["best"])
    click.echo(f"{sum(held)} of {len(held)} in range. F1 {own:.1f}, and at best {best:.1f}.")
    targets = Targets()
    targets.at_least("Share of real figures in their ranges", float(np.mean(held)), 0.8)
    targets.at_most("Mean width", float(np.mean(figures["width"])), 0.5)
    targets.at_least("Share of the best F1", float(own / best), 0.9)
    targets.at_most("Per cent that repeat a box under another class", 100 * float(np.mean(figures["repeats"])), 1)
    targets.finish()


def _figures(run: Path, dataset: fsod_deploy.Dataset) -> Iterator[tuple[str, float]]:
    """The best F1 is that of any threshold on all detections, also those that repeat another class's box."""
    expected = json.loads((run / "metrics.json").read_bytes())["expected"]
    with open_run(run, None, cached=True) as detector:
        everything, answers = detect_all(detector, dataset), [detector.predict(one.path) for one in dataset.samples]
    for found in answers:
        boxes, classes = torch.tensor(found.boxes), torch.tensor(found.classes)
        repeats = ((box_iou(boxes, boxes) > 0.5) & (classes[:, None] != classes)).tril(-1).any(dim=1)
        yield from (("repeats", one) for one in repeats.tolist())
    for name, every, own in zip(
        dataset.names, outcomes_of(dataset, everything), outcomes_of(dataset, answers), strict=True
    ):
        if not (count := len(own.ground_truth)):
            continue
        hits, given = sum(hit for _, hit in own.evaluated), len(own.evaluated)
        for kind, value in ({"recall": hits / count} | ({"precision": hits / given} if given else {})).items():
            low, high = expected[name][kind]
            yield from (("held", low <= value <= high), ("width", high - low))
        running = np.cumsum([0, *(hit for _, hit in every.evaluated)])
        yield "own", 200 * hits / (given + count)
        yield "best", (200 * running / (np.arange(len(running)) + count)).max()


if __name__ == "__main__":
    main()
