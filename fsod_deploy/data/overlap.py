"""Images that two datasets have in common, such as training and test data."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import FsodError
from ..progress import log
from .dataset import Dataset
from .problems import listed
from .sample import Sample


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
