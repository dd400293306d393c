"""Reading, inspecting and splitting labels."""

from typing import Unpack

from ..data import (
    Dataset,
    Inspection,
    Labels,
    Role,
    check_destination,
    draw_split,
    inspect_dataset,
    keep_classes,
    read_dataset,
    write_coco,
)
from ..errors import UsageError
from .arguments import (
    Data,
    LabelOptions,
    Names,
    StrPath,
    as_data,
    as_int,
    as_label_mapping,
    as_names,
    optional_int,
    optional_path,
    wrong_type,
)


def load_dataset(
    data: Data, *, subset: Role = "train", images: StrPath | None = None, **label_options: Unpack[LabelOptions]
) -> Dataset:
    """Read and check labels in any known format. Errors are raised, and warnings are logged and kept.

    Args:
        data: An annotation file, a dataset's folder, a zip archive of one, or a `Dataset`.
        subset: Which set to take, if a folder has several: "train", "val" or "test".
        images: The images' folder, if they are not beside the labels.
        **label_options: `rename`, a dict from old class names to new ones, which may merge classes; `drop`, classes
            to leave out; `complete_classes`, those that are fully labelled in every image; and `complete_images`,
            the file names or patterns of images that are fully labelled.
    """
    if subset not in ("train", "val", "test"):
        raise wrong_type("subset", '"train", "val" or "test"', subset)
    label_mapping = as_label_mapping(label_options)
    return label_mapping.checked(read_dataset(as_data(data), optional_path(images, "images"), role=subset))


def inspect(data: Data, *, images: StrPath | None = None, **label_options: Unpack[LabelOptions]) -> Inspection:
    """Count the images and boxes of all of a dataset's sets, and list every problem without raising it.

    Args:
        data, images, **label_options: As for `load_dataset`.
    """
    return inspect_dataset(as_data(data), optional_path(images, "images"), as_label_mapping(label_options))


def split(
    data: Data,
    shots: int | None = None,
    *,
    seed: int = 0,
    labels: Labels = "federated",
    classes: Names | None = None,
    out: StrPath | None = None,
    images: StrPath | None = None,
    **label_options: Unpack[LabelOptions],
) -> Dataset:
    """Draw a few boxes of each class, or keep some classes, or both.

    Args:
        data: An annotation file, a dataset's folder, whose training set is taken, or a `Dataset`.
        shots: The boxes to draw per class. An image's boxes of a class are taken all or none.
        seed: One seed gives one split, on any machine.
        labels: What to keep of a drawn image: "federated", the drawn boxes; "true-negatives", also the classes that
            are absent; or "exhaustive", all its boxes.
        classes: Keep only these.
        out: Also write the split to this COCO JSON file.
        images, **label_options: As for `load_dataset`.
    """
    if shots is None and classes is None:
        raise UsageError("Give --shots K, --classes NAME,... or both.")
    if shots is None and labels != "federated":
        raise UsageError(f"--labels {labels} needs --shots K.")
    shots = optional_int(shots, "shots")
    given, file, label_mapping = as_data(data), optional_path(out, "out"), as_label_mapping(label_options)
    dataset = label_mapping.checked(read_dataset(given, optional_path(images, "images"), role="train", shots=shots))
    if file:
        check_destination(file, dataset.source)
    if classes is not None:
        dataset = keep_classes(dataset, as_names(classes, "classes"))
    if shots is not None:
        dataset = draw_split(dataset, shots, as_int(seed, "seed", None), labels)
    if file:
        write_coco(dataset, file)
    return dataset
