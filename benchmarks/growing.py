"""Test AP of owlvit-b32 at 10 shots when two classes are added to a run, and when the shots are crops."""

from pathlib import Path
from statistics import mean

import click
from _common import Targets, data_option, fsod_deploy, out_option
from PIL import Image

from fsod_deploy import load_dataset, split

_HELD_BACK = {"chess": ("white bishop", "black rook"), "aquarium": ("penguin", "shark")}
_SHOTS = 10


@click.command(help=__doc__)
@data_option
@out_option
@click.option("--seed", default=0, show_default=True)
def main(data: Path, out: Path, seed: int) -> None:
    def test_ap(name: str, title: str, *arguments: object) -> dict[str, float]:
        run, flags = out / f"{name}-{title}", ("--model", "owlvit-b32", "--shots", _SHOTS, "--seed", seed)
        fsod_deploy("finetune", *arguments, *flags, "--out", run, "--overwrite")
        return fsod_deploy("evaluate", run, data / name / "test.json")["per_class"]

    targets = Targets()
    for name, new in _HELD_BACK.items():
        train = data / name / "train.json"
        old = [one for one in load_dataset(train).classes if one not in new]
        together = test_ap(name, "together", train)
        before = test_ap(name, "before", train, *(f"--drop={one}" for one in new))
        keep = "--weights", out / f"{name}-before", "--keep-classes"
        after = test_ap(name, "after", train, *(f"--drop={one}" for one in old), *keep)
        targets.at_most(f"{name}, AP that the old classes lose", mean(before[one] - after[one] for one in old), 0.5)
        for one in new:
            click.echo(f"{name}, {one}: {after[one]:.1f} AP when added, {together[one]:.1f} when trained together")
    crops = _crops(data / "chess" / "train.json", out / f"chess-crops-{seed}", seed)
    click.echo(f"chess, from crops: {mean(test_ap('chess', 'from-crops', crops).values()):.1f} AP")
    targets.finish()


def _crops(labels: Path, folder: Path, seed: int) -> Path:
    """Of the very boxes that the other runs train on."""
    for record in split(labels, _SHOTS, seed=seed).to_records():
        with Image.open(record["image"]) as image:
            for number, (box, name) in enumerate(zip(record["boxes"], record["labels"], strict=True)):
                (folder / name).mkdir(parents=True, exist_ok=True)
                image.crop(tuple(box.round())).save(folder / name / f"{record['id']}-{number}.jpg", quality=95)
    return folder


if __name__ == "__main__":
    main()
