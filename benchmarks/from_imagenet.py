"""Label completion with Detic: detic-r18 from ImageNet weights on 10 shots of chess, beside pseudo-negatives."""

from pathlib import Path

import click
from _common import cost, data_option, fsod_deploy, out_option


@click.command(help=__doc__)
@data_option
@out_option
def main(data: Path, out: Path) -> None:
    flags = "--model", "detic-r18", "--weights", "imagenet", "--config", Path(__file__).with_suffix(".yaml")
    for negatives in ("pseudo", "completed"):
        run = out / f"chess-r18-{negatives}"
        spent = cost("finetune", data / "chess" / "train.json", *flags, "--negatives", negatives, "--out", run)
        metrics = fsod_deploy("evaluate", run, data / "chess" / "test.json")
        click.echo(f"{negatives}: AP {metrics['ap']:.2f}, AP50 {metrics['ap50']:.2f}, {spent.seconds / 60:.0f} minutes")


if __name__ == "__main__":
    main()
