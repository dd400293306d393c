"""Objects that nobody labelled, as far as label completion can tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class FoundBoxes:
    """Those of one image, in its own pixels."""

    boxes: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 4)))  # [F, 4]
    classes: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # [F]
    # How likely it is that an object of that class lies there, at IoU 0.5. Always under 1.
    confidences: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))  # [F]

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: NDArray[np.bool_]) -> "FoundBoxes":
        return FoundBoxes(self.boxes[rows], self.classes[rows], self.confidences[rows])


@dataclass(frozen=True)
class Estimate:
    """What stands in for the missing labels of some held-out images."""

    found: Sequence[FoundBoxes]  # per image, at any confidence
    coverage: float  # the share of all objects that are among such boxes, as measured on drawn ones
