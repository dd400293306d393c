"""Every setting of a run, as one validated value. docs/recipes.md explains the keys.

Only this file knows which keys the user gave and which are defaults.
"""

import difflib
import os
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from ..addresses import shown
from ..data import LabelMapping, Levels, Size
from ..errors import FsodError
from ..models import (
    ADAPTERS,
    DEFAULT_MODEL,
    FAMILIES,
    MAX_TOP_K,
    ClassifierKind,
    ModelFamily,
    Sides,
    family_of,
    model_names,
)

MAX_SIDE = 4096
REST = "rest"  # as `val`: the images that `shots` did not draw
# What says how a trunk is trained, or on which canvas.
_DEPTH = {"size", "positions", "crop", "train", "steps", "batch_size", "accumulation_steps", "learning_rate", "folds"}
_DEPTH |= {"part_rates", "muon", "warmup_steps", "weight_decay", "l2_sp", "sampled_boxes", "training_proposals"}
_FAULTS_SHOWN, _LONGEST_FAULT = 3, 300


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _several(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _none_if_empty(value: object) -> object:
    return {} if isinstance(value, str | list | tuple) and not value else value


def _words(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_several), Field(min_length=1)]
# A server's address reaches messages and the stored run, so its password is dropped.
Teachers = Annotated[Texts, AfterValidator(lambda names: tuple(shown(name, task=True) for name in names))]
Names = Annotated[tuple[Text, ...], BeforeValidator(_several)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(gt=0)]


