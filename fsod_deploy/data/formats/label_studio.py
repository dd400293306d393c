"""The reader of Label Studio's JSON and JSON-MIN exports, and of tasks to import.

Their coordinates are percentages of the image.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import FsodError
from ..files.documents import first_fault, load_xml
from ..files.image_paths import find_images, usual_folders
from ..images import SUFFIXES, Size
from ..problems import Problems, listed
from ..records import MAX_DECLARED, NO_BOX, Annotation, Box, ClassNames, ImageRecord, Records, bounding_box
from .interface import Claim, File, Format
from .label_studio_writer import CONFIG, WRITER
from .shapes import around_ellipse

_CONVENTION = "x, y, width and height in percent"


class _Region(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    names: list[str]
    original_width: int = Field(ge=1, le=MAX_DECLARED)
    original_height: int = Field(ge=1, le=MAX_DECLARED)
    image_rotation: float | None = None
    x: float = math.nan
    y: float = math.nan
    width: float | None = None
    height: float | None = None
    rotation: float = Field(0, allow_inf_nan=False)
    across: float | None = Field(None, alias="radiusX")
    down: float | None = Field(None, alias="radiusY")
    points: list[tuple[float, float]] | None = None


def _recognise(file: File) -> Claim:
    def is_task(task: Any) -> bool:
        return isinstance(task, dict) and (
            "annotation_id" in task or ("data" in task and bool(task.keys() & {"annotations", "completions"}))
        )

    if isinstance(file.json, list) and any(map(is_task, file.json)):
        return Claim.SURE
    return Claim.DERIVED if _is_for_import(file.json) else Claim.NONE


def _is_for_import(tasks: Any) -> bool:
    """An export has predictions too, but its tasks have a list of annotations, if only an empty one."""
    return (
        isinstance(tasks, list)
        and bool(tasks)
        and all(isinstance(task, dict) and task.keys() >= {"data", "predictions"} for task in tasks)
        and not any(task.keys() & {"annotations", "completions"} for task in tasks)
    )


def _read(file: File, images: Path | None, problems: Problems) -> Records:
    classes, entries, addresses = ClassNames(), [], []
    tasks = file.json
    if _is_for_import(tasks):
        problems.warn("predictions", "its boxes are predictions. Correct them in Label Studio, and export them.")
        tasks = [task | {"annotations": task["predictions"]} for task in tasks]
    if (config := file.path.with_name(CONFIG)).is_file():
        for label in load_xml(config).iterfind(".//rectanglelabels/label"):
            if name := label.get("alias", label.get("value", "")).strip():
                classes.index(name)
    for identity, address, results in _tasks(tasks, problems):
        entry = ImageRecord(identity, file.path, None)
        for number, fields in enumerate(results, 1):
            _add(fields, f"region {number} of task {identity}", entry, classes, problems)
        entries.append(entry)
        addresses.append(address)
    names = [_file_name(address) for address in addresses]
    for entry, path in zip(entries, find_images(usual_folders(file.path, images), [names]), strict=True):
        entry.path = path
    return classes.records("label-studio", entries, _CONVENTION, file.path)


def _tasks(tasks: Sequence[Any], problems: Problems) -> Iterator[tuple[int | str, str, list[dict[str, Any]]]]:
    """Each labelled task's id, its image's address, and the regions of one of its annotations."""
    by_id: dict[int | str, tuple[str | None, list[list[dict[str, Any]]]]] = {}
    for position, task in enumerate(tasks):
        try:
            identity = task.get("id", position + 1)
            address = _address(task.get("data", task))
            first, annotations = by_id.setdefault(identity, (address, []))
            if address == first:
                annotations += _annotations(task)
            else:
                problems.error("task id", f"task id {identity} has two images ({first}, {address}). Change one id.")
        except (AttributeError, TypeError):
            problems.error("task", f"entry {position} is not a task of Label Studio. Export the project again.")
    if skipped := [identity for identity, (_, annotations) in by_id.items() if not annotations]:
        problems.warn("unlabelled image", f"tasks {listed(skipped)} have no annotation, and are left out. Label them.")
    for identity, (address, annotations) in by_id.items():
        if len(annotations) > 1:
            problems.warn(
                "several annotations",
                f"task {identity} has {len(annotations)} annotations. Only one is used: the one marked as ground "
                "truth, or else the first.",
            )
        if annotations and address is None:
            problems.error("no file name", f'task {identity} names no image, or several. Put it under "image".')
        elif annotations and address:
            yield identity, address, annotations[0]


def _annotations(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The best first. A region's value and its other fields are put together, as JSON-MIN has them."""
    if "data" not in task:
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [region for some in lists for region in some if isinstance(region, dict)]
        return [regions] if task.get("annotation_id") else []
    done = [one for one in task.get("annotations") or task.get("completions") or () if not one.get("was_cancelled")]
    merged = []
    for annotation in sorted(done, key=lambda one: not one.get("ground_truth")):
        by_id: dict[Any, dict[str, Any]] = {}  # a shape and its labels may be two results with one id
        for position, result in enumerate(annotation.get("result") or ()):
            by_id.setdefault(result.get("id", position), {}).update(result | result.get("value", {}))
        merged.append(list(by_id.values()))
    return merged


