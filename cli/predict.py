"""fsod-deploy predict"""

from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .connection_options import connection_options
from .shared import PATH, PLACE, CommaList, device_option, json_option, precision_option, print_json, print_table

if TYPE_CHECKING:
    from fsod_deploy import Connection


@click.command("predict")
@click.argument("target", type=PLACE)
@click.argument("images", metavar="IMAGE...", type=PLACE, nargs=-1, required=True)
@click.option("--task", "tasks", multiple=True, help="Ask this task of a repository or a server. Repeatable.")
@click.option("--threshold", type=click.FloatRange(0, 1), metavar="T", help="[default: the run's own, per class]")
@click.option("--draw", type=PATH, metavar="DIR", help="Write the images here, with their boxes.")
@click.option("--results", type=PATH, metavar="FILE.json", help="Write the detections as a COCO results file.")
@click.option("--ids", type=PATH, metavar="DATA", help="Give that file this dataset's image and category ids.")
@click.option("--classes", type=CommaList(), metavar="NAME,...", help="What an hf:NAME detector looks for.")
@device_option
@precision_option
@connection_options
@json_option
def command(
    target: str,
    images: tuple[str, ...],
    tasks: tuple[str, ...],
    threshold: float | None,
    draw: Path | None,
    results: Path | None,
    ids: Path | None,
    classes: tuple[str, ...] | None,
    device: str | None,
    precision: str | None,
    connection: "Connection",
    as_json: bool,
) -> None:
    """Detect objects in images, or in folders of them.

    TARGET is a run, REPO/TASK, http://HOST:PORT/TASK, grpc://HOST:PORT/TASK or hf:NAME. An image that cannot be
    read is reported, the others are answered, and the exit status is 1.

    With --task, TARGET is REPO or a server's address, and tasks that share a trunk pay for one pass through it.
    """
    from fsod_deploy import ImageError, load, load_tasks
    from fsod_deploy.data import list_images, read_dataset
    from fsod_deploy.evaluation import ResultsWriter, draw_detections, drawing_paths
    from fsod_deploy.runtime import merged

    if ids and not results:
        raise click.UsageError("--ids says which ids --results writes. Give --results FILE.json too.")
    if classes and not target.startswith("hf:"):
        raise click.UsageError("--classes is only for hf:NAME. Every other TARGET has its own classes.")
    if tasks and (results or precision):
        raise click.UsageError("--results and --precision are for one detector. Leave out --task.")
    paths = list_images(images)
    drawings = drawing_paths(paths, draw) if draw else {}
    dataset = read_dataset(ids, role="test", need_images=False) if ids else None
    answers = []
    with (
        load_tasks(target, tasks, device=device, connection=connection)
        if tasks
        else load(target, device=device, classes=classes, precision=precision, connection=connection)
    ) as detector:
        writer = ResultsWriter(results, paths, tuple(detector.classes), dataset) if results else None
        for path in paths:
            try:
                found = detector.predict(path, threshold)
            except ImageError as error:
                click.echo(f"Error: {error}", err=True)
                continue
            listed: list[dict[str, Any]]
            if isinstance(found, dict):
                listed = [each._asdict() | {"task": task} for task, some in found.items() for each in some]
                found = merged(found)
            else:
                listed = [each._asdict() for each in found]
            listed.sort(key=itemgetter("score"), reverse=True)
            answers.append({"image": path, "detections": listed})
            if writer:
                writer.add(path, found)
            if draw:
                draw_detections(Path(path), found, drawings[path])
            if not as_json:
                click.echo(f"{path}: {len(found)} found")
                if len(found):
                    rows = [(label, f"{score:.2f}", *box) for label, score, box in found]
                    print_table(("Label", "Score", "x1", "y1", "x2", "y2"), rows)
    if writer:
        writer.write()
    if as_json:
        print_json(answers)
    if len(answers) < len(paths):
        raise SystemExit(1)
