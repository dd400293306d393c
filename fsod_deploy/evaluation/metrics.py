"""What an evaluation gives."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Metrics:
    """Average precision, from 0 to 100. None stands for a class, size or cohort that has no boxes."""

    ap: float
    """The mean over classes, and over IoU 0.5 to 0.95."""
    ap50: float
    ap75: float
    per_class: dict[str, float | None]
    by_size: dict[str, float | None]
    """Small, medium and large: areas up to 32 x 32, up to 96 x 96, and above."""
    by_cohort: dict[str, float | None]
    """The mean of `per_class` over each of `cohorts`."""
    cohorts: dict[str, list[str]]
    """The classes of many, medium and few; frequent, common and rare; base and novel; where each applies."""
    protocol: str
    """Either "coco" or "lvis"."""
    federated: bool
    """Whether each image was scored only on the classes known in it."""
    images: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
