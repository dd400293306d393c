"""`finetune` and `evaluate` on ten times the images, each from a cold cache; and `--help`."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from _common import Targets, cost, in_turns

from fsod_deploy.data.synthetic.workbench import draw_workbench


@click.command(help=__doc__)
@click.option("--images", default=30)
@click.option("--size", default="192x192", help="Of owlvit-b32's canvas. A small one keeps the benchmark short.")
def main(images: int, size: str) -> None:
    targets, costs = Targets(), []
    command = [str(Path(sys.executable).with_name("fsod-deploy")), "--help"]
    ms = in_turns({"--help": lambda _: subprocess.run(command, capture_output=True, check=True)}, range(7))
    targets.at_most("--help, seconds", ms["--help"] / 1000, 0.3)
    for count in (images, 10 * images):
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            os.environ["FSOD_DEPLOY_CACHE"] = str(folder / "cache")
            train, test = (draw_workbench(folder, name, count, seed) for seed, name in enumerate(("train", "test")))
            training = cost("finetune", train, "--model", "owlvit-b32", "--size", size, "--out", folder / "run")
            costs.append({"finetune": training, "evaluate": cost("evaluate", folder / "run", test)})
    for name, (few, many) in {name: [each[name] for each in costs] for name in costs[0]}.items():
        click.echo(
            f"{name}: " + ", then ".join(f"{each.seconds:.0f} s, {each.gigabytes:.2f} GB" for each in (few, many))
        )
        targets.at_most(f"{name}, times the time", many.seconds / few.seconds, 11)
        targets.at_most(f"{name}, times the memory", many.gigabytes / few.gigabytes, 1.5)
    targets.finish()


if __name__ == "__main__":
    main()
