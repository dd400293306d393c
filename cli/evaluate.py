"""fsod-deploy evaluate"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from .connection_options import connection_options
from .shared import (
    PATH,
    PLACE,
    CommaList,
    device_option,
    images_option,
    json_option,
    label_mapping_of,
    label_mapping_options,
    precision_option,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from fsod_deploy import Connection, Detector
    from fsod_deploy.data import Dataset
    from fsod_deploy.evaluation import Metrics, Protocol, Share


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
def command(
    target: str,
    data: Path,
    images: Path | None,
    device: str | None,
    precision: str | None,
    protocol: "Protocol",
    novel: tuple[str, ...] | None,
    diagnose: bool,
    report: Path | None,
    connection: "Connection",
    as_json: bool,
    **label_mapping: Any,
) -> None:
    """Measure a detector's average precision on labelled data.

    TARGET is a run, REPO/TASK, http://HOST:PORT/TASK, grpc://HOST:PORT/TASK, hf:NAME or a COCO results file.
    DATA is an annotation file or a dataset's folder, of which the test set is taken.
    """
    from fsod_deploy.api import check_target, open_target
    from fsod_deploy.data import count_seen, read_dataset
    from fsod_deploy.evaluation import (
        Measured,
        check_destination,
        check_scorable,
        detect_all,
        read_history,
        read_results,
        read_shots,
        score,
        write_report,
    )

    is_results, is_run = Path(target).is_file(), (Path(target) / "run.json").is_file()
    if diagnose and not is_run:
        raise click.UsageError(f"--diagnose looks inside a network, so it needs a run, and {target} is none.")
    if not is_results:
        check_target(target, connection)
    if report:
        check_destination(report)
    history = read_history(Path(target)) if report and is_run else None
    shares, thresholds = {}, None
    dataset = label_mapping_of(label_mapping).checked(
        read_dataset(data, images, role="test", need_images=not is_results)
    )
    check_scorable(dataset, protocol, novel or ())
    seen = count_seen(dataset, read_shots(Path(target)), target) if is_run else 0
    if is_results:
        detections = read_results(Path(target), dataset)
    else:
        opened = open_target(target, device, dataset.names, cached=True, connection=connection, precision=precision)
        with opened as detector:
            detections, thresholds = detect_all(detector, dataset), detector._thresholds()
            thresholds = thresholds and {dataset.name_now(name): value for name, value in thresholds.items()}
            if diagnose:
                shares = _diagnose(detector, dataset)
    metrics = score(dataset, detections, protocol=protocol, novel=novel or ())
    if report:
        write_report(report, target, Measured(dataset, detections, metrics, "test", seen), thresholds, history)
        click.echo(f"Wrote {report}.", err=True)
    if as_json:
        print_json(metrics.to_json() | {name: share.to_json() for name, share in shares.items()})
        return
    _print(metrics)
    if shares:
        rows = [(name, *(_percent(share.per_class[name]) for share in shares.values())) for name in dataset.names]
        click.echo()
        print_table(
            ("Class", "Proposal recall, %", "Labelled boxes named right, %"),
            [*rows, ("all boxes", *(_percent(share.overall) for share in shares.values()))],
        )


def _diagnose(detector: "Detector", dataset: "Dataset") -> dict[str, "Share"]:
    from fsod_deploy.evaluation import diagnose
    from fsod_deploy.runs import TorchDetector

    recall, naming = diagnose(cast(TorchDetector, detector), dataset, "Diagnosing")
    return {"proposal_recall": recall, "naming_accuracy": naming}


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
