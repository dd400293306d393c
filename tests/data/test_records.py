"""Labels in memory."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from PIL import Image

from fsod_deploy.data.dataset import Dataset
from fsod_deploy.data.splits import draw_split
from fsod_deploy.errors import FsodError
from tests.data.support import datasets, save


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Different from each other, and of the size that `datasets` assumes."""
    paths = [tmp_path_factory.mktemp("images") / "image.png" for _ in range(10)]
    for number, path in enumerate(paths):
        Image.new("L", (400, 300), number).save(path)
    return paths


@given(data=datasets())
def test_records_hold_all_that_a_split_says(images, data):
    samples = tuple(replace(sample, path=path) for sample, path in zip(data.samples, images, strict=False))
    split = draw_split(replace(data, samples=samples), 2, 0, "true-negatives")
    assert Dataset.from_records(split.to_records(), split.classes, federated=True).fingerprint() == split.fingerprint()


def test_arrays_and_class_numbers_are_taken_and_boxes_are_checked(tmp_path):
    image = save(tmp_path).parent / "images" / "1.jpg"
    record = {"image": str(image), "boxes": np.float32([[5, 5, 70, 30], [9, 9, 9, 20]]), "labels": np.array([1, 0])}
    data = Dataset.from_records(iter([record]), ["dog", "cat"])
    (back,) = data.to_records()
    assert (back["boxes"].tolist(), back["labels"], back["partial"]) == ([[5, 5, 60, 30]], ["cat"], ["dog"])
    assert (len(data), len(data.warnings)) == (1, 2)


@pytest.mark.parametrize(
    ("change", "classes", "message"),
    [
        ({"image": "absent.jpg"}, None, "absent.jpg is missing"),
        ({"image": np.zeros((4, 4, 3))}, None, 'in "image"'),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, None, "look like fractions"),
        ({"boxes": [1, 2, 9, 9]}, None, 'in "boxes"'),
        ({"labels": "cat"}, None, 'in "labels"'),
        ({"labels": ["cat", "cat"]}, None, "one label"),
        ({"labels": [0]}, None, "Pass the names"),
        ({"labels": [-1]}, ["cat"], "unknown class -1"),
        ({"label": ["cat"]}, None, 'in "label"'),
        ({}, ["dog"], "unknown class 'cat'"),
        ({}, "cat", "list of different names"),
        ({}, ["cat", "cat "], "list of different names"),
    ],
)
def test_a_wrong_record_is_named(images, change, classes, message):
    with pytest.raises(FsodError, match=message):
        Dataset.from_records([{"image": images[0], "boxes": [[1, 2, 9, 9]], "labels": ["cat"]} | change], classes)


def test_no_records_one_dict_and_a_repeated_id_are_refused(images):
    record = {"image": images[0], "boxes": [], "labels": [], "id": 4}
    for records, message in (([], "no labelled image"), (record, "got dict"), ([record] * 2, "repeats the id 4")):
        with pytest.raises(FsodError, match=message):
            Dataset.from_records(records, ["cat"])
