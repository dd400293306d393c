"""The labelling loop, with train.json as the person who labels: 20 images by `prelabel --pick` against 20 random ones.

Each is added, fully labelled, to the 5 shots of an owlvit-b32 run. A second call goes on where one stopped.
"""

import json
import random
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import click
from _common import Targets, data_option, out_option

import fsod_deploy as fd

_SHOTS, _ADDED, _GAIN = 5, 20, 1.5


@click.command(help=__doc__)
@data_option
@out_option
@click.option("--seed", "seeds", multiple=True, default=(0, 1, 2), show_default=True, help="Repeatable.")
@click.argument("names", nargs=-1)
def main(data: Path, out: Path, seeds: tuple[int, ...], names: tuple[str, ...]) -> None:
    targets = Targets()
    for name in names or ("chess", "aquarium"):
        train, test = (fd.load_dataset(data / name / file) for file in ("train.json", "test.json"))
        rounds = [_round(train, test, out / f"picking-{name}-{seed}", seed) for seed in seeds]
        for side in ("first", "random", "picked"):
            aps, boxes = ([one[side][key] for one in rounds] for key in ("ap", "boxes"))
            click.echo(f"{name}, {side}: {mean(aps):.2f} AP {[round(ap, 2) for ap in aps]}, from {boxes} boxes")
        gain = mean(one["picked"]["ap"] - one["random"]["ap"] for one in rounds)
        targets.at_least(f"{name}, picked over random", gain, _GAIN)
    targets.finish()


def _round(train: fd.Dataset, test: fd.Dataset, folder: Path, seed: int) -> dict[str, Any]:
    shots = fd.split(train, _SHOTS, seed=seed)
    drawn = {sample.id for sample in shots.samples}
    pool = {str(record["image"]): record for record in train.to_records() if record["id"] not in drawn}

    def scored(side: str, added: list[str]) -> Any:
        run, result = folder / side, folder / f"{side}.json"
        if not result.exists():
            whole = [pool[path] | {"absent": sorted({*train.classes} - {*pool[path]["labels"]})} for path in added]
            labels = fd.Dataset.from_records(shots.to_records() + whole, train.classes, federated=True)
            if not run.exists():
                fd.finetune(labels if added else shots, run, model="owlvit-b32", seed=seed)
            ap = fd.evaluate(run, test).ap
            result.write_text(json.dumps({"ap": ap, "boxes": sum(labels.box_counts()), "added": added}))
        return json.loads(result.read_text())

    results = {"first": scored("first", [])}
    with TemporaryDirectory() as scratch:
        picks = fd.prelabel(folder / "first", list(pool), scratch, pick=_ADDED).images
    chance = random.Random(seed).sample(list(pool), _ADDED)
    return results | {"random": scored("random", chance), "picked": scored("picked", [one.image for one in picks])}


if __name__ == "__main__":
    main()
