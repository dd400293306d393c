"""All that a fine-tuning is asked to do, read and checked before torch is even imported."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..data import (
    Dataset,
    Sample,
    Slicer,
    choose_subset,
    draw_split,
    find_subsets,
    read_checked,
    read_further,
    read_unlabelled,
    shared_images,
    with_backgrounds,
    without_trained,
)
from ..errors import FsodError
from ..evaluation import check_scorable, compare_classes
from ..models import DINOV2
from ..progress import log
from ..runs import check_destination, is_run, read_manifest
from .fast.points import Timer
from .recipe import REST, Recipe, make_recipe, read_settings, with_current_keys


class Sliced(NamedTuple):
    """How a job's images were sliced, and its labels before that."""

    slicer: Slicer
    shots: Dataset
    validation: Dataset | None


@dataclass(frozen=True)
class Job:
    settings: Mapping[str, Any]  # what the user gave
    recipe: Recipe  # the same, over the model's defaults
    shots: Dataset  # the only labels that training sees
    validation: Dataset | None
    out: Path
    device: str | None
    overwrite: bool
    devices: int | None = None  # processes to train in; None leaves that to torchrun
    unlabelled: tuple[Sample, ...] = ()
    timer: Timer | None = None  # for a recipe that cuts. Exporting lies above training, so the caller lends it.
    sliced: Sliced | None = None


def gather_settings(config: Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags over the recipe file, over what an earlier run in `weights` was. A flag that is None was not given."""
    from_file = read_settings(config) if config else {}
    settings = with_current_keys(from_file, config) | with_current_keys(flags)
    where = f"{config} and the flags" if config else "the settings"
    weights = settings.get("weights")
    if isinstance(weights, str | os.PathLike) and is_run(Path(weights)):
        earlier = read_manifest(Path(weights))
        if (from_file.get("search") or from_file.get("cut")) and not flags.get("model"):  # its model is only a start
            settings.pop("model", None)
        settings = {
            "model": earlier.network.model,
            "classifier": earlier.network.classifier,
            "candidates": earlier.candidates,
            "nms_iou": earlier.decoding.nms_iou,
            "max_detections": earlier.decoding.max_detections,
            **({"slice": earlier.decoding.slice} if earlier.decoding.slice else {}),
        } | settings
    make_recipe(settings, where)
    return settings


def read_data(
    data: Path | Dataset,
    images: Path | None,
    settings: Mapping[str, Any],
    *,
    val: Dataset | None = None,
    own_validation: bool = True,
) -> tuple[Dataset, Dataset | None]:
    """The labels to train on, and those to validate on: `val`, the setting of that name, or the folder's own."""
    recipe, offered = make_recipe(settings), []
    if isinstance(data, Dataset):
        datasets = [data]
    else:
        subsets = find_subsets(data)
        training = choose_subset(data, subsets, "train", recipe.shots)
        datasets = [read_checked(training, images)]
        offered = [subset for subset in subsets if subset.role == "val" and subset is not training]
    if recipe.val and not validates_on_rest(settings):
        datasets.append(read_further(val or Path(recipe.val), images, "val"))
    elif not recipe.val and isinstance(data, Path) and own_validation and len(offered) == 1 and recipe.steps:
        if recipe.shots:
            log.info("With --shots, no other labels are used. To validate on %s, pass --val %s.", offered[0], data)
        else:
            datasets += _usable(read_checked(choose_subset(data, offered, "val"), images), datasets[0])
    recipe.label_mapping.check(datasets)
    labels, *rest = map(recipe.label_mapping.apply, datasets)
    return labels, rest[0] if rest else None


def validates_on_rest(settings: Mapping[str, Any]) -> bool:
    """Labels that lie in a folder or file called `rest` were given that way before the word had a meaning."""
    return settings.get("val") == REST and not Path(REST).exists()


def _rest(dataset: Dataset, shots: Dataset, recipe: Recipe) -> Dataset:
    if not recipe.shots:
        raise FsodError(
            "--val rest is the images that --shots does not draw. Give --shots K, or other labels to --val."
        )
    drawn = set(shared_images(dataset, shots.samples))
    rest = replace(dataset, samples=tuple(sample for sample in dataset.samples if sample not in drawn))
    if not any(rest.box_counts()):
        raise FsodError(
            f"--shots {recipe.shots} draws every image of {dataset.source} that has a box. Leave out --val."
        )
    log.info("Validating on the %d images that were not drawn.", len(rest))
    return rest


def _usable(validation: Dataset, training: Dataset) -> list[Dataset]:
    """A validation set that nobody asked for must not stop the work."""
    shared = set(shared_images(validation, training.samples))
    classes = {index for sample in validation.samples if sample not in shared for index in sample.classes.tolist()}
    if any(validation.names[index] in training.names for index in classes):
        return [validation]
    log.warning("%s has no new image with a box of a trained class, so it is not validated on.", validation.source)
    return []


def plan(
    dataset: Dataset,
    validation: Dataset | None,
    out: Path,
    settings: Mapping[str, Any],
    device: str | None,
    overwrite: bool,
    devices: int | None = None,
) -> Job:
    if devices is not None and (type(devices) is not int or devices < 1):
        raise FsodError(f"devices is how many GPUs to train on, such as 2; got {devices!r}.")
    recipe = make_recipe(settings)
    out = out.resolve()
    check_destination(out, overwrite)
    if recipe.weights not in (None, "official", "imagenet") and not Path(recipe.weights or "").exists():
        raise FsodError(f"--weights {recipe.weights} does not exist. Give a checkpoint, a model folder or a run.")
    if recipe.crop_encoder and not Path(recipe.crop_encoder).expanduser().is_dir():
        raise FsodError(f"--crop-encoder {recipe.crop_encoder} is not a folder. Give a copy of {DINOV2.name}.")
    if recipe.steps and not any(dataset.box_counts()):
        raise FsodError(f"{dataset.source} has no boxes to train on. Label some, or pass --steps 0 for zero-shot.")
    shots = draw_split(dataset, recipe.shots, recipe.seed) if recipe.shots else dataset
    if validation is None and validates_on_rest(settings):
        validation = _rest(dataset, shots, recipe)
    if recipe.backgrounds:
        shots = with_backgrounds(shots, Path(recipe.backgrounds).expanduser(), validation)
    if validation:
        validation = without_trained(validation, shots)
        check_scorable(validation)
        if not set(validation.names) & set(shots.names):
            raise FsodError(f"--val {validation.source} has none of the classes of {shots.source}. Check their names.")
        compare_classes(shots.names, validation)
    unlabelled: tuple[Sample, ...] = ()
    if recipe.unlabelled and recipe.negatives != "completed":
        log.warning("Only --negatives completed learns from unlabelled images, so %s is not used.", recipe.unlabelled)
    elif recipe.unlabelled:
        unlabelled = read_unlabelled(shots, Path(recipe.unlabelled).expanduser(), validation, recipe.max_unlabelled)
    return Job(settings, recipe, shots, validation, out, device, overwrite, devices, unlabelled)
