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
    slice_option,
)

if TYPE_CHECKING:
    from fsod_deploy import Metrics
    from fsod_deploy.evaluation import Comparison


@click.command("evaluate")
@click.argument("target", type=PLACE)
@click.argument("data", type=PATH)
@click.option("--against", type=PLACE, metavar="TARGET", help="Compare with this one, and say if chance explains it.")
@label_mapping_options
@images_option
@device_option
@precision_option
@slice_option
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

    TARGET is a run, REPO/TASK, http://HOST:PORT/TASK, grpc://HOST:PORT/TASK, FILE.onnx, hf:NAME, clip:RUN, clip:DATA
    or a COCO results file.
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
    if metrics.comparison:
        _print_comparison(metrics.comparison)


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _print(metrics: "Metrics") -> None:
    known = ", on the classes known in each" if metrics.federated else ""
    click.echo(f"AP {metrics.ap:.1f}   AP50 {metrics.ap50:.1f}   AP75 {metrics.ap75:.1f}")
    click.echo(f"{metrics.protocol.upper()} protocol, {metrics.images:,} images{known}")
    classes = {} if metrics.comparison else metrics.per_class
    for title, figures in (("Class", classes), ("Size", metrics.by_size), ("Cohort", metrics.by_cohort)):
        if figures:
            click.echo()
            print_table([title, "AP"], figures.items())


def _print_comparison(comparison: "Comparison") -> None:
    click.echo(f"\nA is {comparison.target}\nB is {comparison.against}\n")
    notes = dict.fromkeys(comparison.only_target, " (only A)") | dict.fromkeys(comparison.only_against, " (only B)")
    rows = [(name + notes.get(name, ""), found) for name, found in comparison.per_class.items()]
    rows += [("classes of both", comparison.shared)] * bool(comparison.shared) + [("all classes", comparison.overall)]
    print_table(
        ("Class", "AP of A", "AP of B", "A - B", "95% interval", "Beyond chance"),
        [
            (name, *found.cells(), found.interval and ("yes" if found.beyond_chance else "no"))
            if found
            else (name, *[None] * 5)
            for name, found in rows
        ],
    )
    if comparison.images:
        click.echo()
        print_table(
            ("Where they differ most", "Boxes", "Errors of A", "Errors of B"),
            [(one.image, one.boxes, one.errors, one.against_errors) for one in comparison.images],
        )
    click.echo(f"\n{comparison.verdict}")
