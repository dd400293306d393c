"""Images that appear more than once, found by their content."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import FsodError
from ...progress import log
from ..dataset import Dataset, Sample, joined
from ..problems import Problems, listed

_SAME_BOX = 1.0  # pixels


def merge_copies(dataset: Dataset, problems: Problems) -> Dataset:
    """One sample per image, with the boxes of all its copies. Copies that disagree on a class stay apart."""
    groups: dict[object, list[Sample]] = {}
    for sample in dataset.samples:
        groups.setdefault(sample.digest or sample.path, []).append(sample)
    if len(groups) == len(dataset.samples):
        return dataset

    samples, aliases = [], set()
    for group in groups.values():
        first, *others = sorted(group, key=lambda sample: sample.sort_key)
        merged, apart = first, []
        for other in others:
            same = f"{_title(first)} and {_title(other)} are the same image"
            if disputed := _disputed(merged, other):
                apart.append(other)
                problems.warn(
                    "disagreeing copies",
                    f"{same}, but disagree on {listed([dataset.names[index] for index in disputed])}. They count as "
                    "two images. Put all its boxes on one, and remove the other.",
                )
            else:
                merged = joined([merged, other.with_rows(~np.isin(other.classes, merged.classes))])
                aliases.add(str(other.id))
                problems.warn("copies", f"{same}, so they are merged, with the boxes of both.")
        samples += [merged, *apart]
    return replace(dataset, samples=tuple(samples), merged_ids=frozenset(aliases))


def shared_images(dataset: Dataset, others: Sequence[Sample]) -> list[Sample]:
    """The samples of `dataset` whose images are among `others`."""
    seen = {sample.digest or sample.path.resolve() for sample in others}
    return [sample for sample in dataset.samples if (sample.digest or sample.path.resolve()) in seen]


def count_seen(scored: Dataset, trained: Dataset, by: object) -> int:
    """How many of the scored images were also trained on. Any is a warning."""
    if shared := shared_images(scored, trained.samples):
        names = listed([sample.path.name for sample in shared], 3)
        log.warning(
            f"{len(shared):,} of the {len(scored.samples):,} images of {scored.source} are training images of "
            f"{by} ({names}), so AP on them is too hopeful."
        )
    return len(shared)


def without_trained(validation: Dataset, training: Dataset) -> Dataset:
    shared = shared_images(validation, training.samples)
    if len(shared) == len(validation.samples):
        raise FsodError(f"Every image of {validation.source} is also trained on. Give other images to --val.")
    if shared:
        log.warning(
            "%d images of %s are also trained on, so they are left out of validation: %s.",
            len(shared),
            validation.source,
            listed([sample.path.name for sample in shared], 3),
        )
    left_out = set(shared)
    return replace(validation, samples=tuple(sample for sample in validation.samples if sample not in left_out))


def _title(sample: Sample) -> str:
    return sample.path.name if sample.path.stem in str(sample.id) else f"{sample.path.name} (image {sample.id})"


def _disputed(first: Sample, second: Sample) -> list[int]:
    """The classes that one copy boxes, and the other boxes in another way or declares absent."""
    mine, theirs = set(first.classes.tolist()), set(second.classes.tolist())
    disputed = (mine & second.absent) | (theirs & first.absent)
    for index in mine & theirs:
        some, others = first.boxes[first.classes == index], second.boxes[second.classes == index]
        if len(some) != len(others) or not np.allclose(np.sort(some, 0), np.sort(others, 0), 0, _SAME_BOX):
            disputed.add(index)
    return sorted(disputed)
