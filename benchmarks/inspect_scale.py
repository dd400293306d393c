"""The time and memory of `inspect` on a COCO file of 100,000 boxes, and on ten times that."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np
from _common import Targets, cost
from PIL import Image

_PER_IMAGE = 20
_WIDTH, _HEIGHT = 320, 240


def _write(folder: Path, boxes: int) -> Path:
    """Each image is a JPEG of its own, as `inspect` decodes them all and merges copies."""
    random, count = np.random.default_rng(0), boxes // _PER_IMAGE
    for number in range(count):
        image = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        image.resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST).save(folder / f"{number}.jpg")
    document = {
        "categories": [{"id": number, "name": f"class {number}"} for number in range(80)],
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": _WIDTH, "height": _HEIGHT} for n in range(count)],
        "annotations": [
            {"id": number, "image_id": number // _PER_IMAGE, "category_id": number % 80, "bbox": box, "iscrowd": 0}
            for number, box in enumerate(random.uniform(5, 110, (boxes, 4)).round(2).tolist())
        ],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"


@click.command(help=__doc__)
def main() -> None:
    costs = []
    for boxes in (100_000, 1_000_000):
        with TemporaryDirectory() as folder:
            costs.append(cost("inspect", _write(Path(folder), boxes)))
        click.echo(f"{boxes:,} boxes: {costs[-1].seconds:.1f} s, {costs[-1].gigabytes:.2f} GB")
        if costs[-1].result["boxes"] != boxes or costs[-1].result["warnings"]:
            raise click.ClickException("inspect did not read the file cleanly.")
    small, large = costs
    targets = Targets()
    targets.at_most("Seconds", small.seconds, 10)
    targets.at_most("Gigabytes", small.gigabytes, 1)
    targets.at_most("Ten times the boxes, times the time", large.seconds / small.seconds, 12)
    targets.at_most("Ten times the boxes, times the memory", large.gigabytes / small.gigabytes, 12)
    targets.finish()


if __name__ == "__main__":
    main()
