"""Every setting of a run, and each family's defaults. docs/recipes.md explains the keys."""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..data import YAML_NULLS, LabelMapping, Size, load_yaml
from ..errors import FsodError
from ..models import DEFAULT_MODEL, FAMILIES, PARTS, TRUNK_PARTS
from ..progress import log

MAX_SIDE = 4096
# Values of the path-like keys that are not paths.
_KEYWORDS = re.compile(r"official|imagenet|zero-shot|naive|hf:.*")


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _several(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _words(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _sides(value: object) -> object:
    sides = re.split(r"\s*[xX\u00d7]\s*", value.strip()) if isinstance(value, str) else value
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise ValueError("write it as HEIGHTxWIDTH, such as 640x640")
    return sides


Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_several), Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_several)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    # The network
    model: str = DEFAULT_MODEL
    weights: Text | None = None
    class_vectors: Text | None = None
    prompts: dict[str, Texts] = {}
    classifier: Literal["text", "linear", "cosine"] = "text"
    size: Annotated[Size, BeforeValidator(_sides)] | None = None
    tiles: Annotated[Size, BeforeValidator(_sides)] = Size(1, 1)
    proposals: int | None = Field(None, ge=1, le=3840)
    proposal_candidates: int | None = Field(None, ge=1, le=3840)
    nms_rounds: int | None = Field(None, ge=1, le=1024)

    # Its detections
    candidates: int = Field(2048, ge=1, le=3840)  # TensorRT's TopK stops at 3840
    nms_iou: Share = 0.5
    max_detections: int = Field(300, ge=1, le=3840)
    threshold: Share | None = None

    # The labels
    rename: dict[str, str] = {}
    drop: Names = ()
    complete_classes: Names = ()
    complete_images: Names = ()
    shots: Count | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    negatives: Literal["pseudo", "naive", "fed", "inverse-fed", "declared"] = "pseudo"
    subset_size: Count | None = None
    teachers: Texts = ("zero-shot",)
    teacher_threshold: Share = 0.2
    teacher_recall: Share = 0
    teacher_votes: Count | None = None
    mask: Literal["image", "region"] = "image"

    # The views
    mirror: bool = True
    zoom_views: int = Field(0, ge=0, le=64)
    crop: int | None = Field(None, ge=64, le=MAX_SIDE, multiple_of=32)
    turns: bool = False
    scale_jitter: float = Field(1, ge=1, le=10)

    # The optimiser
    train: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)] = ("projection", "box")
    steps: int = Field(200, ge=0)
    batch: Count = 4
    learning_rate: Rate = 2e-5
    part_rates: dict[str, Rate] = {}
    warmup_steps: int = Field(10, ge=0)
    weight_decay: float = Field(1e-4, ge=0)
    penalty: float = Field(0, ge=0)
    repeat_threshold: Share = 0
    sampled_boxes: int | None = Field(None, ge=4)
    training_proposals: Count | None = None

    # Selection
    folds: int = Field(2, ge=0, le=10)
    val: Text | None = None
    stop_early: bool = True
    strengths: tuple[Annotated[float, Field(gt=0, le=4)], ...] = (0.5,)

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in FAMILIES:
            raise ValueError(f"choose from {', '.join(FAMILIES)}")
        return name

    @field_validator("size")
    @classmethod
    def _possible_size(cls, size: Size | None) -> Size | None:
        if size and not all(32 <= side <= MAX_SIDE for side in size):
            raise ValueError(f"each side must be from 32 to {MAX_SIDE}")
        return size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        family = FAMILIES[self.model]
        named = () if self.train in (("all",), ("auto",)) else self.train
        for part in (*named, *self.part_rates):
            if part not in PARTS[family]:
                raise ValueError(
                    f"{self.model} has no part {part!r}. --train takes any of {', '.join(PARTS[family])}, "
                    "or all or auto alone"
                )
        if self.folds == 1:
            raise ValueError("folds is 1. Cross-validation needs 2 or more; 0 turns it off")
        if (self.teacher_votes or 1) > len(self.teachers):
            raise ValueError(f"teacher_votes is {self.teacher_votes}, with only {len(self.teachers)} teachers")
        if self.classifier != "text" and (self.class_vectors or self.prompts):
            raise ValueError(f"a {self.classifier} classifier uses no class vectors or prompts. Leave them out")
        if self.class_vectors and self.prompts:
            raise ValueError("class_vectors replace the text encoder, so prompts have no effect. Give one of them")
        if not all(1 <= count <= 4 for count in self.tiles):
            raise ValueError("tiles takes from 1x1 to 4x4")
        for key in sorted(self.model_fields_set & _FOREIGN_KEYS[family]):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} does not apply to {self.model}. Leave it out")
        return self

    @property
    def label_mapping(self) -> LabelMapping:
        return LabelMapping(self.rename, self.drop, self.complete_classes, self.complete_images)

    @property
    def parts(self) -> tuple[str, ...]:
        return PARTS[FAMILIES[self.model]] if self.train == ("all",) else self.train

    @property
    def trains_trunk(self) -> bool:
        return not TRUNK_PARTS.isdisjoint(self.parts)


