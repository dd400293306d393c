"""OWL's record. Importing this file loads no torch."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from annotated_types import Interval, Predicate

from ..family import ADAPTERS, Download, ModelFamily, Setting, Sides
from ..spec import NetworkSpec
from .plan import fast_plans, plan
from .variants import VARIANTS

if TYPE_CHECKING:
    from .network import Owl

_Tiles = Annotated[int, Interval(ge=1, le=4)]
_Positions = Literal["resampled", "cropped"]


def _is_hexadecimal(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]+", text))


@dataclass(frozen=True)
class OwlSpec(NetworkSpec):
    # The trunk sees the whole image and, if this is more than 1 x 1, as many overlapping tiles of it.
    tile_rows: _Tiles = 1
    tile_columns: _Tiles = 1
    # On a smaller canvas, the learned positions are resampled, or those of their top left corner are taken.
    positions: _Positions = "resampled"
    turning: bool = False  # whether the canvas lies or stands as each image does
    # Of a pruned encoder, per attention and MLP: a hexadecimal number with a bit for each head or neuron that stays.
    kept_units: tuple[Annotated[str, Predicate(_is_hexadecimal)], ...] = ()
    # The share of the patches that go through the later blocks as they are. The rest are merged into a few.
    unmerged_share: Annotated[float, Interval(gt=0, le=1)] = 1
    merging_scheme: Literal[1, 2] = 1

    def for_another_trunk(self) -> Self:
        return replace(self, unmerged_share=1)

    @property
    def is_cut(self) -> bool:
        return bool(self.kept_units)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        rows, columns = settings.get("tiles", (self.tile_rows, self.tile_columns))
        positions = settings.get("positions", self.positions)
        turning = settings.get("turning", self.turning and rows == columns == 1)
        return replace(self, tile_rows=rows, tile_columns=columns, positions=positions, turning=turning)

    def trunk_settings(self, *, training: bool) -> dict[str, Any]:
        """Those at their defaults are left out where release 0.1's keys lack them."""
        cropped = {"positions": self.positions} if self.positions == "cropped" else {}
        merged = {"unmerged_share": self.unmerged_share} if self.unmerged_share < 1 else {}
        merged |= {"merging_scheme": self.merging_scheme} if merged and self.merging_scheme > 1 else {}
        turning = {"turning": True} if self.turning else {}
        return {"tiles": (self.tile_rows, self.tile_columns), **cropped, **turning, **merged}


def _defaults(*, weights: str | None, classifier: str, trains_trunk: bool) -> dict[str, Any]:
    return {
        "train": ("classifier", "box"),
        "batch_size": 2 if trains_trunk else 16,
        "learning_rate": 0.05,
        "part_rates": {"backbone": 2e-6, "last-blocks": 1e-5, "projection": 1e-5},
        "weight_decay": 0,
        "l2_sp": 1,
        "teacher_threshold": 0.1,
        "teacher_recall": 0.5,
        "mask": "region",
        "folds": 0 if trains_trunk else 3,  # a pass per image and step is too much to repeat for every fold
        "strengths": (0.5, 1.5),
    }


def _build(spec: OwlSpec, weights: str | None) -> "Owl":
    from .network import Owl
    from .pretrained import Pretrained

    return Owl(spec, Pretrained(spec.model, weights))


def _downloads() -> Iterator[Download]:
    for name, variant in VARIANTS.items():
        yield Download(name, bool(variant.hub.cached_folder()), f"pass a copy of {variant.hub.name} with --weights")


OWL = ModelFamily(
    name="OWL",
    models=tuple(VARIANTS),
    build=_build,
    parts=("backbone", "last-blocks", "box", "projection", "classifier"),
    trunk_parts=("backbone", "last-blocks"),
    classifier_parts=("classifier",),
    defaults=_defaults,
    adapter_defaults={
        "steps": 800,
        "learning_rate": 5e-3,
        "part_rates": {ADAPTERS: 1e-3, "box": 1e-3, "projection": 1e-5},
        "warmup_steps": 20,
        "l2_sp": 0,
        "scale_jitter": 1.25,
        "shift": 0.1,
        "brightness": 1.3,
    },
    plan=plan,
    fast_plans=fast_plans,
    threshold=0.1,
    spec=OwlSpec,
    settings={
        "tiles": Setting(Annotated[tuple[_Tiles, _Tiles], Sides()], (1, 1)),
        "positions": Setting(_Positions, "resampled"),
        "turning": Setting(bool, False),
    },
    downloads=_downloads,
)
