"""The one in-memory form of labelled data. Readers convert boxes and category ids once, on entry.

A *class* is a position in `Dataset.categories`, from 0 to C - 1. A *category id* is the file's own number.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Category:
    id: int
    name: str
    # Counts in the full dataset, where they are known: a split records them.
    image_count: int | None = None
    box_count: int | None = None
    # LVIS's cohort: "f", "c" or "r".
    frequency: str | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its G boxes.

    A class with boxes here is fully labelled unless it is in `partial`. A class in `absent` is declared
    not to be in the image. `Dataset.federated` says what the other classes mean.

    `partial` holds in every dataset, and also for a class without boxes: a reader that has to leave a broken
    box out puts its class there, so that the object is never taken for background.
    """

    id: int | str
    path: Path
    width: int  # of the upright image
    height: int
    boxes: NDArray[np.float64]  # [G, 4] x1, y1, x2, y2 in pixels of the upright image
    classes: NDArray[np.int64]  # [G]
    crowd: NDArray[np.bool_]  # [G] regions that are neither trained on nor counted as misses
    areas: NDArray[np.float64]  # [G] what COCO's size ranges go by
    absent: frozenset[int] = frozenset()
    partial: frozenset[int] = frozenset()
    digest: bytes | None = None  # of its pixels, unless it is blank or missing

    def with_rows(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        """The same image with only these boxes."""
        return replace(
            self, boxes=self.boxes[rows], classes=self.classes[rows], crowd=self.crowd[rows], areas=self.areas[rows]
        )

    @property
    def sort_key(self) -> tuple[bool, int | str]:
        """Orders images by id, numbers before text."""
        return isinstance(self.id, str), self.id


@dataclass(frozen=True, eq=False)
class Dataset:
    source: Path
    format: str
    categories: tuple[Category, ...]  # in order of id
    samples: tuple[Sample, ...]
    # True if the file says that nothing is known of a class that is neither boxed nor declared absent.
    federated: bool = False
    warnings: tuple[str, ...] = field(default=())
    merged_ids: frozenset[str] = frozenset()  # of the file's images that were copies of others
    # The file's categories that were renamed, merged or dropped, with their names now.
    former: tuple[tuple[Category, str | None], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(category.name for category in self.categories)

    def name_now(self, name: str) -> str:
        """What a detector's class is called here."""
        now = next((new for old, new in self.former if old.name == name and new), name)
        return name if now != name and name in self.names else now

    def box_counts(self) -> list[int]:
        """How many boxes each class has here. Crowds are not counted."""
        classes = [np.zeros(0, np.int64), *(sample.classes[~sample.crowd] for sample in self.samples)]
        return np.bincount(np.concatenate(classes), minlength=len(self.categories)).tolist()

    def fingerprint(self) -> str:
        """A hash of the images and labels, whatever format and place they came from."""
        digest = hashlib.sha256(repr((self.names, self.federated)).encode())
        for sample in sorted(self.samples, key=lambda sample: sample.sort_key):
            digest.update(repr((sample.id, sample.digest, sorted(sample.absent), sorted(sample.partial))).encode())
            for array in (sample.boxes, sample.classes, sample.crowd):
                digest.update(array.tobytes())
        return digest.hexdigest()


def joined(pieces: Sequence[Sample]) -> Sample:
    """One image with all that these say of it."""
    return replace(
        pieces[0],
        boxes=np.concatenate([piece.boxes for piece in pieces]),
        classes=np.concatenate([piece.classes for piece in pieces]),
        crowd=np.concatenate([piece.crowd for piece in pieces]),
        areas=np.concatenate([piece.areas for piece in pieces]),
        absent=frozenset[int]().union(*(piece.absent for piece in pieces)),
        partial=frozenset[int]().union(*(piece.partial for piece in pieces)),
    )
