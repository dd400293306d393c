"""fsod-deploy predict"""

from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from .connection_options import connection_options
from .shared import PATH, PLACE, CommaList, device_option, json_option, precision_option, print_json, print_table

if TYPE_CHECKING:
    from fsod_deploy.api import Prediction


@click.command("predict")
@click.argument("target", type=PLACE)
@click.argument("images", metavar="IMAGE...", type=PLACE, nargs=-1, required=True)
@click.option("--task", "tasks", multiple=True, help="Ask this task of a repository or a server. Repeatable.")
@click.option("--threshold", type=click.FloatRange(0, 1), metavar="T", help="[default: the run's own, per class]")
@click.option("--draw", type=PATH, metavar="DIR", help="Write the images here, with their boxes.")
@click.option("--results", type=PATH, metavar="FILE.json", help="Write the detections as a COCO results file.")
@click.option("--ids", type=PATH, metavar="DATA", help="Give that file this dataset's image and category ids.")
@click.option("--classes", type=CommaList(), metavar="NAME,...", help="What an hf:NAME or clip: target looks for.")
@device_option
@precision_option
@connection_options
@json_option
def command(target: str, images: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Detect objects in images, or in folders of them.

    TARGET is a run, REPO/TASK, http://HOST:PORT/TASK, grpc://HOST:PORT/TASK, hf:NAME, clip:RUN or clip:DATA. An
    image that cannot be read is reported, the others are answered, and the exit status is 1. A folder's other
    files, and the further frames of a GIF or TIFF, are named in warnings.

    With --task, TARGET is REPO or a server's address, and tasks that share a trunk pay for one pass through it.
    """
    from fsod_deploy import ImageError, predict

    errors = []

    def report(error: ImageError) -> None:
        errors.append(error)
        click.echo(f"Error: {error}", err=True)

    predictions = predict(target, images, on_result=None if as_json else _print, on_error=report, **options)
    if as_json:
        print_json([{"image": prediction.image, "detections": _rows(prediction)} for prediction in predictions])
    if errors:
        raise SystemExit(1)


def _rows(prediction: "Prediction") -> list[dict[str, Any]]:
    if prediction.by_task is None:
        return [each._asdict() for each in prediction.detections]
    rows = [each._asdict() | {"task": task} for task, some in prediction.by_task.items() for each in some]
    return sorted(rows, key=itemgetter("score"), reverse=True)


def _print(prediction: "Prediction") -> None:
    click.echo(f"{prediction.image}: {len(prediction.detections)} found")
    if rows := [(label, f"{score:.2f}", *box) for label, score, box in prediction.detections]:
        print_table(("Label", "Score", "x1", "y1", "x2", "y2"), rows)
