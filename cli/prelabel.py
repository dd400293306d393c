"""fsod-deploy prelabel"""

from pathlib import Path
from typing import Any

import click

from .connection_options import connection_options
from .shared import (
    PATH,
    PLACE,
    CommaList,
    TableChoice,
    device_option,
    json_option,
    precision_option,
    print_json,
    slice_option,
)


def _formats() -> list[str]:
    from fsod_deploy.data import writers

    return list(writers())


@click.command("prelabel")
@click.argument("target", type=PLACE)
@click.argument("images", metavar="IMAGE...", type=PLACE, nargs=-1, required=True)
@click.option("--out", type=PATH, metavar="DIR", required=True, help="A new or empty folder for the dataset.")
@click.option("--format", type=TableChoice(_formats), default="coco", help="What your tool imports. [default: coco]")
@click.option("--pick", type=click.IntRange(min=1), metavar="N", help="Keep the N images most worth labelling.")
@click.option("--threshold", type=click.FloatRange(0, 1), metavar="T", help="[default: the run's own, per class]")
@slice_option
@click.option("--classes", type=CommaList(), metavar="NAME,...", help="What an hf:NAME or clip: target looks for.")
@device_option
@precision_option
@connection_options
@json_option
def command(target: str, images: tuple[str, ...], out: Path, format: str, as_json: bool, **options: Any) -> None:
    """Write a detector's boxes as a dataset to correct.

    DIR gets copies of the images, their boxes, and the steps to import them into a labelling tool. Nothing is ever
    replaced. TARGET is as for predict. An image that cannot be read is reported, the others are answered, and the exit
    status is 1.

    --pick chooses by doubt, rare classes and variety, and says why. It passes over copies, and the images that a run
    was trained on.
    """
    from fsod_deploy import ImageError, prelabel

    errors = []

    def report(error: ImageError) -> None:
        errors.append(error)
        click.echo(f"Error: {error}", err=True)

    done = prelabel(target, images, out, format=format, on_error=report, **options)
    if as_json:
        rows = [
            {"image": image, "file": str(file), "detections": [one._asdict() for one in found], "reason": reason}
            for image, file, found, reason in done.images
        ]
        print_json({"out": str(out), "format": format, "classes": done.classes, "images": rows, "steps": done.steps})
    else:
        for one in done.images:
            if one.reason:
                click.echo(f"{one.image}: {one.reason}")
        boxes = sum(len(one.detections) for one in done.images)
        click.echo(f"Wrote {out}. Images: {len(done.images):,}. Boxes: {boxes:,}. Its README.md has these steps:")
        for number, step in enumerate(done.steps, 1):
            click.echo(f"{number}. {step}")
    if errors:
        raise SystemExit(1)