class Recipe(BaseModel):
    """The keys that all families have. `make_recipe` adds those in their records."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    # The network
    model: str = DEFAULT_MODEL
    weights: Text | None = None
    keep_classes: bool = False
    class_vectors: Text | None = None
    prompts: dict[str, Texts] = {}
    classifier: ClassifierKind = "text"
    size: Annotated[Size, Sides()] | None = None
    slice: Annotated[int, Field(ge=32)] | Literal[0, "auto"] | None = None
    levels: Levels | Literal["own"] | None = None
    adapter_rank: int = Field(16, ge=1, le=256)
    crop_encoder: Text | None = None
    second_look: int | None = Field(None, ge=0, le=256)

    # Its detections
    candidates: int = Field(2048, ge=1, le=MAX_TOP_K)
    nms_iou: Fraction = 0.5
    max_detections: int = Field(300, ge=1, le=MAX_TOP_K)
    threshold: Fraction | None = None
    one_label: bool = True

    # The labels
    rename: Annotated[dict[str, str], BeforeValidator(_none_if_empty)] = {}
    drop: Names = ()
    complete_classes: Names = ()
    complete_images: Names = ()
    backgrounds: Text | None = None
    unlabelled: Text | None = None
    max_unlabelled: int = Field(150, ge=0)
    shots: Count | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    negatives: Literal["completed", "pseudo", "naive", "fed", "inverse-fed", "declared"] = "pseudo"
    subset_size: Count | None = None
    teachers: Teachers = ("zero-shot",)
    teacher_threshold: Fraction = 0.2
    teacher_recall: Fraction = 0
    teacher_votes: Count | None = None
    mask: Literal["image", "region"] = "image"
    completion_rounds: int = Field(1, ge=1, le=10)

    # The views
    hflip: bool = True
    zoom_views: int = Field(0, ge=0, le=64)
    crop: int | None = Field(None, ge=64, le=MAX_SIDE, multiple_of=32)
    wide_crops: Fraction = 0
    rot90: bool = False
    scale_jitter: float = Field(1, ge=1, le=10)
    shift: float = Field(0, ge=0, le=0.5)
    brightness: float = Field(1, ge=1, le=4)
    colour_jitter: float = Field(1, ge=1, le=4)
    copy_paste: int = Field(0, ge=0, le=32)

    # The optimiser
    train: Annotated[tuple[str, ...], BeforeValidator(_words), Field(min_length=1)] = ("all",)
    steps: int = Field(200, ge=0)
    batch_size: Count = 4  # of one step, over all devices
    accumulation_steps: Count = 1
    learning_rate: Rate = 2e-5
    part_rates: dict[str, Rate] = {}
    muon: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    warmup_steps: int = Field(10, ge=0)
    weight_decay: float = Field(1e-4, ge=0)
    l2_sp: float = Field(0, ge=0)
    repeat_threshold: Fraction = 0
    self_distillation: bool = False
    bf16: bool | None = None

    # Selection
    search: bool = False
    cut: bool = False
    max_latency: Rate | None = None  # milliseconds
    student: Text | None = None
    student_weights: Text | None = None
    fallback: Text | None = None
    minutes: Rate | None = None
    folds: int = Field(2, ge=0, le=10)
    val: Text | None = None
    stop_early: bool = True
    strengths: tuple[Annotated[float, Field(gt=0, le=4)], ...] = (0.5,)

    @field_validator("model", "student", "fallback")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in model_names():
            raise ValueError(f"choose from {', '.join(model_names())}")
        return name

    @field_validator("slice", mode="wrap")
    @classmethod
    def _possible_slice(cls, value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(0 if value == "0" else value)
        except ValidationError:
            raise ValueError("give the side in pixels, at least 32, or auto, or 0 for none") from None

    @field_validator("levels", mode="wrap")
    @classmethod
    def _possible_levels(cls, value: object, validate: Callable[[object], Any]) -> object:
        with suppress(ValidationError):
            if not isinstance(levels := validate(value), tuple) or levels[0] < levels[1]:
                return levels
        raise ValueError("give the least and the greatest value, as in [7000, 8200], or own")

    @field_validator("size")
    @classmethod
    def _possible_size(cls, size: Size | None) -> Size | None:
        if size and not all(32 <= side <= MAX_SIDE for side in size):
            raise ValueError(f"each side must be from 32 to {MAX_SIDE}")
        return size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        named = () if self.train in (("all",), ("auto",)) else self.train
        for part in (*named, *self.part_rates, *self.muon):
            if part not in (parts := (*self.family.parts, ADAPTERS)):
                raise ValueError(
                    f"{self.model} has no part {part!r}. --train takes any of {', '.join(parts)}, or all or auto alone"
                )
        if self.cuts and (self.search or self.second_look or self.self_distillation or self.steps < 2):
            raise ValueError(
                "fast and max_latency go with none of search (as in accurate), second_look, self_distillation, or "
                "fewer than 2 steps. Leave one of them out"
            )
        if self.cuts and self.train == ("auto",):
            raise ValueError("fast and max_latency choose what to train themselves. Leave out --train auto")
        given = (key for key in ("student", "student_weights", "minutes") if getattr(self, key))
        if not (self.search or self.cuts) and (unused := next(given, None)):
            raise ValueError(f"{unused} only applies to accurate and fast. Add --config accurate, or leave it out")
        if self.student_weights and not self.student:
            raise ValueError("student_weights are those of one student. Name it with the key `student`")
        if self.folds == 1:
            raise ValueError("folds is 1. Cross-validation needs 2 or more; 0 turns it off")
        if (self.teacher_votes or 1) > len(self.teachers):
            raise ValueError(f"teacher_votes is {self.teacher_votes}, with only {len(self.teachers)} teachers")
        if self.classifier != "text" and (self.class_vectors or self.prompts):
            raise ValueError(f"a {self.classifier} classifier uses no class vectors or prompts. Leave them out")
        if self.self_distillation and (self.classifier != "etf" or self.negatives == "completed"):
            raise ValueError("self_distillation is DiGeo's. It needs `classifier: etf`, and no completed labels")
        if self.classifier == "etf" and self.adapts:
            raise ValueError("an etf classifier is DiGeo's, which trains no adapters. Leave one of them out")
        if self.class_vectors and self.prompts:
            raise ValueError("class_vectors replace the text encoder, so prompts have no effect. Give one of them")
        foreign = type(self).model_fields.keys() - Recipe.model_fields.keys() - self.family.settings.keys()
        for key in sorted(foreign if self.family.crops else {*foreign, "crop"}):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} does not apply to {self.model}. Leave it out")
        return self

    @property
    def family(self) -> ModelFamily:
        return family_of(self.model)

    @property
    def family_settings(self) -> dict[str, Any]:
        """Those of the family's own keys that are set."""
        given = self.family.settings.keys() & self.model_fields_set
        return {key: value for key in given if (value := getattr(self, key)) is not None}

    def changed(self, **settings: object) -> "Recipe":
        """As if these had been given, so other defaults may follow. None takes a key back."""
        return make_recipe(self._given | settings)

    def left_open(self, plan: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a plan that overrules nothing that the user gave."""
        return {key: value for key, value in plan.items() if key not in self._given}

    def over(self, plan: Mapping[str, Any]) -> "Recipe":
        """With what it leaves open of a plan."""
        return self.changed(**self.left_open(plan))

    def with_frozen_trunk(self) -> "Recipe":
        """For the model's default head, which is quick to train and hard to mislead."""
        return self.changed(**dict.fromkeys(_DEPTH))

    def as_student(self, model: str) -> "Recipe":
        """For that model, from its backbone's weights. Of the settings for this network, the canvas and steps stay."""
        own = *self.family.settings, *_DEPTH - {"size", "steps"}, "prompts", "class_vectors", "classifier"
        weights = (model == self.student and self.student_weights) or "imagenet"
        student = self.changed(**dict.fromkeys(own) | {"model": model, "weights": weights})
        return student.over({"negatives": "completed"})

    def to_json(self, *, defaults: bool = True) -> dict[str, Any]:
        return self.model_dump(mode="json", include=None if defaults else set(self._given))

    def __reduce__(self) -> tuple[Any, ...]:
        return make_recipe, (self._given,)  # its class is made at run time, so pickle cannot name it

    @property
    def validates_on_rest(self) -> bool:
        """A file or folder of that name is read as labels."""
        return self.val == REST and not Path(REST).exists()

    @property
    def label_mapping(self) -> LabelMapping:
        return LabelMapping(self.rename, self.drop, self.complete_classes, self.complete_images)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.family.parts if self.train == ("all",) else self.train

    @property
    def default_threshold(self) -> float:
        return self.family.threshold if self.threshold is None else self.threshold

    @property
    def cuts(self) -> bool:
        return self.cut or self.max_latency is not None

    @property
    def adapts(self) -> bool:
        return ADAPTERS in self.parts

    @property
    def trains_trunk(self) -> bool:
        return self.adapts or not set(self.family.trunk_parts).isdisjoint(self.parts)

    @property
    def pretrained(self) -> bool:
        """Whether the weights that it starts from propose objects already."""
        return self.family.pretrained and self.weights != "imagenet"

    @property
    def has_teachers(self) -> bool:
        """Label completion falls back on pseudo-negatives."""
        return self.negatives in ("completed", "pseudo")


def make_recipe(given: Mapping[str, Any], where: object = "the settings") -> Recipe:
    """The model's defaults, under the settings that the user gave. None stands for not given."""
    given = {key: value for key, value in given.items() if value is not None}
    first = _validate(given, where)
    defaults_for = partial(first.family.defaults, model=first.model, weights=first.weights, classifier=first.classifier)
    train = given.get("train", defaults_for(trains_trunk=False)["train"])
    depth = _validate({"model": first.model, "train": train}, where)
    defaults = defaults_for(trains_trunk=depth.trains_trunk)
    if depth.adapts:
        defaults |= first.family.adapter_defaults
        if depth.train == (ADAPTERS,):  # the head goes with them
            train = (ADAPTERS, *(part for part in first.family.parts if part in defaults["train"]))
    named = first.classifier == "text" and (depth.adapts or not depth.trains_trunk)
    if first.unlabelled or not first.family.pretrained or named:
        defaults["negatives"] = "completed"
    if "steps" in given:
        defaults["stop_early"] = False
    rates = defaults.get("part_rates", {}) | first.part_rates
    recipe = _validate({**defaults, **given, "train": train, "part_rates": rates}, where)
    recipe._given = given
    return recipe


@cache
def _recipe_type(families: tuple[ModelFamily, ...]) -> type[Recipe]:
    """With every family's keys, so that one for another model can be named as such. The last family's count."""
    keys: dict[str, Any] = {
        key: (setting.annotation | None, setting.default) for one in families for key, setting in one.settings.items()
    }
    return create_model("Recipe", __base__=Recipe, **keys)


def _validate(settings: Mapping[str, Any], where: object) -> Recipe:
    kind = _recipe_type(tuple(sorted(FAMILIES, key=lambda one: settings.get("model", DEFAULT_MODEL) in one.models)))
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        shown = [_explain(problem, kind.model_fields) for problem in error.errors()[:_FAULTS_SHOWN]]
        rest = f" There are {error.error_count() - len(shown):,} more faults." * (error.error_count() > len(shown))
        raise FsodError(f"In {where}: {' '.join(shown)}{rest}") from None


def _explain(problem: Mapping[str, Any], keys: Iterable[str]) -> str:
    brief = reprlib.Repr()
    brief.maxlevel = 1
    key = ".".join(str(part)[:60] for part in problem["loc"])
    reason = textwrap.shorten(problem["msg"].removeprefix("Value error, "), _LONGEST_FAULT)
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key.lower(), keys, n=1)
        return f"{key!r} is not a recipe key. " + (f"Did you mean {close[0]!r}?" if close else "See docs/recipes.md.")
    return f"{key} is {brief.repr(problem['input'])}: {reason[0].lower()}{reason[1:]}." if key else f"{reason}."
