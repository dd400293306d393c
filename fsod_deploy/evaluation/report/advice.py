"""What to label next: the weakest classes' most frequent errors, and only remedies that a benchmark has measured."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...data import Dataset
from ..matching import GroundTruth
from .figures import ClassFigures

_MOST = 8
_ENOUGH_SHOTS = 30  # the most whose gain has been measured
_SMALL = 1 / 24  # of the image's longer side: one patch of OWL-ViT B/32


class Advice(NamedTuple):
    name: str
    text: str


def advice_for(
    classes: Sequence[ClassFigures], dataset: Dataset, shots: Mapping[str, int], source: str
) -> list[Advice]:
    """`shots` has the boxes that each class was trained on, where that is known. `source` is as in `Measured`."""
    advice = []
    for one in sorted(classes, key=lambda one: -1 if one.ap is None else one.ap):
        count = shots.get(one.name, _ENOUGH_SHOTS)
        few = f" It was trained on {count} {'box' if count == 1 else 'boxes'}: bring that to {_ENOUGH_SHOTS}."
        text = _errors(one, classes, dataset) if one.outcomes.ground_truth else _unmeasured(shots.get(one.name), source)
        if text:
            advice.append(Advice(one.name, text + few * (count < _ENOUGH_SHOTS)))
    return advice[:_MOST]


def _unmeasured(boxes: int | None, source: str) -> str:
    if boxes and source in ("cross-validation", "held-out"):
        lie = "Its box lies" if boxes == 1 else f"Its {boxes} boxes lie"
        return f"{lie} in too few images to hold some out, so it could not be measured. Label it in more images."
    return "The images that were scored have no box of it, so it could not be measured. Label it in several images."


def _errors(one: ClassFigures, classes: Sequence[ClassFigures], dataset: Dataset) -> str | None:
    def is_small(truth: GroundTruth) -> bool:
        (x1, y1, x2, y2), sample = truth.box, dataset.samples[truth.image]
        return (x2 - x1) * (y2 - y1) < (_SMALL * max(sample.width, sample.height)) ** 2

    confusions = Counter(match.confused_with for match in one.false_positives if match.confused_with is not None)
    other, confused = next(((classes[index].name, count) for index, count in confusions.most_common(1)), ("", 0))
    loose = sum(match.mislocalised and match.confused_with is None for match in one.false_positives)
    stray = len(one.false_positives) - loose - confusions.total()
    misses, small = len(one.false_negatives), sum(map(is_small, one.false_negatives))
    missed, alarms = f"of {len(one.outcomes.ground_truth)}", f"of {len(one.false_positives)}"
    kinds = [
        (misses - small, f"Missed: {misses} {missed}."),
        (small, f"Missed and very small: {small} {missed}. Fine-tune with --config accurate, which can look closer."),
        (confused, f"False alarms on “{other}”: {confused} {alarms}."),
        (loose, f"False alarms that repeat a labelled box or fit it badly: {loose} {alarms}."),
        (stray, f"False alarms where nothing is labelled: {stray} {alarms}."),
    ]
    count, text = max(kinds, key=lambda pair: pair[0])
    return text if count else None
