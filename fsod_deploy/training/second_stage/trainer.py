"""One second stage for each fold, trained without it. The mean of their weights is the one that has seen every shot.

That mean (Wortsman et al., 2022) costs no further training, and each fold's stage gives answers that can be trusted
to tell how good it is.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from ...data import Dataset, Sample
from ...models import CropPredictions, SecondStage, mixed_precision, repeatable, tensors_key
from ...prefetching import prefetch
from ...progress import track
from ...runtime import Canvas, Detections
from ..fitting.checkpoints import Checkpoints, stamp
from ..fitting.colours import jitter_colours
from ..fitting.loop import announce_precision
from ..fitting.optimisers import schedule
from ..fitting.state import State
from ..folds import outside, unlabelled_outside, unlabelled_shares
from .cropping import Cropper
from .examples import Batch, CropSampler, CropTargets
from .logistic import fit_linear, principal_axes

BATCH = 16
_RATES = {"blocks": 1e-4, "classifier": 1e-2, "regressor": 3e-4}
_STEPS, _LAST_STEPS, _DETECTOR_STEPS = 50, 110, 200  # of each fold
_WARM_UP = 8
_COLOURS = 1.3
# The linear layers are first fitted to the frozen features of this many crops for each drawn box, within these ends.
_START_CROPS, _FEWEST, _MOST = 3, 64, 4096
_L2, _RIDGE = 0.05, 3.0
_PRIOR_LOGIT = -3.0


@dataclass
class SecondStageTrainer:
    """Each `fit` goes on from the last."""

    load: Callable[[], SecondStage]  # only called if it is needed
    shots: Dataset
    folds: Sequence[Sequence[int]]
    validation: Dataset | None
    checkpoints: Checkpoints
    seed: int
    hflip: bool
    bf16: bool
    states: list[State] = field(default_factory=list)  # by fold
    rounds_left: int = 2  # of label completion, in which it still trains. Later ones cost more than a student's steps.

    @cached_property
    def stage(self) -> SecondStage:
        stage = self.load()
        announce_precision(stage.grid.device, self.bf16)
        return stage

    def state(self) -> State:
        """Of the stage that has seen every shot."""
        return {name: torch.stack([state[name] for state in self.states]).mean(dim=0) for name in self.states[0]}

    def fit(
        self, dataset: Dataset, detections: dict[int, Detections], canvas: Canvas, most: int, *, last: bool = False
    ) -> None:
        """`dataset` holds the shots and then the unlabelled images, and the `detections` are in some of them.

        The steps shrink with those of a detector that takes `most`. The `last` training is of the stage that is served.
        After one, label completion needs no further training.
        """
        if not (last or self.rounds_left):
            return
        self.rounds_left = 0 if last else self.rounds_left - 1
        steps = _STEPS if not last else _LAST_STEPS + _STEPS * (not self.states)
        steps = math.ceil(steps * min(most / _DETECTOR_STEPS, 1))
        sampler, crop = CropSampler(dataset, detections, hflip=self.hflip), Cropper(self.stage, dataset.samples, canvas)
        images = list(self._training_images(dataset)) or [list(range(len(dataset)))]
        labels = [array for one in dataset.samples for array in (one.boxes, one.classes, *vars(one.found).values())]
        labels += [found.boxes for found in detections.values()]
        files = list(map(stamp, dataset.samples))
        key = self.stage.encoder_key, tensors_key(map(torch.tensor, labels)), files, canvas, self.seed, self.hflip
        starts = self.states or self.checkpoints.remembered((key, images), partial(self._start, sampler, crop, images))
        self.states = [
            self.checkpoints.remembered(
                (key, some, steps, self.bf16, tensors_key(start.values())),
                partial(self._train, start, sampler, crop, some, steps, number),
            )
            for number, (start, some) in enumerate(zip(starts, images, strict=True), 1)
        ]

    @torch.no_grad()
    def predict(
        self,
        samples: Sequence[Sample],
        images: Tensor,
        boxes: Tensor,
        canvas: Canvas,
        folds: Sequence[Sequence[int]] = (),
    ) -> CropPredictions:
        """On the CPU, for `boxes` [N, 4] in the `samples` at the positions `images` [N].

        `folds` lists, for the first few folds, the images that are answered by the stage without that fold.
        """
        tensors = images, boxes, *(tensor for state in self.states for tensor in state.values())
        key = self.stage.encoder_key, tensors_key(tensors), list(map(stamp, samples)), canvas, folds, self.bf16
        work = partial(self._predict, Cropper(self.stage, samples, canvas), images, boxes, folds)
        return CropPredictions(*self.checkpoints.remembered(key, work))

    def _training_images(self, dataset: Dataset) -> Iterator[list[int]]:
        """Of each fold's stage."""
        shots = len(self.shots)
        for fold, share in zip(self.folds, unlabelled_shares(dataset, shots, len(self.folds)), strict=True):
            further = unlabelled_outside(dataset, shots, fold, self.validation)
            yield outside(self.shots, fold) + [image for image in further if image in share]

    def _predict(self, crop: Cropper, images: Tensor, boxes: Tensor, folds: Sequence[Sequence[int]]) -> list[Tensor]:
        left = torch.ones(len(boxes), dtype=torch.bool)
        batches: list[tuple[State | None, Tensor]] = []  # each with the state to change to
        for fold, weights in (*zip(folds, self.states, strict=False), (None, self.state())):
            own = left if fold is None else torch.isin(images, torch.tensor(fold))
            left = left & ~own
            pieces = torch.nonzero(own)[:, 0].split(BATCH) if own.any() else ()
            batches += [(None if number else weights, rows) for number, rows in enumerate(pieces)]
        logits, deltas = torch.zeros(len(boxes), len(self.shots.names)), torch.zeros(len(boxes), 4)
        loaded = prefetch(lambda batch: (*batch, crop(images[batch[1]], boxes[batch[1]])), batches)
        for state, rows, crops in track(loaded, "Checking boxes", len(batches)):
            self.stage.load_state_dict(state or {}, strict=False)
            with self._precision():
                logits[rows], deltas[rows] = (one.cpu() for one in self.stage(crops))
        return [logits, deltas]

    def _precision(self) -> torch.autocast:
        return mixed_precision(self.stage.grid.device, self.bf16)

    def _trained(self) -> State:
        trained = {parameter for part in self.stage.parts().values() for parameter in part}
        return {name: one.detach().cpu().clone() for name, one in self.stage.named_parameters() if one in trained}

    def _start(self, sampler: CropSampler, crop: Cropper, images: Sequence[Sequence[int]]) -> list[State]:
        """Fine-tuning keeps more of good features if the layers on them already fit (Kumar et al., 2022)."""
        count = int(np.clip(_START_CROPS * sum(self.shots.box_counts()), _FEWEST, _MOST))
        batch = sampler(count, sorted(set().union(*images)), np.random.default_rng(self.seed))
        order = torch.tensor(batch.images).argsort(stable=True)
        with torch.no_grad(), self._precision():
            parts = [
                self.stage.features(crop(batch.images[rows.numpy()], batch.boxes[rows]))
                for rows in track(order.split(BATCH), "Preparing the second stage")
            ]
        whole, edges = (torch.cat(part).cpu()[order.argsort()] for part in zip(*parts, strict=True))
        seen = (torch.tensor(np.isin(batch.images, some)) for some in images)
        fitted = (_linear_layers(whole, edges, batch.targets, rows) for rows in seen)
        return [self._trained() | layers for layers in fitted]

    def _train(
        self, start: State, sampler: CropSampler, crop: Cropper, images: Sequence[int], steps: int, number: int
    ) -> State:
        """A training that diverges leaves the state that it started from."""
        stage, device = self.stage, self.stage.grid.device
        stage.load_state_dict(start, strict=False)
        groups = [{"params": part, "lr": _RATES[name]} for name, part in stage.parts().items()]
        parameters = nn.ParameterList([one for part in stage.parts().values() for one in part]).requires_grad_(True)
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step, steps, _WARM_UP))
        scaler = torch.GradScaler(device.type, init_scale=2.0**10, enabled=device.type == "cuda")

        def load(step: int) -> tuple[Batch, Tensor]:
            random = np.random.default_rng([self.seed, number, steps, step])
            batch, seeds = sampler(BATCH, images, random), random.integers(2**63, size=BATCH).tolist()
            return batch, jitter_colours(crop(batch.images, batch.boxes), _COLOURS, seeds)

        title = "Training the second stage" + f", fold {number} of {len(self.folds)}" * bool(self.folds)
        with repeatable(device):
            for batch, crops in track(prefetch(load, range(steps)), title, steps):
                with self._precision():
                    predicted = stage(crops)
                scaler.scale(batch.targets.to(device).loss(predicted)).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parameters, 1.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
        parameters.requires_grad_(False)
        return self._trained() if all(one.isfinite().all() for one in parameters) else start


