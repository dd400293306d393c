"""Which images are held out together, so that no training has seen what it is scored on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from ..data import Dataset, copy_groups, near_copies, shows_again

MAX_HELD_OUT = 300


def held_out_images(dataset: Dataset, seed: int, limit: int = MAX_HELD_OUT) -> list[int]:
    """The images on which candidates are scored: all of them, or a random `limit` with boxes first."""
    order = np.random.default_rng(seed).permutation(len(dataset.samples)).tolist()
    return sorted(sorted(order, key=lambda image: dataset.samples[image].crowd.all())[:limit])


def deal_folds(dataset: Dataset, images: Sequence[int], count: int) -> list[list[int]]:
    """Deal the images, each with its near copies, rarest class first, so that every fold gets a share of each class.

    A fold that would leave no image to train on is left out.
    """
    totals = np.array(dataset.box_counts())

    def rarest(scene: Sequence[int]) -> tuple[int, int]:
        classes = (index for image in scene for index in dataset.samples[image].classes)
        return min(((totals[index], index) for index in classes), default=(0, 0))

    scenes = _scenes(dataset.take(images), math.ceil(len(images) / max(count, 1)))
    order = sorted(([images[row] for row in scene] for scene in scenes), key=rarest)
    folds: list[list[int]] = [[] for _ in range(min(count, len(order)))]
    for scene in order if folds else ():
        min(folds, key=len).extend(scene)
    return [sorted(fold) for fold in folds if outside(dataset, fold)]


def _scenes(dataset: Dataset, most: int) -> list[list[int]]:
    """Images that are linked by likeness. A chain of frames is cut into stretches of about `most`, with few borders."""
    groups = copy_groups(dataset)
    members = np.array([np.isin(range(len(dataset)), group) for group in groups], np.float32).reshape(-1, len(dataset))
    links = csr_matrix(members @ _copies_of(dataset, range(len(dataset))) @ members.T)
    _, chains = connected_components(links, directed=False)
    stretches: dict[int, list[list[int]]] = {}
    for number in reverse_cuthill_mckee(links):
        own = stretches.setdefault(chains[number], [[]])
        if len(own[-1]) >= most:
            own.append([])
        own[-1] += groups[number]
    return sorted(chain.from_iterable(stretches.values()), key=min)


def _copies_of(dataset: Dataset, images: Sequence[int]) -> NDArray[np.bool_]:
    """[len(images), len(dataset)]. Two slices of one image are no copies of each other."""
    wholes = np.array([id(sample.whole or sample) for sample in dataset.samples])
    return near_copies(dataset.take(images), dataset) & (wholes[list(images), None] != wholes)


def outside(dataset: Dataset, fold: Sequence[int]) -> list[int]:
    """The images that may be trained on while `fold` is held out: neither its own nor near copies of them."""
    barred = _copies_of(dataset, fold).any(axis=0)
    barred[list(fold)] = True
    return np.flatnonzero(~barred).tolist()


def unlabelled_shares(pool: Dataset, shots: int, folds: int) -> list[range]:
    """For each fold, the images after the first `shots` of `pool` that are labelled without the fold's help.

    Any other found box was chosen for being like the drawn ones, the fold's among them. A head that learns from such
    boxes gains up to 20 AP on the fold, and next to nothing on new images.
    """
    return [range(shots + number, len(pool), folds) for number in range(folds)]


def unlabelled_outside(pool: Dataset, shots: int, fold: Sequence[int], validation: Dataset | None) -> list[int]:
    """The images after the first `shots` of `pool` that show none of the fold's or the validation images again."""
    held_out = replace(pool, samples=(*pool.take(fold).samples, *(validation.samples if validation else ())))
    again = shows_again(pool.take(range(shots, len(pool))), held_out)
    return (shots + np.flatnonzero(~again)).tolist()


def held_out_labels(dataset: Dataset, folds: Sequence[Sequence[int]]) -> Dataset:
    """The folds' images in order. A class whose boxes are all in one fold is not scored, as its boxes become
    crowds: that fold's training has none of them, so it says nothing about a training that has."""
    samples = []
    for fold in folds:
        rest = dataset.take(outside(dataset, fold))
        unlearned = [index for index, boxes in enumerate(rest.box_counts()) if not boxes]
        for sample in dataset.take(fold).samples:
            samples.append(replace(sample, crowd=sample.crowd | np.isin(sample.classes, unlearned)))
    return replace(dataset, samples=tuple(samples))
