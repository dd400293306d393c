"""fsod-deploy benchmark"""

import math
from typing import TYPE_CHECKING, Any

import click

from .connection_options import connection_options
from .shared import PATH, PLACE, CommaList, device_option, json_option, precision_option, print_json, print_table

if TYPE_CHECKING:
    from fsod_deploy.serving import Benchmark

_COUNTS = CommaList(click.IntRange(min=1))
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
@click.option("--plot", type=PATH, metavar="FILE.png", help="Draw latency against throughput.")
@device_option
@precision_option
@connection_options
@json_option
def command(targets: tuple[str, ...], max_p99: float | None, as_json: bool, **options: Any) -> None:
    """Measure latency and throughput, from encoded image to boxes.

    TARGET is a run, REPO/TASK, FILE.onnx, http://host:port/TASK or grpc://host:port/TASK. Several take turns, and are
    compared with the first.
    """
    if max_p99 is not None and not 0 < max_p99 < math.inf:
        raise click.BadParameter("give a number of milliseconds above 0", param_hint="--max-p99")
    from fsod_deploy import FsodError, benchmark

    result = benchmark(targets, **options)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    if max_p99 and (breaches := result.breaches(max_p99)):
        raise FsodError("\n".join(breaches))


def _print(result: "Benchmark") -> None:
    reports, here = result.targets, result.machine
    for number, report in enumerate(reports, 1):
        title = f"{number}. {report.target}: " if len(reports) > 1 else ""
        server = f" ({report.server})" if report.server else ""
        click.echo(f"{title}{report.runtime}, {report.precision}, on {report.device}{server}")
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
