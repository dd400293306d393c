"""The students' record. Importing this file loads no torch."""

from collections.abc import Iterator
from statistics import quantiles
from typing import TYPE_CHECKING, Any

from ..family import Crops, Download, ModelFamily
from ..spec import NetworkSpec
from ..survey import Plan, Survey
from .variants import VARIANTS

if TYPE_CHECKING:
    from .network import Student

# In pixels of the canvas: the usual object, the smallest fifth of them, and the least and the greatest side.
# Large objects do better on a small canvas, where a cell sees all of its object and a step takes less time.
_ACCURATE, _FAST = (36, 22, 160, 896), (26, 16, 192, 640)


def _defaults(*, model: str, weights: str | None, classifier: str, trains_trunk: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "classifier": "linear",
        "train": ("backbone", "pyramid", "box", "classifier"),
        "mask": "region",
    }
    defaults |= {
        "learning_rate": 1e-2,
        "muon": ("pyramid", "box", "classifier") + ("backbone",) * VARIANTS[model].mobile,
        "part_rates": dict.fromkeys(("stem", "backbone"), VARIANTS[model].backbone_rate),
    }
    if not trains_trunk:
        return defaults | {"muon": (), "stop_early": False}
    defaults |= {"steps": 1500, "warmup_steps": 20, "weight_decay": 0.05, "folds": 0, "completion_rounds": 2}
    return defaults | {"scale_jitter": 1.3, "colour_jitter": 1.4, "copy_paste": 3, "stop_early": False}


def _canvas(survey: Survey, usual: int, small: int, least: int, most: int, share: float = 1) -> Plan:
    side = max(usual / survey.median_size, small / quantiles([*survey.sizes] * 2, n=5)[0])
    height, width = survey.canvas(share * (min(max(side, least), most) / 32) ** 2, 32)
    return Plan({"size": f"{height}x{width}"}, "that canvas suits the images' shape and the objects' size")


def _build(spec: NetworkSpec, weights: str | None) -> "Student":
    from .network import Student

    return Student(spec, weights)


def _downloads() -> Iterator[Download]:
    for name, variant in VARIANTS.items():
        offline = f"pass a copy of {variant.hub.name} with --weights, or as the recipe key student_weights"
        yield Download(name, bool(variant.hub.cached_file("model.safetensors")), offline)


STUDENT = ModelFamily(
    name="Student",
    models=tuple(VARIANTS),
    build=_build,
    pretrained=False,
    parts=("stem", "backbone", "pyramid", "box", "classifier"),
    trunk_parts=("stem", "backbone", "pyramid"),
    classifier_parts=("classifier",),
    defaults=_defaults,
    plan=lambda survey: _canvas(survey, *_ACCURATE),
    fast_plan=lambda survey, share: _canvas(survey, *_FAST, share),
    threshold=0.3,
    crops=Crops(smallest=160, per_step=8, fewest=6, room=1.25),  # batch norms need several
    published=lambda model, source: VARIANTS[model].hub.name,
    downloads=_downloads,
)
