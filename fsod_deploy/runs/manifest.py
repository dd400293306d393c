"""A run's files, and the one that describes the others. docs/finetuning.md has the layout."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, SerializeAsAny, TypeAdapter, ValidationError

from ..data import Dataset, find_subsets, read_subset
from ..errors import FsodError, check_format_version
from ..files import checksum_of
from ..models import NetworkSpec, family_of, model_names
from ..runtime import Canvas, Decoding
from .migrations import current_manifest
from .replacing import recover

FORMAT_VERSION = 3
MANIFEST = "run.json"
TENSORS = "weights.safetensors"
SPLIT = "split.json"
COMPLETED = "completed.json"
FOUND = "found.json"
METRICS = "metrics.json"
REPORT = "report.html"
OWN_FILES = {
    MANIFEST,
    TENSORS,
    SPLIT,
    COMPLETED,
    FOUND,
    REPORT,
    "split-pictures",
    "completed-pictures",
    METRICS,
    "negatives.json",
    "losses.json",
}
# The manifest's checksum is of what decides a result. Paths may be edited, and the weights bear out their own hashes.
_CHECKED = ("network", "canvas", "decoding", "candidates", "former_classes", "records")
_IF_EDITED = f'If you edited it yourself, set "checksum" in {MANIFEST} to null.'


class Base(BaseModel, frozen=True):
    source: str  # "official", "imagenet" or an absolute path
    relative: str | None  # that path from the run's folder, in case both are moved
    sha256: str
    tensors_key: str | None = None


class SecondStageRecord(BaseModel, frozen=True):
    """What was trained of it is among the run's tensors."""

    boxes: PositiveInt
    score_step: float  # to which scores are rounded when those boxes are chosen, or 0
    weight: float
    naming: bool
    refinement: float
    patches: PositiveInt
    margin: float
    encoder: str | None  # an absolute path, or None for the hub's
    encoder_key: str


class AddedHead(BaseModel, frozen=True):
    """A further head, for classes that were added to a run. They follow the earlier ones, which it has rows for too."""

    candidates: PositiveInt
    gains: tuple[PositiveFloat, ...]  # per class, a factor on its odds

    @property
    def classes(self) -> int:
        return len(self.gains)


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    network: SerializeAsAny[NetworkSpec]
    base: Base
    canvas: Canvas
    decoding: Decoding
    candidates: int
    second_look: SecondStageRecord | None = None
    added_heads: tuple[AddedHead, ...] = ()  # `network` counts their classes too
    tensors_sha256: str
    settings: dict[str, Any]  # the recipe, as a record: loading does not depend on it
    former_classes: dict[str, str | None] = {}  # those of the labels that were renamed or, with None, dropped
    records: dict[str, str] = {}  # the SHA-256 of the run's other JSON files
    versions: dict[str, str]
    checksum: str | None = None  # without it, neither this file nor the records are checked


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_manifest(path: Path) -> Manifest:
    if not path.exists():
        recover(path, OWN_FILES)
    if not is_run(path):
        problem = f"has no {MANIFEST}, so it is not a run" if path.exists() else "does not exist"
        raise FsodError(f"{path} {problem}. Give a folder that `fsod-deploy finetune --out` wrote.")
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        check_format_version(fields, FORMAT_VERSION, path)
        manifest = Manifest.model_validate(current_manifest(fields))
        if (model := manifest.network.model) not in model_names():
            raise FsodError(f"{path} uses the model {model!r}, which is unknown. Upgrade fsod-deploy.")
        spec = TypeAdapter(family_of(model).spec).validate_python(fields["network"])
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path / MANIFEST, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path / MANIFEST, error) from None
    if not len(manifest.decoding.classes) == len(manifest.decoding.thresholds) == manifest.network.num_classes:
        raise damaged(path / MANIFEST, "it needs one name and one threshold per class")
    if sum(head.classes for head in manifest.added_heads) >= manifest.network.num_classes:
        raise damaged(path / MANIFEST, "its added heads have more classes than it has")
    lost = "records" in fields and "checksum" not in fields
    if lost or manifest.checksum not in (None, manifest_checksum(fields)):
        raise damaged(path / MANIFEST, "it does not match its checksum", _IF_EDITED)
    return manifest.model_copy(update={"network": spec})


def check_record(file: Path) -> None:
    """Refuse one of a run's JSON files if it is not the one that was written."""
    manifest = read_manifest(file.parent)
    written = manifest.checksum and manifest.records.get(file.name)
    if written and file.is_file() and record_key(file) != written:
        raise damaged(file, "it is not the file that was written", _IF_EDITED)


def record_key(file: Path) -> str:
    """Git may change the ends of lines."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def manifest_checksum(fields: Mapping[str, Any]) -> str:
    look = fields.get("second_look") or {}
    added = fields.get("added_heads") or ()
    trust = [look[key] for key in ("naming", "refinement", "patches", "margin", "score_step") if key in look]
    return checksum_of([*map(fields.get, _CHECKED), look.get("boxes"), look.get("weight"), *trust, *added])


def damaged(file: Path, cause: object, *hints: str) -> FsodError:
    fix = " ".join(["Restore it from a copy, or fine-tune again.", *hints])
    return FsodError(f"{file} is damaged ({cause}).", fix=fix)


def read_labels(file: Path) -> Dataset:
    """One of a run's datasets. Its images may be gone by now."""
    check_record(file)
    return read_subset(find_subsets(file)[0], None, need_images=False)[0]
