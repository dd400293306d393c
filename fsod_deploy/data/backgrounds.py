"""Images that hold none of the classes."""

from dataclasses import replace
from itertools import count
from pathlib import Path

from ..errors import FsodError
from ..progress import log
from .checks.samples import readable
from .dataset import Dataset
from .files.listing import list_images
from .overlap import shared_images
from .problems import listed


def with_backgrounds(dataset: Dataset, folder: Path, held_out: Dataset | None = None) -> Dataset:
    """`dataset` with the images of `folder`, in which every class is absent. Label files beside them are not read."""
    if not folder.is_dir():
        raise FsodError(f"--backgrounds {folder} is not a folder. Give one with images that hold none of the classes.")
    paths = readable([Path(name) for name in list_images([str(folder)])])
    if not paths:
        raise FsodError(f"--backgrounds {folder} holds no image that can be read. Give another folder.")
    taken = {str(sample.id) for sample in dataset.samples}
    ids = (name for number in count(1) if (name := f"background-{number}") not in taken)
    records = [{"id": next(ids), "image": path, "boxes": [], "labels": [], "absent": dataset.names} for path in paths]
    found = Dataset.from_records(records, dataset.names)
    copies = set(shared_images(found, [*dataset.samples, *(held_out.samples if held_out else ())]))
    if copies:
        names = listed(sorted(sample.path.name for sample in copies), 3)
        log.warning(
            "%d images of %s are also among the labelled ones, so they are no backgrounds: %s.",
            len(copies),
            folder,
            names,
        )
    return replace(dataset, samples=(*dataset.samples, *(sample for sample in found.samples if sample not in copies)))
