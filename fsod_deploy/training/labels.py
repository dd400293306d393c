"""What training is told of each image: its class mask and, once label completion has run, its found boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..data import Dataset, FoundBoxes
from .folds import held_out_labels
from .masks import ClassMask

CONFIDENT, _SURE = 0.5, 0.75
# From this confidence, a found box that is not trained on is at least not taken for background.
_DOUBTFUL = 0.15


class Tally(NamedTuple):
    """What completion did for one class in the held-out images, as if its boxes there had not been drawn."""

    hidden: int  # drawn boxes
    candidates: int  # of them: those that were found and named right, at any confidence
    found: int  # of them: those that were confident
    false: int  # confident boxes that were not its objects


@dataclass(frozen=True)
class Round:
    found: list[FoundBoxes]  # per image
    tallies: list[Tally]  # per class

    @property
    def f1(self) -> float:
        hidden, _, found, false = np.sum(self.tallies, axis=0)
        return 2 * found / (hidden + found + false)

    @property
    def cautious_confidence(self) -> float:
        """Where most objects are missed, the rest are easy, and teach a frozen trunk's head only their errors."""
        missed = 1 - sum(one.found for one in self.tallies) / sum(one.hidden for one in self.tallies)
        return min(max(missed, CONFIDENT), _SURE)

    def among(self, count: int, images: Sequence[int]) -> "Round":
        """For a dataset of `count` images, of which it has seen those at `images`."""
        known, nothing = dict(zip(images, self.found, strict=True)), FoundBoxes()
        return Round([known.get(image, nothing) for image in range(count)], self.tallies)


@dataclass(frozen=True, eq=False)
class Labels:
    dataset: Dataset  # the shots, and then the unlabelled images, each with its found boxes at any confidence
    labelled: int  # how many are shots
    pseudo: Sequence[ClassMask]
    last: Round | None = None
    rounds: int = 0
    needed: float = CONFIDENT  # the confidence from which a found box is trained on

    @property
    def shots(self) -> Dataset:
        return self.dataset.take(range(self.labelled))

    def after(self, round_: Round, needed: float = CONFIDENT) -> "Labels":
        return replace(
            self, dataset=self.dataset.with_found(round_.found), last=round_, rounds=self.rounds + 1, needed=needed
        )

    def masks(self) -> list[ClassMask]:
        if not self.dataset.completed:
            return list(self.pseudo)
        masks, learned = [], np.zeros(len(self.dataset.names), bool)
        for mask, found in zip(self.pseudo, (sample.found for sample in self.dataset.samples), strict=True):
            used = found.confidences >= self.needed
            learned[found.classes[used]] = True
            spared = found[~used & (found.confidences >= _DOUBTFUL)]
            boxes, classes = np.concatenate([mask.boxes, spared.boxes]), np.concatenate([mask.classes, spared.classes])
            masks.append(replace(mask, boxes=boxes, classes=classes, found=found[used] if used.any() else mask.found))
        # Of a class that is found nowhere, the unlabelled images could only teach that it is background.
        further = [replace(mask, negatives=mask.negatives & learned) for mask in masks[self.labelled :]]
        return masks[: self.labelled] + further

    def share_in_unlabelled(self) -> float:
        """Of all the boxes that are trained on."""
        found = [len(mask.found) for mask in self.masks()]
        return sum(found[self.labelled :]) / max(sum(found) + sum(self.shots.box_counts()), 1)

    def held_out(self, folds: Sequence[Sequence[int]]) -> Dataset:
        """The images of `folds` in order, to score on."""
        return held_out_labels(self.shots, folds)

    def to_dataset(self) -> Dataset:
        """For a run to store. An unlabelled image is partial in every class, so that nothing takes it for empty."""
        every = frozenset(range(len(self.dataset.names)))
        further = (replace(sample, partial=every) for sample in self.dataset.samples[self.labelled :])
        return replace(self.dataset, samples=(*self.shots.samples, *further))

    def to_json(self) -> dict[str, Any]:
        """The content of a run's found.json: the boxes that were trained on, and the evidence for each class."""
        names = self.dataset.names
        images: list[dict[str, Any]] = []
        for image, sample in enumerate(self.dataset.samples):
            used = sample.found[sample.found.confidences >= self.needed]
            rows = zip(used.classes, used.confidences.round(3).tolist(), used.boxes.round(1).tolist(), strict=True)
            if boxes := [{"label": names[index], "confidence": value, "box": box} for index, value, box in rows]:
                images.append(
                    {
                        "id": sample.id if image < self.labelled else None,
                        "image": str(sample.path.absolute()),
                        "digest": sample.digest and sample.digest.hex(),
                        "width": sample.width,
                        "height": sample.height,
                        "boxes": boxes,
                    }
                )
        trained = {box["label"] for image in images for box in image["boxes"]}
        tallies = zip(names, self.last.tallies, strict=True) if self.last else ()
        classes = {name: tally._asdict() | {"trusted": name in trained} for name, tally in tallies}
        return {"rounds": self.rounds, "classes": classes, "images": images}
