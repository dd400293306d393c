"""`--slice` on mosaics of 5 x 5 images, against the single images, one pass, and SAHI (pip install sahi)."""

import hashlib
from collections.abc import Callable, Sequence
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
from _common import Targets, run_argument
from PIL import Image

import fsod_deploy as fd
from fsod_deploy.api.targets import open_target
from fsod_deploy.data import ImageSource, Sample, read_image
from fsod_deploy.evaluation import score
from fsod_deploy.runtime import SlicedDetector

_ALONG, _OVERLAP = 5, 0.2


class Remembering(fd.Detector):
    """Every contender gets the same answer for the same pixels, and only the first waits for it."""

    def __init__(self, detector: fd.Detector) -> None:
        self._detector, self.classes = detector, detector.classes
        self.device, self.runtime, self.precision = detector.device, detector.runtime, detector.precision
        self._own_decoding = detector._own_decoding  # type: ignore[method-assign]
        self._answers: dict[bytes, fd.Detections] = {}

    def _detect(self, images: Sequence[ImageSource], threshold: float | None) -> list[fd.Detections]:
        (image,) = (read_image(one)[0] for one in images)
        if (key := hashlib.sha256(image.tobytes()).digest()) not in self._answers:
            self._answers[key] = self._detector.predict(image, 0)
        return [self._answers[key]]

    def close(self) -> None:
        self._answers.clear()


def mosaic(samples: Sequence[Sample], names: Sequence[str], side: int, path: Path) -> dict[str, Any]:
    """A grey margin makes SAHI's slices the same as ours, and moves the seams off the mosaic's own."""
    cell, stride = np.max([(one.width, one.height) for one in samples], axis=0), round(side * (1 - _OVERLAP))
    width, height = (side + stride * ceil((length * _ALONG - side + 1) / stride) for length in cell)
    image, margin = Image.new("RGB", (width, height), "gray"), ((width, height) - cell * _ALONG) // 2
    boxes, labels = [], []
    for position, sample in enumerate(samples):
        corner = margin + cell * (position % _ALONG, position // _ALONG)
        image.paste(read_image(sample.path)[0], tuple(corner.tolist()))
        boxes.append(sample.boxes + np.tile(corner, 2))
        labels += [names[index] for index in sample.classes]
    image.save(path, compress_level=1)
    return {"image": path, "boxes": np.concatenate(boxes), "labels": labels}


def with_sahi(detector: fd.Detector, side: int, least: float, **merging: str) -> Callable[[Path], fd.Detections]:
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):  # type: ignore[misc]
        def load_model(self) -> None:
            """It is open already."""

        def perform_inference(self, image: Any) -> None:
            self._original_predictions = detector.predict(np.ascontiguousarray(image), 0)

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any = None, full_shape_list: Any = None
        ) -> None:
            shift, shape = (np.ravel(one).tolist() if one else None for one in (shift_amount_list, full_shape_list))
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(
                        list(box), detector.classes.index(label), label, None, value, shift or [0, 0], shape
                    )
                    for label, value, box in self._original_predictions
                    if value >= least
                ]
            ]

    def detect(path: Path) -> fd.Detections:
        model = Model(confidence_threshold=least, device="cpu")
        result = get_sliced_prediction(str(path), model, side, side, _OVERLAP, _OVERLAP, verbose=0, **merging)
        rows = sorted(result.object_prediction_list, key=lambda one: -one.score.value)
        return fd.Detections(
            np.array([one.bbox.to_xyxy() for one in rows], np.float32).reshape(-1, 4),
            np.array([one.score.value for one in rows], np.float32),
            np.array([one.category.id for one in rows], np.int32),
            tuple(one.category.name for one in rows),
        )

    return detect


def retrained(run: Path, side: int, folder: Path) -> Path:
    """The run's own shots, as a user would have them whose labelled images are large too."""
    shots, count = fd.load_dataset(run / "split.json"), _ALONG**2
    records = [
        mosaic(shots.samples[first : first + count], shots.names, side, folder / f"shots-{first}.png")
        | {"partial": shots.names}
        for first in range(0, len(shots), count)
    ]
    labels = fd.Dataset.from_records(records, shots.names, federated=True)
    fd.finetune(labels, folder / "run", model="owlvit-b32", slice=side)
    return folder / "run"


@click.command(help=__doc__)
@run_argument
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--slice", "side", default=700, show_default=True)
@click.option("--mosaics", "count", default=7, show_default=True, help="At most.")
@click.option("--retrain", is_flag=True, help="Also score `finetune --slice` of owlvit-b32 on mosaics of RUN's shots.")
def main(run: Path, data: Path, side: int, count: int, retrain: bool) -> None:
    dataset = fd.load_dataset(data)
    order = np.random.default_rng(0).permutation(len(dataset))[: min(count, len(dataset) // _ALONG**2) * _ALONG**2]
    groups = [[dataset.samples[row] for row in rows] for rows in order.reshape(-1, _ALONG**2)]
    with TemporaryDirectory() as folder, open_target(run, None, cached=True) as opened:
        records = [mosaic(one, dataset.names, side, Path(folder, f"{index}.png")) for index, one in enumerate(groups)]
        mosaics = fd.Dataset.from_records(records, dataset.names)
        singles = fd.Dataset.from_records([dataset.to_records()[row] for row in order], dataset.names)
        detector = Remembering(opened)
        contenders = {
            "one pass": lambda path: detector.predict(path, 0),
            "--slice": lambda path: SlicedDetector(detector, side).predict(path, 0),
            "SAHI, NMS": with_sahi(detector, side, 0, postprocess_type="NMS", postprocess_match_metric="IOU"),
            "SAHI, its default merging, from a score of 0.1": with_sahi(detector, side, 0.1),
        }
        aps = {"single images": fd.evaluate(opened, singles).ap}
        for name, detect in contenders.items():
            aps[name] = score(mosaics, [detect(sample.path) for sample in mosaics.samples]).ap
        if retrain:
            aps["finetune --slice"] = fd.evaluate(retrained(run, side, Path(folder)), mosaics).ap
    for name, ap in aps.items():
        click.echo(f"{ap:6.2f} AP  {name}")
    targets = Targets()
    targets.at_least("Share of the single images' AP", aps["--slice"] / aps["single images"], 0.85)
    targets.at_least("AP over SAHI's", aps["--slice"] - max(ap for name, ap in aps.items() if "SAHI" in name), 0)
    targets.finish()


if __name__ == "__main__":
    main()