def _linear_layers(whole: Tensor, edges: Tensor, targets: CropTargets, rows: Tensor) -> State:
    """From the `rows` of frozen features. All rows give the whitening, so that the folds' layers can be averaged."""
    centre, whitening = principal_axes(whole)
    whitening = whitening / ((whole - centre) @ whitening).norm(dim=1).mean().clamp(min=1e-6)
    own = CropTargets(*(one[rows] for one in targets))
    fitted = fit_linear(
        (whole[rows] - centre) @ whitening, own.scores.shape[1], lambda logits: own.loss_cls(logits + _PRIOR_LOGIT), _L2
    )
    weight = fitted.weight @ whitening.T

    sides, deltas = edges[rows][own.refined > 0].flatten(0, 1), own.deltas[own.refined > 0].flatten()
    middle = edges.mean(dim=(0, 1))
    gram = (sides - middle).T @ (sides - middle) + _RIDGE * (edges - middle).square().sum(dim=2).mean() * torch.eye(
        len(middle)
    )
    slope = torch.linalg.lstsq(gram, (sides - middle).T @ deltas[:, None]).solution.T
    return {
        "classifier.weight": weight,
        "classifier.bias": fitted.bias + _PRIOR_LOGIT - weight @ centre,
        "regressor.weight": slope,
        "regressor.bias": -slope @ middle,
    }
