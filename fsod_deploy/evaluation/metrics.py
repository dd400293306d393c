"""What an evaluation gives."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ..display import html_table
from .diagnosis import Recall

if TYPE_CHECKING:
    from .comparison import Comparison


@dataclass(frozen=True, repr=False)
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
    proposal_recall: Recall | None = None
    """With `diagnose`: the labelled boxes that some proposal overlaps."""
    naming_accuracy: Recall | None = None
    """With `diagnose`: the labelled boxes whose own class scores highest."""
    comparison: "Comparison | None" = None
    """With `against`: how the two differ."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"Metrics(ap={self.ap:.1f}, ap50={self.ap50:.1f}, ap75={self.ap75:.1f}, images={self.images})"

    def _repr_html_(self) -> str:
        tables = {"Class": self.per_class, "Size": self.by_size, "Cohort": self.by_cohort}
        own = "".join(
            html_table(repr(self) if title == "Class" else "", (title, "AP"), figures.items())
            for title, figures in tables.items()
            if figures
        )
        return own + (self.comparison._repr_html_() if self.comparison else "")