def _address(data: dict[str, Any]) -> str | None:
    texts = [value for value in data.values() if isinstance(value, str) and value]
    if isinstance(data.get("image"), str) and data["image"]:
        return str(data["image"])
    found = [text for text in texts if PurePosixPath(_file_name(text)).suffix.lower() in SUFFIXES] or texts
    return found[0] if len(found) == 1 else None


def _file_name(address: str) -> str:
    """Nothing is ever downloaded: an address only says what the local file is called."""
    try:
        parts = urlsplit(address)
    except ValueError:
        raise FsodError(f"{address[:200]!r} is not the address of an image. Export the project again.") from None
    local = parse_qs(parts.query).get("d") if "local-files" in parts.path else None
    is_url = len(parts.scheme) > 1 or address.startswith("/data/")
    return (local[0] if local else unquote(parts.path) if is_url else address).replace("\\", "/").lstrip("/")


def _add(fields: dict[str, Any], where: str, entry: ImageRecord, classes: ClassNames, problems: Problems) -> None:
    names: object = next((value for key, value in fields.items() if key.endswith("labels") and value), [])
    if not (fields.keys() & {"x", "points", "rle"} or (names and "original_width" in fields)):
        return  # a choice, a text or a relation
    try:
        region = _Region.model_validate(fields | {"names": names})
    except ValidationError as error:
        problems.error("region", f"{where} {first_fault(error)}. Correct that region.")
        return
    entry.size = entry.size or Size(region.original_height, region.original_width)
    if not any(region.names):
        problems.warn("no class", f"{where} has no label, and is left out. Give it one.")
    elif region.points is None and region.height is None and region.down is None:
        problems.warn("no area", f"{where} is a key point, a line or a mask, and is left out. Draw a rectangle.")
    else:
        if region.image_rotation:
            problems.warn("turned view", f"{where} was drawn on a turned view. Check its box in a report.")
        entry.labels += [
            Annotation(where, _box(region, entry.size), classes.index(name)) for name in region.names if name
        ]


def _box(region: _Region, size: Size) -> Box:
    wide, high = size.width / 100, size.height / 100
    if region.points is not None:
        return bounding_box((x * wide, y * high) for x, y in region.points)
    x, y = region.x * wide, region.y * high
    if region.across is not None and region.down is not None:
        return around_ellipse(x, y, region.across * wide, region.down * high, math.radians(region.rotation))
    cosine, sine = math.cos(math.radians(region.rotation)), math.sin(math.radians(region.rotation))
    if region.width is None or region.height is None:
        return NO_BOX
    corners = [(right, below) for right in (0, region.width * wide) for below in (0, region.height * high)]
    # It turns clockwise about its first corner.
    return bounding_box(
        (x + right * cosine - below * sine, y + right * sine + below * cosine) for right, below in corners
    )


FORMAT = Format("label-studio", "Label Studio's JSON", (".json",), "tasks", _recognise, _read, writer=WRITER)
