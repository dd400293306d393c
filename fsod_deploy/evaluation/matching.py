"""What became of each detection and each labelled box, at IoU 0.5."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask

from ..data import Dataset
from ..runtime import Detections
from .found import Estimate, FoundBoxes

MATCH_IOU = 0.5
_NEAR_IOU = 0.1


class Match(NamedTuple):
    """One detection."""

    score: float
    image: int
    box: tuple[float, ...]
    true_positive: bool
    evaluated: bool  # false if it may be an unlabelled object, or lies in a crowd
    confused_with: int | None  # of a false positive: the other class whose labelled box it covers
    mislocalised: bool  # of a false positive: whether it touches a labelled box of its own class
    chance: float = 0  # of one that is not evaluated: how likely it is right, if there is an estimate


class GroundTruth(NamedTuple):
    """One labelled box."""

    image: int
    box: tuple[float, ...]
    matched_score: float | None  # that of its true positive


@dataclass(frozen=True)
class Outcomes:
    """Of one class."""

    matches: list[Match]  # best first
    ground_truth: list[GroundTruth]
    unlabelled: float = 0  # how many more objects there are, if there is an estimate

    @property
    def evaluated(self) -> list[tuple[float, bool]]:
        return [(match.score, match.true_positive) for match in self.matches if match.evaluated]

    @property
    def estimated(self) -> list[tuple[float, float]]:
        """Every detection's score, and how likely it is right."""
        return [(match.score, match.true_positive + match.chance) for match in self.matches]


def outcomes_of(
    dataset: Dataset, detections: Sequence[Detections], floor: float = 0, estimate: Estimate | None = None
) -> list[Outcomes]:
    """Per class. Detections that score under `floor` are passed over."""
    index_of = {name: index for index, name in enumerate(dataset.names)}
    further = estimate.found if estimate else [FoundBoxes()] * len(dataset)
    unlabelled = sum(np.bincount(one.classes, one.confidences, len(index_of)) for one in (FoundBoxes(), *further))
    outcomes = [
        Outcomes([], [], count / (estimate.coverage if estimate else 1)) for count in np.asarray(unlabelled).tolist()
    ]
    for image, (sample, found) in enumerate(zip(dataset.samples, detections, strict=True)):
        overlaps, guessed = _overlaps(found, sample.boxes, sample.crowd), further[image]
        offered = (_overlaps(found, guessed.boxes, np.zeros(len(guessed), bool)) >= MATCH_IOU) * guessed.confidences
        matched_score: dict[int, float] = {}
        free = ~sample.crowd
        for (label, score, box), row, chances in zip(found, overlaps, offered, strict=True):
            if label not in index_of or score < floor:
                continue
            index = index_of[label]
            own = sample.classes == index
            if (offers := row * (own & free)).max(initial=0) >= MATCH_IOU:
                free[offers.argmax()], matched_score[int(offers.argmax())] = False, score
                outcomes[index].matches.append(Match(score, image, box, True, True, None, False))
                continue
            known = (own.any() or index in sample.absent or not dataset.federated) and index not in sample.partial
            evaluated = bool(known and (row * (own & sample.crowd)).max(initial=0) < MATCH_IOU)
            others = row * (~own & ~sample.crowd)
            confused_with = int(sample.classes[others.argmax()]) if others.max(initial=0) >= MATCH_IOU else None
            mislocalised = bool((row * own).max(initial=0) >= _NEAR_IOU)
            chances = chances * (guessed.classes == index) * (not evaluated and confused_with is None)
            if chance := float(chances.max(initial=0)):
                offered[:, chances.argmax()] = 0
            outcomes[index].matches.append(
                Match(score, image, box, False, evaluated, confused_with, mislocalised, chance)
            )
        for number in np.flatnonzero(~sample.crowd).tolist():
            truth = GroundTruth(image, tuple(sample.boxes[number].tolist()), matched_score.get(number))
            outcomes[sample.classes[number]].ground_truth.append(truth)
    for one in outcomes:
        one.matches.sort(key=lambda match: -match.score)
    return outcomes


def _overlaps(found: Detections, boxes: NDArray[np.float64], crowd: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[N, G]: the IoU, or for a crowd the share of the detection that lies in it."""
    first, second = (np.hstack([one[:, :2], one[:, 2:] - one[:, :2]]) for one in (found.boxes, boxes))
    overlaps = mask.iou(first.astype(np.float64), second, crowd.astype(np.uint8))
    return np.asarray(overlaps, np.float64).reshape(len(first), len(second))
