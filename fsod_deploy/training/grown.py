"""What a run that gained classes stores: the earlier run's decoding, figures and labels, with those of the new ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..data import Dataset, combine, listed, shared_images
from ..evaluation import FoundBoxes, Measured, read_history, unmeasured
from ..runs import AddedHead, read_manifest
from ..runtime import Decoding
from .growth import Growth
from .overlapping import overlapping_classes

_CANDIDATES_PER_CLASS, _LEAST_CANDIDATES, _MOST_CANDIDATES = 150, 300, 1024
_TOP_K = 3840  # TensorRT's stops there


def added_head(growth: Growth) -> AddedHead:
    count = len(growth.added)
    return AddedHead(
        classes=count, candidates=min(max(_CANDIDATES_PER_CLASS * count, _LEAST_CANDIDATES), _MOST_CANDIDATES)
    )


def with_room(limit: int, growth: Growth) -> int:
    """A limit that all classes share grows by all that the new head can give, so the kept classes lose no place."""
    return min(limit + added_head(growth).candidates, _TOP_K)


def grown_decoding(decoding: Decoding, growth: Growth, shots: Dataset) -> Decoding:
    """The kept classes' boxes in the images of `shots` serve one end: to show an object that has a new class too."""
    earlier, given = read_manifest(growth.run).decoding, growth.given
    shown = overlapping_classes(replace(given, samples=tuple(shared_images(given, shots.samples))), decoding.nms_iou)
    pairs = (sorted(decoding.classes.index(given.names[index]) for index in pair) for pair in shown)
    across = {(first, second) for first, second in pairs if first < len(growth.kept) <= second}
    return replace(
        decoding,
        thresholds=earlier.thresholds + decoding.thresholds[len(growth.kept) :],
        max_detections=with_room(decoding.max_detections, growth),
        overlapping=tuple(sorted({*decoding.overlapping, *across})),
    )


def of_added(measured: Measured, growth: Growth) -> Measured:
    def own(found: FoundBoxes) -> FoundBoxes:
        found = found[found.classes >= len(growth.kept)]
        return replace(found, classes=found.classes - len(growth.kept))

    estimate = measured.estimate and replace(measured.estimate, found=list(map(own, measured.estimate.found)))
    return replace(measured, dataset=growth.only_added(measured.dataset), estimate=estimate)


def kept_figures(metrics: Mapping[str, Any], growth: Growth) -> dict[str, Any]:
    earlier = read_history(growth.run).metrics.get("expected") or unmeasured(growth.kept).ranges
    note = (
        f" The kept classes' thresholds and ranges are those of {growth.run.name}, from before {listed(growth.added)} "
        "competed for their objects. `fsod-deploy calibrate` measures all classes together."
    )
    return {
        "added_classes": growth.added,
        "expected": metrics["expected"] | earlier,
        "expected_basis": metrics["expected_basis"] + note,
    }


def with_earlier_labels(shots: Dataset, growth: Growth) -> Dataset:
    """So that `evaluate` and `calibrate` still know every image that was trained on. Those need not exist."""
    whole = combine([shots, read_history(growth.run).shots])
    return replace(whole, source=shots.source, former=shots.former)
