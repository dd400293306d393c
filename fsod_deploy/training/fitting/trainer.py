"""One network, made ready for one dataset: it can be trained on any of the images, and can detect in any state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from PIL import ImageOps

from ...data import Dataset, Sample, read_image
from ...evaluation import diagnose, held_out_score
from ...models import Network, tensors_key
from ...prefetching import prefetch
from ...progress import track
from ...runs import FeatureCache, TorchDetector
from ...runtime import Decoding, Detections
from ..folds import MAX_HELD_OUT, held_out_images, outside, unlabelled_outside, unlabelled_shares
from ..labels import Labels
from ..masks import ClassMask
from ..settings import Recipe
from .augmentation import View, fixed_views, render
from .checkpoints import Checkpoints, stamp
from .comm import Comm
from .initialisation import Initialisation, choose_prompts
from .loop import Trained, train
from .losses import CachedLossComputer, LiveLossComputer, LossComputer
from .state import State, applied, unfreeze


@dataclass(frozen=True, eq=False)
class Trainer:
    recipe: Recipe
    start: Initialisation
    decoding: Decoding
    shots: Dataset
    pool: Dataset  # the shots, and then the unlabelled images
    folds: Sequence[Sequence[int]]  # of the shots, to hold out. There are none, or several.
    validation: Dataset | None
    comm: Comm
    checkpoints: Checkpoints

    @property
    def network(self) -> Network:
        return self.start.network

    @cached_property
    def surveyed(self) -> list[int]:
        return held_out_images(self.shots, self.recipe.seed)

    @cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(self.network, bf16=bool(self.recipe.bf16))

    @cached_property
    def _frozen(self) -> TorchDetector:
        """Cached features are only right while the trunk is as it started."""
        return TorchDetector(self.network, self.decoding, self.recipe.candidates, self._cache)

    @cached_property
    def _compute(self) -> LossComputer:
        if self.recipe.trains_trunk:
            return LiveLossComputer(self.network, self.pool, self.recipe)
        return CachedLossComputer(self.network, self.pool, self.recipe, self._cache, len(self.shots))

    def with_recipe(self, **changes: object) -> "Trainer":
        """For the same network."""
        other = replace(self, recipe=self.recipe.model_copy(update=changes))
        vars(other)["_cache"] = self._cache  # which takes a moment to name the trunk
        return other

    def proposal_recall(self, limit: int = MAX_HELD_OUT) -> float:
        images = self.shots.take(held_out_images(self.shots, self.recipe.seed, limit))
        return self.comm.on_main(lambda: diagnose(self._frozen, images, "Analysing images")[0].overall or 0)

    def settle(self) -> dict[str, str]:
        """What comes before any training: the prompts, which it returns, and the head's statistics."""
        scored_on = self.validation or self.shots.take(self.surveyed)
        prompts = choose_prompts(
            self.start, self.shots.names, lambda: held_out_score(scored_on, self.detect_frozen(scored_on.samples))
        )
        with torch.no_grad():
            self.network.head.calibrate(
                self._frozen.features(self.shots.samples[image].path)[0] for image in self.surveyed
            )
        if margins := self.network.head.margins:
            margins.set_counts(self.shots.box_counts())
        unfreeze(self.network, self.recipe.parts)
        return prompts

    def fit(
        self,
        labels: Labels,
        held_out: Sequence[int],
        *,
        steps: int,
        stops: Collection[int],
        title: str,
        shares: Sequence[int] | None = None,
    ) -> Trained:
        """On the shots but for `held_out` and its copies, and on the unlabelled images in which something was found.

        Those may be limited to the `shares` of some folds. A frozen trunk's fold takes its own, and as often as it has
        folds to learn from, so that drawn and found boxes are mixed as they are in the training on everything.
        """
        masks, shots = labels.masks(), len(self.shots)
        further = unlabelled_outside(labels.dataset, shots, held_out, self.validation)
        further = [image for image in further if len(masks[image].found)]
        if shares is None and held_out in self.folds and not self.recipe.trains_trunk:
            shares = [self.folds.index(held_out)] * (len(self.folds) - 1)
        if shares is not None:
            every = unlabelled_shares(labels.dataset, shots, len(self.folds))
            further = [image for number in shares for image in further if image in every[number]]
        return self.fit_masks(masks, outside(self.shots, held_out) + further, steps=steps, stops=stops, title=title)

    def fit_masks(
        self, masks: Sequence[ClassMask], images: Sequence[int], *, steps: int, stops: Collection[int], title: str
    ) -> Trained:
        return train(
            self._compute,
            masks,
            images,
            steps=steps,
            stops=stops,
            title=title,
            checkpoints=self.checkpoints,
            comm=self.comm,
        )

    def detect(self, state: State, samples: Sequence[Sample]) -> list[Detections]:
        """At threshold 0."""
        with applied(self.network, state):
            if not self.recipe.trains_trunk:
                return self.detect_frozen(samples)
            return self.detect_live(samples)

    def detect_live(self, samples: Sequence[Sample], *, hflip: bool = False) -> list[Detections]:
        """Through the trunk as it is now."""
        detector = TorchDetector(self.network, self.decoding, self.recipe.candidates)
        detector.precision = "bf16" if self.recipe.bf16 and detector.device == "cpu" else "fp32"
        values = (tensor for tensor in self.network.state_dict().values() if tensor.is_floating_point())  # no counters
        identity = self.network.spec, self.network.canvas, tensors_key(values), self.decoding
        one, title = partial(self._remembered, detector, identity, hflip), "Detecting" + " in mirror images" * hflip
        return self.comm.map(lambda own: list(map(one, track(own, title))), samples)

    def detect_frozen(self, samples: Sequence[Sample], title: str | None = None) -> list[Detections]:
        return self.comm.map(
            lambda own: [self._frozen.predict(one.path, 0) for one in (track(own, title) if title else own)], samples
        )

    def _remembered(self, detector: TorchDetector, identity: object, hflip: bool, sample: Sample) -> Detections:
        def work() -> list[torch.Tensor]:
            image = ImageOps.mirror(read_image(sample.path, levels=levels)[0]) if hflip else sample.path
            found = detector.predict(image, 0)
            return list(map(torch.from_numpy, (found.boxes, found.scores, found.classes)))

        levels = self.network.canvas.levels
        key = identity, detector.candidates, detector.precision, hflip, levels, stamp(sample)
        boxes, scores, classes = (tensor.numpy() for tensor in self.checkpoints.remembered(key, work))
        return self.decoding.detections(boxes, scores, classes)

    def cache_views(self) -> None:
        """Compute a frozen trunk's features of the shots' further views now, under a progress bar."""
        samples = self.shots.samples
        views = [view for image in self.surveyed for view in fixed_views(image, samples[image], self.recipe)[1:]]
        self.comm.map(partial(self._cache_all, "Analysing augmented images"), views)

    def cache_images(self, images: Sequence[int], title: str) -> None:
        self.comm.map(partial(self._cache_all, title), list(map(View, images)))

    def _cache_all(self, title: str, views: Sequence[View]) -> list[View]:
        rendered = prefetch(lambda view: render(view, self.pool.samples[view.image], self.network.canvas), views)
        for prepared in track(rendered, title, len(views)) if views else ():
            self._cache.features(prepared)
        return list(views)
