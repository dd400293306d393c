"""The reader of datasets in detectron2's catalogue, where detectron2 is installed."""

import os
import runpy
from collections.abc import Mapping
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import FsodError
from ..files.roles import role_of
from ..images import Size
from ..problems import Problems
from ..records import NO_BOX, Annotation, Box, Category, ImageRecord, Records, check_class_count, clean_name
from .interface import Format, Subset

_SCRIPT = "FSOD_DEPLOY_REGISTER"


def _locate(name: Path) -> list[Subset]:
    """The dataset of that name, if there is one, and no such file."""
    if name.exists() or not find_spec("detectron2"):
        return []
    from detectron2.data import DatasetCatalog

    if script := os.environ.get(_SCRIPT):
        _register(script)
    return [Subset(name, partial(_read, str(name)), role_of(name))] if str(name) in DatasetCatalog else []


@cache
def _register(script: str) -> None:
    if not Path(script).is_file():
        raise FsodError(f"{_SCRIPT} is {script}, which does not exist. Give the script that registers your datasets.")
    runpy.run_path(script)


def _read(name: str, images: Path | None, problems: Problems) -> Records:
    from detectron2.data import DatasetCatalog, MetadataCatalog

    try:
        records = DatasetCatalog.get(name)
    except (OSError, AssertionError) as error:
        raise FsodError(f"detectron2 cannot load {name} ({error}). Check DETECTRON2_DATASETS, or its paths.") from None
    metadata = MetadataCatalog.get(name)
    names = [clean_name(str(one)) for one in metadata.get("thing_classes") or ()]
    if not names or len(set(names)) < len(names):
        raise FsodError(f"{name} needs a name of its own for each class. Set thing_classes in its MetadataCatalog.")
    check_class_count(len(names), Path(name))
    ids = {index: number for number, index in (metadata.get("thing_dataset_id_to_contiguous_id") or {}).items()}
    categories = sorted((Category(ids.get(index, index), one) for index, one in enumerate(names)), key=lambda c: c.id)
    place = {category.name: index for index, category in enumerate(categories)}
    classes = {index: place[one] for index, one in enumerate(names)}

    entries = []
    for position, record in enumerate(records):
        try:
            entries.append(_entry(record, position, classes, images))
        except (KeyError, TypeError, ValueError) as error:
            problems.error("record", f"record {position} has a missing or unknown value ({error}). Correct it.")
    federated = any("neg_category_ids" in record for record in records)
    return Records("detectron2", tuple(categories), entries, "its bbox_mode says, in pixels", federated)


def _entry(record: Mapping[str, Any], position: int, classes: Mapping[int, int], images: Path | None) -> ImageRecord:
    path, identity = Path(record["file_name"]), record.get("image_id", position)
    entry = ImageRecord(
        identity if isinstance(identity, str) else int(identity),
        images / path.name if images else path,
        Size(int(record["height"]), int(record["width"])) if record.get("height") and record.get("width") else None,
        # detectron2's LVIS loader leaves these two lists in the file's ids, which start from 1.
        absent=frozenset(classes[number - 1] for number in record.get("neg_category_ids", ())),
        partial=frozenset(classes[number - 1] for number in record.get("not_exhaustive_category_ids", ())),
    )
    for number, one in enumerate(record.get("annotations", ()), 1):
        where = f"annotation {number} of image {identity}"
        entry.labels.append(Annotation(where, _corners(one), classes[one["category_id"]], bool(one.get("iscrowd"))))
    return entry


def _corners(annotation: Mapping[str, Any]) -> Box:
    from detectron2.structures import BoxMode

    try:
        values = [float(value) for value in annotation["bbox"]]
        x1, y1, x2, y2 = BoxMode.convert(values, BoxMode(annotation["bbox_mode"]), BoxMode.XYXY_ABS)
    except AssertionError:  # a relative mode, or the wrong count of numbers
        return NO_BOX
    return x1, y1, x2, y2


FORMAT = Format("detectron2", "detectron2's catalogue", locate=_locate)
