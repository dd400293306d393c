"""The peak memory of a default run on 10 shots of chess, with few unlabelled images and with ten times as many."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from _common import Targets, cost, data_option, fsod_deploy

_FEW = 13


@click.command(help=__doc__)
@data_option
def main(data: Path) -> None:
    with TemporaryDirectory() as temporary:
        split, images, costs = Path(temporary, "split.json"), Path(temporary, "images"), []
        fsod_deploy("split", data / "chess" / "train.json", "--shots", 10, "--out", split)
        every, drawn = (
            {Path(image["file_name"]).name for image in json.loads(labels.read_bytes())["images"]}
            for labels in (data / "chess" / "train.json", split)
        )
        images.mkdir()
        for count in (_FEW, 10 * _FEW):
            for name in sorted(every - drawn)[:count]:
                shutil.copy2(data / "chess" / "images" / name, images)
            flags = "--model", "owlvit-b32", "--unlabelled", images, "--out", Path(temporary, f"run-{count}")
            costs.append(cost("finetune", split, *flags).gigabytes)
            click.echo(f"{count} unlabelled images: {costs[-1]:.2f} GB")
    targets = Targets()
    targets.at_most("Times the memory", costs[1] / costs[0], 1.1)
    targets.finish()


if __name__ == "__main__":
    main()