_FOREIGN_KEYS = {
    "detic": {"tiles"},
    "owl": {"proposals", "proposal_candidates", "nms_rounds", "crop", "sampled_boxes", "training_proposals"},
}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "detic": {},
    "owl": {
        "train": ("classifier", "box"),
        "steps": 200,
        "batch": 16,
        "learning_rate": 0.05,
        "part_rates": {"backbone": 2e-6, "last-blocks": 1e-5, "projection": 1e-5},
        "weight_decay": 0,
        "penalty": 1,
        "teacher_threshold": 0.1,
        "teacher_recall": 0.5,
        "mask": "region",
        "folds": 3,
        "strengths": (0.5, 1.5),
    },
}
# Training the trunk costs a pass per image and step: too much to repeat for every fold.
_TRUNK_DEFAULTS: dict[str, dict[str, Any]] = {
    "detic": {"folds": 0, "steps": 600, "sampled_boxes": 128, "training_proposals": 256},
    "owl": {"folds": 0, "steps": 200, "batch": 2},
}
_IMAGENET_DEFAULTS: dict[str, Any] = {
    "train": ("all",),
    "steps": 1000,
    "learning_rate": 3e-4,
    "warmup_steps": 50,
    "turns": True,
    "scale_jitter": 1.2,
    "sampled_boxes": 16,
    "training_proposals": 64,
}
# The score above which a run answers, until held-out labels give a better one.
DEFAULT_THRESHOLDS = {"detic": 0.3, "owl": 0.1}


def make_recipe(given: Mapping[str, Any], where: object = "the settings") -> Recipe:
    """The model's defaults, under the settings that the user gave."""
    first = _validate(given, where)
    family = FAMILIES[first.model]
    defaults = dict(_FAMILY_DEFAULTS[family])
    scratch = _IMAGENET_DEFAULTS if first.weights == "imagenet" and family == "detic" else {}
    train = given.get("train", scratch.get("train", defaults.get("train", first.train)))
    if first.classifier != "text" and not scratch and family == "detic":  # TFA
        train = given.get("train", ("classifier", "box"))
        defaults["part_rates"] = {"classifier": 1e-3}
    if _validate({"model": first.model, "train": train}, where).trains_trunk:
        defaults |= _TRUNK_DEFAULTS[family] | scratch
    if "steps" in given:
        defaults["stop_early"] = False
    rates = defaults.get("part_rates", {}) | first.part_rates
    return _validate({**defaults, **given, "train": train, "part_rates": rates}, where)


def read_settings(path: Path) -> dict[str, Any]:
    """The keys of a recipe file. Relative paths in it start from its folder.

    A name such as `accurate` that is no file stands for the project's own recipe.
    """
    own = Path(str(files("fsod_deploy.configs")), f"{path.stem}.yaml")
    if not path.exists() and str(path) in (path.stem, f"configs/{own.name}") and own.is_file():
        log.info("%s is no file here, so the project's own recipe of that name is used.", path)
        path = own
    document = None if path.is_file() and not path.stat().st_size else load_yaml(path)
    if not isinstance(document, dict | None):
        raise FsodError(f"{path} must hold lines such as `steps: 200`, with a space after the colon.")
    settings = {str(key).replace("-", "_"): _given(value) for key, value in (document or {}).items()}
    if len(settings) != len(document or {}):
        raise FsodError(f"{path} has a key twice, once with hyphens and once with underscores. Remove one.")

    def locate(value: object) -> object:
        if not isinstance(value, str) or not value or _KEYWORDS.fullmatch(value):
            return value
        return str(path.parent / os.path.expanduser(value))  # noqa: PTH111  (Path's raises for an unknown user)

    for key in settings.keys() & {"weights", "class_vectors", "teachers", "val"}:
        value = settings[key]
        settings[key] = list(map(locate, value)) if isinstance(value, list) else locate(value)
    return settings


def _given(value: object) -> object:
    """A recipe is read as text, so that a class named 0603 keeps its name."""
    return None if value in YAML_NULLS else value


def _validate(settings: Mapping[str, Any], where: object) -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise FsodError(f"In {where}: " + " ".join(_explain(problem) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key.lower(), Recipe.model_fields, n=1)
        return f"{key!r} is not a recipe key. " + (f"Did you mean {close[0]!r}?" if close else "See docs/recipes.md.")
    return f"{key} is {reprlib.repr(problem['input'])}: {reason[0].lower()}{reason[1:]}." if key else f"{reason}."
