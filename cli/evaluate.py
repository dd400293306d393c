"""fsod-deploy evaluate"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .connection_options import connection_options
from .shared import (
    PATH,
    PLACE,
    CommaList,
    device_option,
    images_option,
    json_option,
    label_mapping_options,
    precision_option,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from fsod_deploy import Metrics


@click.command("evaluate")
@click.argument("target", type=PLACE)
@click.argument("data", type=PATH)
@label_mapping_options
@images_option
@device_option
@precision_option
@click.option(
    "--protocol",
    type=click.Choice(["auto", "coco", "lvis"]),
    default="auto",
    help="How to score. [default: LVIS's way for LVIS data, else COCO's]",
)
@click.option("--novel", type=CommaList(), metavar="NAME,...", help="Also report these classes and the rest apart.")
@click.option("--diagnose", is_flag=True, help="For a run: also its proposal recall, and how it names labelled boxes.")
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write a page that shows where it fails.")
@connection_options
@json_option
def command(target: str, data: Path, as_json: bool, **options: Any) -> None:
    """Measure a detector's average precision on labelled data.

    TARGET is a run, REPO/TASK, http://HOST:PORT/TASK, grpc://HOST:PORT/TASK, hf:NAME, clip:RUN, clip:DATA or a COCO
    results file.
    DATA is an annotation file or a dataset's folder, of which the test set is taken.
    """
    from fsod_deploy import evaluate

    metrics = evaluate(target, data, **options)
    if as_json:
        print_json(metrics.to_json())
        return
    _print(metrics)
    if (recall := metrics.proposal_recall) and (naming := metrics.naming_accuracy):
        rows = [(name, recall.per_class[name], naming.per_class[name]) for name in metrics.per_class]
        rows.append(("all boxes", recall.overall, naming.overall))
        click.echo()
        print_table(
            ("Class", "Proposal recall, %", "Labelled boxes named right, %"),
            [(name, *map(_percent, shares)) for name, *shares in rows],
        )


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _print(metrics: "Metrics") -> None:
    known = ", on the classes known in each" if metrics.federated else ""
    click.echo(f"AP {metrics.ap:.1f}   AP50 {metrics.ap50:.1f}   AP75 {metrics.ap75:.1f}")
    click.echo(f"{metrics.protocol.upper()} protocol, {metrics.images:,} images{known}")
    for title, figures in (("Class", metrics.per_class), ("Size", metrics.by_size), ("Cohort", metrics.by_cohort)):
        if figures:
            click.echo()
            print_table([title, "AP"], figures.items())
