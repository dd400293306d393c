"""Test AP of owlvit-b32 at 10 shots, as a mean over seeds, and what the fine-tuning costs."""

import json
import shutil
from pathlib import Path
from statistics import mean

import click
from _common import Targets, cost, data_option, fsod_deploy, out_option

_DEFAULT_AP = {"chess": 46, "aquarium": 21.2, "street": 13.2}
_ACCURATE_AP = {"chess": 60, "aquarium": 27, "street": 18, "pcb": 35}


@click.command(help=__doc__)
@data_option
@out_option
@click.option("--accurate", is_flag=True, help="With --config accurate, and the training images as --unlabelled.")
@click.option("--seeds", default=3, show_default=True)
@click.argument("names", nargs=-1)
def main(data: Path, out: Path, accurate: bool, seeds: int, names: tuple[str, ...]) -> None:
    targets, wanted = Targets(), _ACCURATE_AP if accurate else _DEFAULT_AP
    for name in names or wanted:
        train, test, aps = data / name / "train.json", data / name / "test.json", []
        flags: tuple[object, ...] = ("--model", "owlvit-b32")
        if accurate:
            flags = "--config", "accurate", "--unlabelled", _training_images(train, out / f"{name}-images")
        for seed in range(seeds):
            run = out / f"{name}{'-accurate' * accurate}-{seed}"
            spent = cost("finetune", train, *flags, "--shots", 10, "--seed", seed, "--out", run, "--overwrite")
            aps.append(fsod_deploy("evaluate", run, test)["ap"])
            click.echo(f"{name}, seed {seed}: {aps[-1]:.2f} AP, in {run}")
            if not seed:  # the others find some of their features in the cache
                targets.at_most(f"{name}, minutes", spent.seconds / 60, 20 if accurate else 5)
                targets.at_most(f"{name}, GB", spent.gigabytes, 6)
        targets.at_least(f"{name}, AP", mean(aps), wanted[name])
    targets.finish()


def _training_images(labels: Path, folder: Path) -> Path:
    """A dataset's own folder holds the test images too."""
    folder.mkdir(parents=True, exist_ok=True)
    for image in json.loads(labels.read_bytes())["images"]:
        shutil.copy2(labels.parent / "images" / image["file_name"], folder)
    return folder


if __name__ == "__main__":
    main()
