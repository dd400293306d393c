"""One fine-tuning, from labels to a run."""

from dataclasses import replace

import torch

from ..data import copy_groups, listed
from ..models import true_float32
from ..progress import log, notice, one_display
from ..runs import Run
from .context import Context
from .fitting.comm import joined
from .folds import held_out_images
from .planning.job import Job
from .planning.slicing import on_slices
from .recipes.accurate import accurate
from .recipes.default import default, zero_shot
from .recipes.fast import fast
from .storing.grown import with_earlier_labels
from .storing.outcome import write_outcome
from .symmetry import mirrored, swapped_classes


def finetune_here(job: Job) -> Run:
    """In this process, together with any others that torchrun started."""
    job = _with_safe_mirroring(job)
    recipe = job.recipe
    method = zero_shot if not recipe.steps else fast if recipe.cuts else accurate if recipe.search else default
    with one_display(), joined(job.device, job.devices) as (comm, device), on_slices(job) as sliced:
        context = Context(sliced, comm, device)
        context.outside_teachers  # noqa: B018  (a wrong one is refused before any work)
        _describe(context)
        with torch.enable_grad(), true_float32(device):  # whatever the calling program has set
            outcome = method(context, recipe)
        return comm.on_main(lambda: write_outcome(context, job.out, outcome))


def _with_safe_mirroring(job: Job) -> Job:
    """Unless `hflip` was given."""
    if not (job.recipe.steps and (off := job.recipe.left_open({"hflip": False})) and (risk := _risk_of_mirroring(job))):
        return job
    notice("%s, so no image is mirrored.", risk)
    return replace(job, recipe=job.recipe.over(off))


def _risk_of_mirroring(job: Job) -> str | None:
    shots = with_earlier_labels(job.shots, job.growth) if job.growth else job.shots
    if job.growth and not all(sample.path.is_file() for sample in shots.samples):
        return f"The images of {job.growth.run} are gone, and a new class may be the mirror image of a kept one"
    pair = swapped_classes(shots, job.levels, [mirrored])
    return f"In a mirror, {pair[0]} and {pair[1]} look like each other" if pair else None


def _describe(context: Context) -> None:
    recipe, shots = context.job.recipe, context.shots
    if recipe.teachers != ("zero-shot",) and not recipe.has_teachers:
        log.warning("Only --negatives completed and pseudo ask a teacher, so %s is not used.", listed(recipe.teachers))
    notice("%d classes, with %d boxes in %d images.", len(shots.names), sum(shots.box_counts()), len(shots.samples))
    surveyed = shots.take(held_out_images(shots, recipe.seed))
    if recipe.steps and (copies := len(surveyed) - len(copy_groups(surveyed))):
        log.info("%d images are near copies of others, so they are never used to test each other.", copies)
