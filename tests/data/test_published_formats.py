"""Files that labelling tools really wrote, against readings that were worked out without this code."""

import codecs
import json
import shutil

import numpy as np
import pytest

from fsod_deploy.data.formats.discovery import find_subsets
from fsod_deploy.data.formats.nuimages import _CLASSES
from fsod_deploy.data.inspection import inspect_dataset
from fsod_deploy.data.loading import read_subset
from tests.support import shared

CASES = {
    "cvat_coco": "coco",
    "exif_voc": "voc",
    "label_studio": "label-studio",
    "label_studio_rotated": "label-studio",
    "labelme": "labelme",
    "labelme_shapes": "labelme",
    "lvis_no_file_name": "lvis",
    "lvis_v05": "lvis",
    "nuscenes_coco": "coco",
    "roboflow_coco": "coco",
    "tfa_split": "tfa",
    "voc_labelimg": "voc",
    "yolo_dict_polygons": "yolo",
    "yolo_list_names": "yolo",
}
SAVED_AS = {
    "published": None,
    "notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode() + b"\r\n\r\n",
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("case", CASES)
def test_a_case_reads_as_expected(case, saved_as, tmp_path):
    folder = shutil.copytree(shared("formats", case), tmp_path / "données 数据", copy_function=shutil.copyfile)
    expected = json.loads((folder / "expected.json").read_text())
    for file in folder.rglob("*") if SAVED_AS[saved_as] else ():
        if file.suffix in (".json", ".xml", ".txt", ".yaml"):
            file.write_bytes(SAVED_AS[saved_as](file.read_text(encoding="utf-8")))
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}

    found = inspect_dataset(folder)
    assert found.format == CASES[case]
    for key in ("images", "boxes", "per_class", "images_without_boxes"):
        assert getattr(found, key) == expected[key]
    assert len(found.errors) == expected["images"] - expected["image_files_present"] - expected.get(
        "images_embedded", 0
    )
    assert before == {file: file.stat().st_mtime_ns for file in folder.rglob("*")}

    example = expected["example"]
    ((dataset, sample),) = [
        (dataset, sample)
        for dataset in (read_subset(part, None)[0] for part in find_subsets(folder))
        for sample in dataset.samples
        if sample.path.name == example["image"].rpartition("/")[2]
    ]
    assert (sample.width, sample.height) == (example["width"], example["height"])
    boxes = sample.boxes[sample.classes == dataset.names.index(example["class"])]
    assert np.abs(boxes - example["xyxy"]).max(axis=1).min() < 0.006
    for sample in dataset.samples if "per_image" in expected else ():
        flags = expected["per_image"][str(sample.id)]
        assert {dataset.names[index] for index in sample.absent} == set(flags["negative"])
        assert {dataset.names[index] for index in sample.partial} == set(flags["not_exhaustive"])


def test_the_nuimages_classes_are_the_papers():
    expected = json.loads(shared("formats", "nuimages_categories", "expected.json").read_text())
    assert list(_CLASSES) == expected["names_by_id"]
