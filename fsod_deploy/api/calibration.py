"""Changing a run's thresholds."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Unpack

from ..data import read_dataset
from ..errors import UsageError
from ..runtime import parse_threshold
from .arguments import Data, LabelOptions, StrPath, as_data, as_label_mapping, as_path, optional_path, wrong_type

if TYPE_CHECKING:
    from ..runs import Run


def calibrate(
    run: StrPath,
    data: Data | None = None,
    *,
    out: StrPath,
    precision_at_least: float | None = None,
    thresholds: Mapping[str, float] | None = None,
    images: StrPath | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **label_options: Unpack[LabelOptions],
) -> "Run":
    """Store a run again with other thresholds: by default, those with the best F1 on `data`. Nothing is trained.

    Args:
        run: A `Run`, or its path.
        data: Fully labelled images, as a file, a dataset's folder or a `Dataset`. Those trained on are left out.
        out: The new run's folder.
        precision_at_least: Find as much as this precision on `data` allows, from 0 to 1.
        thresholds: Some classes' thresholds, by name. They need no `data`.
        images: The images' folder, if they are not beside the labels.
        device: As for `load`.
        overwrite: Whether to replace an existing run.
        **label_options: `rename`, `drop`, `complete_classes` and `complete_images`, as for `load_dataset`.
    """
    from ..evaluation import as_trained
    from ..runs import read_manifest
    from ..training import calibrate_run

    if not isinstance(given := thresholds or {}, Mapping) or not all(isinstance(name, str) for name in given):
        raise wrong_type("thresholds", "a dict from class names to numbers", thresholds)
    if precision_at_least is not None and not (isinstance(precision_at_least, Real) and 0 < precision_at_least <= 1):
        raise wrong_type("precision_at_least", "a number above 0 and at most 1, such as 0.9", precision_at_least)
    if data is None and (precision_at_least or not given):
        raise UsageError("Give DATA to choose thresholds on, or only --set CLASS=T.")
    given, folder, dataset = {name: parse_threshold(value) for name, value in given.items()}, as_path(run, "run"), None
    former = read_manifest(folder).former_classes
    if data is not None:
        dataset = read_dataset(as_data(data), optional_path(images, "images"), role="val")
        dataset = as_trained(dataset, former, as_label_mapping(label_options))
    return calibrate_run(
        folder,
        dataset,
        as_path(out, "out"),
        precision=precision_at_least,
        given=given,
        device=device,
        overwrite=overwrite,
    )
