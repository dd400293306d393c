"""fsod-deploy benchmark"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .connection_options import connection_options
from .shared import PATH, PLACE, CommaList, device_option, json_option, precision_option, print_json, print_table

if TYPE_CHECKING:
    from fsod_deploy import Connection
    from fsod_deploy.serving import Report

_COUNTS = CommaList(click.IntRange(min=1))
_PLOTS = (".png", ".svg", ".pdf")
_STAGES = ("decode", "queue", "trunk", "head", "postprocess", "transfer")


@click.command("benchmark")
@click.argument("targets", metavar="TARGET...", type=PLACE, nargs=-1, required=True)
@click.option("--images", type=PATH, metavar="DIR", help="The images to send. [default: generated JPEGs]")
@click.option("--batch", type=_COUNTS, default="1", metavar="N,...", help="Images per request. [default: 1]")
@click.option("--concurrency", type=_COUNTS, default="1", metavar="N,...", help="Requests at once. [default: 1]")
@click.option(
    "--requests", type=click.IntRange(min=1), metavar="N", help="Requests per run. [default: ten seconds' worth]"
)
@click.option("--max-p99", type=float, metavar="MS", help="Fail if any p99 is above this, or any request fails.")
@click.option("--plot", "plot_file", type=PATH, metavar="FILE.png", help="Draw latency against throughput.")
@device_option
@precision_option
@connection_options
@json_option
def command(
    targets: tuple[str, ...],
    images: Path | None,
    batch: tuple[int, ...],
    concurrency: tuple[int, ...],
    requests: int | None,
    max_p99: float | None,
    plot_file: Path | None,
    device: str | None,
    precision: str | None,
    connection: "Connection",
    as_json: bool,
) -> None:
    """Measure latency and throughput, from encoded image to boxes.

    TARGET is a run, REPO/TASK, http://host:port/TASK or grpc://host:port/TASK. Several take turns, and are compared
    with the first.
    """
    if max_p99 is not None and not 0 < max_p99 < math.inf:
        raise click.BadParameter("give a number of milliseconds above 0", param_hint="--max-p99")
    if plot_file and (plot_file.suffix.lower() not in _PLOTS or plot_file.is_dir()):
        raise click.BadParameter(f"give a file name that ends in one of {', '.join(_PLOTS)}", param_hint="--plot")
    if len(set(targets)) < len(targets):
        raise click.BadParameter("give each target once", param_hint="TARGET")

    from fsod_deploy.api import check_target, is_run, open_target
    from fsod_deploy.data import generated_images
    from fsod_deploy.errors import FsodError
    from fsod_deploy.progress import log
    from fsod_deploy.serving import benchmark, breaches, document, plot, read_images

    connection = replace(connection, retries=0)  # a request that fails counts as failed
    for target in targets:
        check_target(target, connection)
    if not images:
        log.info("Using generated 800 x 600 JPEGs. Pass --images DIR to measure on your own.")
    encoded = read_images(images) if images else generated_images()
    with ExitStack() as stack:
        detectors = {}
        for target in targets:
            own = precision if is_run(target) or not any(map(is_run, targets)) else None
            detectors[target] = stack.enter_context(open_target(target, device, connection=connection, precision=own))
        reports = benchmark(detectors, encoded, batch, concurrency, requests)
    if as_json:
        print_json(document(reports, generated_images=not images))
    else:
        _print(reports)
    if plot_file:
        plot(reports, plot_file)
    if max_p99 and (found := breaches(reports, max_p99)):
        raise FsodError("\n".join(found))


def _print(reports: Sequence["Report"]) -> None:
    from fsod_deploy.serving import machine

    for number, report in enumerate(reports, 1):
        title = f"{number}. {report.target}: " if len(reports) > 1 else ""
        server = f" ({report.server})" if report.server else ""
        click.echo(f"{title}{report.runtime}, {report.precision}, on {report.device}{server}")
    here = machine()
    click.echo(f"This machine: {here['cores']} cores of {here['processor']}, {here['gpu'] or 'no GPU'}\n")

    figures, stages = [], []
    for runs in zip(*(report.runs for report in reports), strict=True):
        for number, run in enumerate(runs, 1):
            key = (number, run.batch, run.concurrency)
            speed = f"{runs[0].p50_ms / run.p50_ms:.2f}x"
            figures.append(
                (*key, run.p50_ms, run.p95_ms, run.p99_ms, run.images_per_s, run.requests, run.failed, speed)
            )
            stages.append((*key, run.mean_ms, *map(run.stages_ms.get, _STAGES)))
    keys = ("target", "batch", "concurrency")
    header = (*keys, "p50 ms", "p95 ms", "p99 ms", "images/s", "requests", "failed", "speed")
    first, last = (0, None) if len(reports) > 1 else (1, -1)  # one target needs no number and no ratio
    print_table(header[first:last], [row[first:last] for row in figures])
    click.echo()
    print_table((*keys, "mean ms", *_STAGES)[first:], [row[first:] for row in stages])
