"""Test AP of owlvit-b32 at 10 shots with classes added to a run, with crops as shots, and on two datasets at once."""

import json
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import click
from _common import Targets, data_option, fsod_deploy, out_option
from PIL import Image

from fsod_deploy import load_dataset, split
from fsod_deploy.evaluation import score
from fsod_deploy.evaluation.evaluator import detect_all
from fsod_deploy.evaluation.matching import outcomes_of
from fsod_deploy.runs import is_run, open_run

_HELD_BACK = {"chess": ("white bishop", "black rook"), "aquarium": ("penguin", "shark")}
_PARTS = ("added", "crops", "several")
_SHOTS = 10


class _Scores(NamedTuple):
    ap: dict[str, float]
    f1: dict[str, float]  # at the run's own thresholds, where an object gets one label


class _Runs(NamedTuple):
    data: Path
    out: Path
    seed: int
    resume: bool

    def labels(self, name: str) -> Path:
        return self.data / name / "train.json"

    def trained(self, title: str, *arguments: object) -> Path:
        run = self.out / f"{title}-{self.seed}"
        if not (self.resume and is_run(run)):
            fsod_deploy("finetune", *arguments, "--model=owlvit-b32", "--seed", self.seed, "--out", run, "--overwrite")
        return run

    def on_shots(self, title: str, *arguments: object) -> Path:
        return self.trained(title, *arguments, "--shots", _SHOTS)

    def scores(self, run: Path, name: str) -> _Scores:
        test = load_dataset(self.data / name / "test.json")
        with open_run(run, None, cached=True) as detector:
            everything, answers = detect_all(detector, test), [detector.predict(one.path) for one in test.samples]
        f1 = {
            label: 200 * sum(hit for _, hit in own.evaluated) / (len(own.evaluated) + len(own.ground_truth))
            for label, own in zip(test.names, outcomes_of(test, answers), strict=True)
        }
        scores = _Scores({label: ap or 0 for label, ap in score(test, everything).per_class.items()}, f1)
        (self.out / f"{run.name}-on-{name}.json").write_text(json.dumps(scores._asdict()))
        return scores


@click.command(help=__doc__)
@data_option
@out_option
@click.option("--seed", default=0, show_default=True)
@click.option("--dataset", "names", type=click.Choice(list(_HELD_BACK)), multiple=True, default=list(_HELD_BACK))
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
@click.option("--resume", is_flag=True, help="Take the runs that --out already holds.")
def main(data: Path, out: Path, seed: int, names: tuple[str, ...], parts: tuple[str, ...], resume: bool) -> None:
    runs, targets = _Runs(data, out, seed, resume), Targets()
    for name in names:
        usual = runs.scores(runs.on_shots(name, runs.labels(name)), name)
        click.echo(f"{name}, all classes from boxes: {mean(usual.ap.values()):.1f} AP")
        if "added" in parts:
            _added(runs, name, usual, targets)
        if "crops" in parts:
            _from_crops(runs, name, targets)
    if "several" in parts:
        both = runs.on_shots("+".join(names), *map(runs.labels, names))
        for name in names:
            click.echo(f"{name}, trained with the other dataset: {mean(runs.scores(both, name).ap.values()):.1f} AP")
    targets.finish()


def _added(runs: _Runs, name: str, together: _Scores, targets: Targets) -> None:
    new, labels = _HELD_BACK[name], runs.labels(name)
    old = [one for one in together.ap if one not in new]
    first = runs.on_shots(f"{name}-before", labels, *(f"--drop={one}" for one in new))
    keep = "--weights", first, "--keep-classes"
    grown = runs.on_shots(f"{name}-after", labels, *(f"--drop={one}" for one in old), *keep)
    before, after = runs.scores(first, name), runs.scores(grown, name)
    for title, scores in {"before": before, "after": after, "trained together": together}.items():
        for kind, classes in {"old": old, "new": new}.items():
            ap, f1 = (mean(figures[one] for one in classes) for figures in scores)
            click.echo(f"{name}, {kind} classes, {title}: {ap:.2f} AP, F1 {f1:.1f}")
    targets.at_most(f"{name}, the most AP that an old class loses", max(before.ap[k] - after.ap[k] for k in old), 0.5)


def _from_crops(runs: _Runs, name: str, targets: Targets) -> None:
    """Of the very boxes that the other runs train on."""
    folder, shots = runs.out / f"{name}-crops-{runs.seed}", split(runs.labels(name), _SHOTS, seed=runs.seed)
    for record in shots.to_records():
        with Image.open(record["image"]) as image:
            for number, (box, label) in enumerate(zip(record["boxes"], record["labels"], strict=True)):
                (folder / label).mkdir(parents=True, exist_ok=True)
                image.crop(tuple(box.round())).save(folder / label / f"{record['id']}-{number}.jpg", quality=95)
    pair = runs.trained(f"{name}-names", "--classes", ",".join(shots.names)), runs.trained(f"{name}-pasted", folder)
    named, pasted = (mean(runs.scores(run, name).ap.values()) for run in pair)
    click.echo(f"{name}: {named:.1f} AP from names, {pasted:.1f} from crops")
    targets.at_least(f"{name}, AP that crops gain over zero-shot", pasted - named, 0)


if __name__ == "__main__":
    main()
