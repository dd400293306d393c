"""A network's settings. Importing this file loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

ClassifierKind = Literal["text", "linear", "cosine", "etf"]
MAX_TOP_K = 3840  # TensorRT's TopK stops there


@dataclass(frozen=True)
class NetworkSpec:
    """Everything besides the weights that decides what a network computes. A family adds its own fields."""

    model: str
    num_classes: int
    height: int | None = None  # None: the model's own size
    width: int | None = None
    # "text" compares regions with fixed class vectors. The others are TFA's, learned from scratch, and DiGeo's.
    classifier: ClassifierKind = "text"
    adapter_rank: int = 0  # of the low-rank adapters, if there are any

    def for_another_trunk(self) -> Self:
        """Without what only holds for an earlier run's very trunk, on its canvas."""
        return self

    @property
    def is_cut(self) -> bool:
        """Whether the trunk was cut to what an earlier run's classes need."""
        return False

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """This network under those of its family's recipe keys that were given."""
        return replace(self, **settings)

    def trunk_settings(self, *, training: bool) -> dict[str, Any]:
        """The family's fields that decide what the trunk gives, in training or only in detection."""
        return {}
