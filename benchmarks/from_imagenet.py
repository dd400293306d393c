"""Far from web images: detic-r18 from ImageNet weights, all of it trained on 10 shots of pcb."""

import time
from pathlib import Path

import click
from _common import Targets, data_option, fsod_deploy, out_option


@click.command(help=__doc__)
@data_option
@out_option
def main(data: Path, out: Path) -> None:
    start = time.perf_counter()
    flags = "--model", "detic-r18", "--weights", "imagenet", "--train", "all", "--shots", 10, "--seed", 0
    fsod_deploy("finetune", data / "pcb" / "train.json", *flags, "--out", out / "pcb")
    minutes = (time.perf_counter() - start) / 60
    metrics = fsod_deploy("evaluate", out / "pcb", data / "pcb" / "test.json")
    click.echo(f"AP {metrics['ap']:.2f}, AP50 {metrics['ap50']:.2f}")
    targets = Targets()
    targets.at_least("AP", metrics["ap"], 35)
    targets.at_most("Minutes to fine-tune", minutes, 20)
    targets.finish()


if __name__ == "__main__":
    main()
