"""From a batch of views to its losses: through cached features, or through the trunk when that is trained."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..data import Dataset, Size
from ..models import Features, Loss, Network, Target
from ..runs import FeatureCache, trunk_inputs
from ..runtime import Prepared
from .augmentation import View, crop_canvas, fixed_views, random_view, render, target_in
from .negatives.masks import ClassMask, FederatedDraw, image_counts
from .recipe import Recipe

# Prepared views stay in memory up to this size. The rest are prepared again from the feature cache.
_MEMORY_BYTES = 1_000_000_000


class Batch(NamedTuple):
    views: Sequence[View]
    images: list[Prepared]  # only where the trunk runs at every step
    random: np.random.Generator


class LossComputer(ABC):
    """`evidence` has one entry per image, and may be replaced between trainings."""

    evidence: Sequence[ClassMask]

    def __init__(self, network: Network, dataset: Dataset, recipe: Recipe) -> None:
        self.network = network
        self.dataset = dataset
        self.recipe = recipe
        self.device = next(network.parameters()).device
        self._draw = None
        if recipe.negatives in ("fed", "inverse-fed"):
            self._draw = FederatedDraw(image_counts(dataset), recipe.subset_size, recipe.negatives == "inverse-fed")

    @abstractmethod
    def views(self, image: int) -> list[View]:
        """What one epoch shows of an image."""

    def load(self, views: Sequence[View], random: np.random.Generator) -> Batch:
        """A step's work that needs no network, for another thread. All of a step's randomness comes from `random`."""
        return Batch(views, [], random)

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Loss]:
        """One step's named losses."""

    def _target(self, view: View, size: Size, random: np.random.Generator | None = None) -> Target:
        sample, evidence = self.dataset.samples[view.image], self.evidence[view.image]
        if self._draw and random:
            evidence = replace(evidence, negatives=evidence.negatives | self._draw(sample, random))
        return target_in(view, sample, evidence, size).to(self.device)

    def _head_losses(
        self, examples: Sequence[Features], targets: Sequence[Target], random: np.random.Generator
    ) -> dict[str, Loss]:
        generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        return self.network.head.losses(examples, targets, [generator] * len(targets))


class CachedLossComputer(LossComputer):
    def __init__(self, network: Network, dataset: Dataset, recipe: Recipe, cache: FeatureCache) -> None:
        super().__init__(network, dataset, recipe)
        self._cache = cache
        self._kept: dict[View, tuple[Features, Size]] = {}
        self._room = _MEMORY_BYTES

    def views(self, image: int) -> list[View]:
        return fixed_views(image, self.dataset.samples[image], self.recipe)

    def losses(self, batch: Batch) -> dict[str, Loss]:
        views, _, random = batch
        examples, sizes = zip(*map(self._prepared, views), strict=True)
        targets = [self._target(view, size, random) for view, size in zip(views, sizes, strict=True)]
        return self._head_losses(examples, targets, random)

    def _prepared(self, view: View) -> tuple[Features, Size]:
        if view in self._kept:
            return self._kept[view]
        image = render(view, self.dataset.samples[view.image], self.network.canvas)
        with torch.no_grad():
            example = self.network.head.prepare(self._cache.features(image), self._target(view, image.size))
        self._room -= sum(tensor.nbytes for tensor in example.values())
        if self._room >= 0:
            self._kept[view] = example, image.size
        return example, image.size


class LiveLossComputer(LossComputer):
    def views(self, image: int) -> list[View]:
        return [View(image)]

    def load(self, views: Sequence[View], random: np.random.Generator) -> Batch:
        network, samples = self.network, self.dataset.samples
        views = [random_view(view.image, samples[view.image], self.recipe, network.canvas, random) for view in views]
        canvas = crop_canvas(self.recipe, network.canvas)
        return Batch(views, [render(view, samples[view.image], canvas) for view in views], random)

    def losses(self, batch: Batch) -> dict[str, Loss]:
        network, (views, images, random) = self.network, batch
        targets = [self._target(view, image.size, random) for view, image in zip(views, images, strict=True)]
        features = network.trunk.training_features(*trunk_inputs(images, self.device))
        rows = {name: tensor.split(1) for name, tensor in features.items()}
        examples = [
            network.head.prepare({name: pieces[row] for name, pieces in rows.items()}, target)
            for row, target in enumerate(targets)
        ]
        return network.trunk.losses(features, targets) | self._head_losses(examples, targets, random)
