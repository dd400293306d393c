"""Whether a run's stated ranges hold on fully labelled test data, and how good its thresholds are there."""

import json
from pathlib import Path

import click
import numpy as np
from _common import Targets, run_argument

import fsod_deploy
from fsod_deploy.evaluation.evaluator import detect_all
from fsod_deploy.evaluation.matching import outcomes_of
from fsod_deploy.runs.detector import open_run


@click.command(help=__doc__)
@run_argument
@click.argument("test", type=click.Path(exists=True, path_type=Path))
def main(run: Path, test: Path) -> None:
    dataset, metrics = fsod_deploy.load_dataset(test, subset="test"), json.loads((run / "metrics.json").read_bytes())
    with open_run(run, None, cached=True) as detector:
        detections = detect_all(detector, dataset)
    held, widths, own_f1, best_f1 = [], [], [], []
    for name, outcomes in zip(dataset.names, outcomes_of(dataset, detections), strict=True):
        if not (boxes := len(outcomes.ground_truth)):
            continue
        hits = np.cumsum([0, *(hit for _, hit in outcomes.evaluated)])
        answers = sum(score >= metrics["thresholds"][name] for score, _ in outcomes.evaluated)
        real = {"recall": hits[answers] / boxes} | ({"precision": hits[answers] / answers} if answers else {})
        for kind, value in real.items():
            low, high = metrics["expected"][name][kind]
            held.append(low <= value <= high)
            widths.append(high - low)
        f1 = 200 * hits / (np.arange(len(hits)) + boxes)
        own_f1.append(f1[answers])
        best_f1.append(f1.max())
    click.echo(f"{sum(held)} of {len(held)} in range. F1 {np.mean(own_f1):.1f}, and at best {np.mean(best_f1):.1f}.")
    targets = Targets()
    targets.at_least("Share of real figures in their ranges", float(np.mean(held)), 0.8)
    targets.at_most("Mean width", float(np.mean(widths)), 0.5)
    targets.at_least("Share of the best F1", float(np.mean(own_f1) / np.mean(best_f1)), 0.9)
    targets.finish()


if __name__ == "__main__":
    main()
