"""What every part of one fine-tuning shares: the job, its processes and device, and the helper models."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import monotonic

import torch

from ..data import Dataset
from ..models import DINOV2, SecondStage, has_bf16
from ..progress import log
from ..runs import is_run
from ..runtime import Decoding
from .fitting.augmentation import with_fitting_crop
from .fitting.checkpoints import Checkpoints
from .fitting.comm import Comm
from .fitting.initialisation import starting_network
from .fitting.trainer import Trainer
from .folds import deal_folds, held_out_images, held_out_labels
from .planning.job import Job
from .planning.sizes import survey_of_labels
from .second_stage.trainer import SecondStageTrainer
from .settings import Recipe
from .teaching.completion import Completer
from .teaching.outside import Outside, outside_teachers

FOLDS = 3


@dataclass(frozen=True, eq=False)
class Context:
    job: Job
    comm: Comm
    device: torch.device
    began: float = field(default_factory=monotonic)

    @cached_property
    def shots(self) -> Dataset:
        """Only `naive` vouches for a plain file. Otherwise an image is scored on its labelled and declared classes."""
        return replace(self.job.shots, federated=self.job.shots.federated or self.job.recipe.negatives != "naive")

    @cached_property
    def pool(self) -> Dataset:
        return replace(self.shots, samples=(*self.shots.samples, *self.job.unlabelled))

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.job.out)

    @cached_property
    def outside_teachers(self) -> Outside:
        return outside_teachers(self.job.recipe, self.pool, str(self.device), self.job.open_teacher, self.checkpoints)

    @cached_property
    def encoder_folder(self) -> str | None:
        given = self.job.recipe.crop_encoder
        return given and str(Path(given).expanduser().absolute())

    @cached_property
    def folds(self) -> list[list[int]]:
        """Those that everything holds out. Without two, nothing can be."""
        if not (recipe := self.job.recipe).steps:
            return []
        folds = deal_folds(self.shots, held_out_images(self.shots, recipe.seed), recipe.folds or FOLDS)
        return folds if len(folds) > 1 and any(held_out_labels(self.shots, folds).box_counts()) else []

    @property
    def can_judge(self) -> bool:
        """Whether held-out images are new to a model that learns objects by heart. Pasted crops are in every fold."""
        return bool(self.job.validation or (self.folds and not self.job.pasted))

    @cached_property
    def second_stage(self) -> SecondStageTrainer:
        """Only the main process trains it."""
        recipe = self.job.recipe
        without = "--negatives pseudo" + " and the recipe key `second_look: 0`" * bool(recipe.second_look)
        remedy = f"Pass a copy of {DINOV2.name} with --crop-encoder FOLDER, or do without it: {without}."
        return SecondStageTrainer(
            lambda: SecondStage(len(self.shots.names), self.encoder_folder, remedy).to(self.device),
            self.shots,
            self.folds,
            self.job.validation,
            self.checkpoints,
            recipe.seed,
            recipe.hflip,
            bf16=has_bf16(self.device) and recipe.bf16 is not False,
        )

    @property
    def completer(self) -> Completer:
        return Completer(self.second_stage, self.outside_teachers)

    def trainer(self, recipe: Recipe) -> Trainer:
        """A new network, as that recipe starts it."""
        log.info("Loading %s on the %s.", recipe.model, "GPU" if self.device.type == "cuda" else "CPU")
        if recipe.steps and not (recipe.family.pretrained or is_run(Path(recipe.weights or ""))):
            recipe = recipe.over(recipe.family.plan(survey_of_labels(recipe, self.shots)).settings)
        start, names = starting_network(recipe, self.shots, self.device, self.job.growth), self.shots.names
        start.network.canvas = replace(start.network.canvas, levels=self.job.levels)
        if recipe.steps:
            recipe = with_fitting_crop(recipe, self.shots.samples, start.network.canvas, gpu=self.device.type == "cuda")
        recipe = recipe.over({"bf16": (recipe.adapts or not recipe.family.pretrained) and has_bf16(self.device)})
        earlier = start.thresholds if recipe.threshold is None else {}
        thresholds = tuple(earlier.get(name, recipe.default_threshold) for name in names)
        overlapping = tuple(sorted({*self.shots.overlapping_classes(recipe.nms_iou), *start.overlapping}))
        decoding = Decoding(
            names,
            thresholds,
            start.network.score_floor,
            recipe.nms_iou,
            recipe.max_detections,
            recipe.one_label,
            overlapping,
        )
        pool = replace(self.pool, samples=self.pool.samples[: len(self.shots) + recipe.max_unlabelled])
        return Trainer(
            recipe, start, decoding, self.shots, pool, self.folds, self.job.validation, self.comm, self.checkpoints
        )
