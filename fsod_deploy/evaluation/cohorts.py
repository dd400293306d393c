"""Groups of classes that are reported together."""

from collections.abc import Sequence

import numpy as np

from ..data import Dataset, class_indices


def cohorts_of(dataset: Dataset, novel: Sequence[str] = ()) -> dict[str, list[str]]:
    """The class names of every cohort that applies to `dataset`."""
    cohorts = _by_count(dataset)
    if any(category.frequency for category in dataset.categories):
        for title in ("frequent", "common", "rare"):
            cohorts[title] = [category.name for category in dataset.categories if category.frequency == title[0]]
    if novel:
        chosen = set(class_indices(dataset, novel))
        cohorts["base"] = [name for index, name in enumerate(dataset.names) if index not in chosen]
        cohorts["novel"] = [name for index, name in enumerate(dataset.names) if index in chosen]
    return cohorts


def _by_count(dataset: Dataset) -> dict[str, list[str]]:
    """Thirds of the classes by their number of boxes, in the full data where that is recorded. Ties stay together."""
    recorded = [category.box_count for category in dataset.categories]
    counts = np.array(dataset.box_counts() if None in recorded else recorded)
    ranked = np.sort(counts[counts > 0])
    if len(ranked) < 3 or ranked[0] == ranked[-1]:
        return {}
    twice_rank = np.searchsorted(ranked, counts, "left") + np.searchsorted(ranked, counts, "right")
    thirds = 3 * twice_rank // (2 * len(ranked))
    names = dataset.names
    return {
        title: [names[index] for index in np.flatnonzero((thirds == third) & (counts > 0))]
        for third, title in ((2, "many"), (1, "medium"), (0, "few"))
    }
