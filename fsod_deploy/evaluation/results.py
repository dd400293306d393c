"""Detections that another program stored as a COCO results file."""

from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from ..data import Dataset, first_fault, listed, load_json
from ..errors import FsodError
from ..progress import log
from ..runtime import Detections

_Extent = Annotated[float, Field(ge=0)]


@dataclass(slots=True, config=ConfigDict(allow_inf_nan=False, str_strip_whitespace=True))
class _Result:
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, _Extent, _Extent]
    score: Annotated[float, Field(ge=0, le=1)]


_RESULT = TypeAdapter(_Result)


def read_results(path: Path, dataset: Dataset, *, allow_other_images: bool = False) -> list[Detections]:
    """One `Detections` per sample, from a list of {"image_id", "category_id", "bbox", "score"}.

    With `allow_other_images`, the file may also cover images that `dataset` does not have.
    """
    results = _load(path)
    names = dataset.names
    class_of = {category.id: index for index, category in enumerate(dataset.categories)}
    class_of |= {old.id: names.index(name) for old, name in dataset.former if name and name in names}
    dropped = {old.id for old, name in dataset.former if name not in names}
    if unknown := sorted({result.category_id for result in results} - class_of.keys() - dropped):
        raise FsodError(
            f"{path} has the category ids {listed(unknown)}, which {dataset.source} does not have "
            f"(it has {listed(list(class_of))}). Give the data that these results were made for, or map the ids."
        )

    by_image: dict[str, list[_Result]] = {}
    for result in results:
        by_image.setdefault(str(result.image_id), []).append(result)
    ids = [str(sample.id) for sample in dataset.samples]
    others = sorted(by_image.keys() - set(ids) - dataset.merged_ids)
    if others and (not allow_other_images or len(others) == len(by_image)):
        raise FsodError(
            f"{path} has results for the image ids {listed(others)}, which {dataset.source} does not have. "
            "Give the data that these results were made for."
        )
    if empty := [image for image in ids if image not in by_image]:
        log.warning(
            f"{path} has no detections for {len(empty):,} of the {len(ids):,} images (ids {listed(empty)}). "
            "They count as images in which nothing was found."
        )

    detections = []
    for image in ids:
        kept = [result for result in by_image.get(image, ()) if result.category_id not in dropped]
        found = sorted(kept, key=lambda result: -result.score)
        boxes = np.array([result.bbox for result in found], np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        scores = np.array([result.score for result in found], np.float32)
        classes = [class_of[result.category_id] for result in found]
        labels = tuple(names[index] for index in classes)
        detections.append(Detections(boxes.astype(np.float32), scores, np.array(classes, np.int32), labels))
    return detections


def _load(path: Path) -> list[_Result]:
    records = load_json(path)
    shape = 'a list of {"image_id", "category_id", "bbox": [x, y, width, height], "score": 0 to 1}'
    if not isinstance(records, list):
        raise FsodError(f"{path} is not a COCO results file, which is {shape}. Give such a file, or a run's folder.")
    for position, record in enumerate(records):
        try:
            records[position] = _RESULT.validate_python(record)
        except ValidationError as error:
            raise FsodError(f"{path}: result {position} {first_fault(error)}. Make the file {shape}.") from None
    return records
