"""What a detector returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import FsodError

if TYPE_CHECKING:
    import supervision


class Detection(NamedTuple):
    """One object. `box` is x1, y1, x2, y2 in pixels of the original, upright image."""

    label: str
    score: float
    box: tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Detections:
    """The N objects found in one image, best first. Iterating or indexing gives `Detection`s."""

    boxes: NDArray[np.float32]
    """[N, 4]: x1, y1, x2, y2 in pixels of the original, upright image."""
    scores: NDArray[np.float32]
    """[N], from 0 to 1."""
    classes: NDArray[np.int32]
    """[N]: positions in the detector's `classes`."""
    labels: tuple[str, ...]
    """The N class names."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Detection:
        x1, y1, x2, y2 = self.boxes[index].tolist()
        return Detection(self.labels[index], float(self.scores[index]), (x1, y1, x2, y2))

    def __iter__(self) -> Iterator[Detection]:
        return map(self.__getitem__, range(len(self)))

    def to_supervision(self) -> "supervision.Detections":
        """A copy for the `supervision` package, with the labels in `data["class_name"]`."""
        try:
            import supervision
        except ImportError:
            raise FsodError("supervision is not installed. Install it with: pip install supervision") from None
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.classes.astype(int),
            data={"class_name": np.array(self.labels, str)},
        )
