"""fsod-deploy split"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .shared import PATH, CommaList, images_option, json_option, label_mapping_of, label_mapping_options, print_json

if TYPE_CHECKING:
    from fsod_deploy.data import Labels


@click.command("split")
@click.argument("data", type=PATH)
@click.option("--shots", type=click.IntRange(min=1), metavar="K", help="Boxes per class.")
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The COCO JSON file to write.")
@click.option("--seed", type=int, default=0, show_default=True, help="One seed gives one split.")
@click.option(
    "--labels",
    type=click.Choice(["federated", "true-negatives", "exhaustive"]),
    default="federated",
    show_default=True,
    help="What to keep of a drawn image: the drawn boxes, also the classes that are absent, or all its boxes.",
)
@click.option(
    "--classes",
    type=CommaList(),
    metavar="NAME,...",
    help="Keep only these classes; without --shots, with all their boxes.",
)
@label_mapping_options
@images_option
@json_option
def command(
    data: Path,
    shots: int | None,
    out: Path,
    seed: int,
    labels: "Labels",
    classes: tuple[str, ...] | None,
    images: Path | None,
    as_json: bool,
    **label_mapping: Any,
) -> None:
    """Draw K boxes of each class, and write them as COCO JSON.

    DATA is an annotation file or a dataset's folder, of which the training set is taken.
    """
    if shots is None and classes is None:
        raise click.UsageError("Give --shots K, --classes NAME,... or both.")
    if shots is None and labels != "federated":
        raise click.UsageError(f"--labels {labels} needs --shots K.")

    from fsod_deploy.data import (
        check_destination,
        choose_subset,
        draw_split,
        find_subsets,
        keep_classes,
        read_checked,
        write_coco,
    )

    subset = choose_subset(data, find_subsets(data), "train", shots)
    check_destination(out, subset.path)
    dataset = label_mapping_of(label_mapping).checked(read_checked(subset, images))
    if classes is not None:
        dataset = keep_classes(dataset, classes)
    if shots is not None:
        dataset = draw_split(dataset, shots, seed, labels)
    write_coco(dataset, out)
    counts = {"images": len(dataset.samples), "boxes": sum(dataset.box_counts()), "classes": len(dataset.categories)}
    if as_json:
        print_json({"path": str(out)} | counts)
    else:
        click.echo(f"{out}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
