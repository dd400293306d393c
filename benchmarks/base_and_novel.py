"""Base and novel classes on pcb: detic-r18 learns four classes from all their boxes, then all six from 10 shots."""

from pathlib import Path

import click
from _common import data_option, fsod_deploy, out_option

_BASE, _NOVEL = "open,short,mousebite,spur", "spurious copper,pin hole"
_METHODS = "naive,fed,inverse-fed,pseudo,tfa-linear,tfa-cosine"


@click.command(help=__doc__)
@data_option
@out_option
@click.option("--seeds", default=1, show_default=True)
def main(data: Path, out: Path, seeds: int) -> None:
    train, test = data / "pcb" / "train.json", data / "pcb" / "test.json"
    labels, base, study = out / "pcb-base.json", out / "pcb-base", out / "pcb-novel"
    if not base.exists():
        fsod_deploy("split", train, "--classes", _BASE, "--out", labels)
        flags = "--model", "detic-r18", "--weights", "imagenet", "--negatives", "naive", "--steps", 350
        fsod_deploy("finetune", labels, *flags, "--out", base)
    recipe = "--weights", base, "--config", Path(__file__).with_suffix(".yaml")
    for folder, methods, steps in ((study, _METHODS, 100), (out / "pcb-digeo", "digeo", 300)):
        options = "--seeds", seeds, "--negatives", methods, "--steps", steps, "--novel", _NOVEL
        fsod_deploy("study", train, test, *recipe, *options, "--out", folder)
        click.echo((folder / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
