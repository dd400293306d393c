"""A format that the project does not have works everywhere once it is in the table."""

import json

import pytest

from fsod_deploy.data.formats.interface import Format, sure_if
from fsod_deploy.data.formats.table import FORMATS
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.data.records import Annotation, ClassNames, ImageRecord
from fsod_deploy.errors import FsodError
from tests.data.support import save
from tests.support import run_cli


def read_toy(file, images, problems):
    """A row per box: image, class, x1, y1, x2, y2."""
    classes, entries = ClassNames(), {}
    for number, line in enumerate(file.path.read_text().splitlines(), 1):
        image, name, *box = line.split()
        entry = entries.setdefault(image, ImageRecord(image, (images or file.path.parent / "images") / image, None))
        entry.labels.append(Annotation(f"row {number}", tuple(map(float, box)), classes.index(name)))
    return classes.records("toy", list(entries.values()), "corners in pixels", file.path)


@pytest.fixture
def toy(tmp_path):
    save(tmp_path).unlink()
    (tmp_path / "train.toy").write_text("1.jpg dog 1 2 30 20\n2.jpg cat 5 5 90 30\n")
    (tmp_path / "test.toy").write_text("3.jpg cat 1 1 9 9\n")
    FORMATS.append(Format("toy", "Toy", recognise=lambda file: sure_if(file.suffix == ".toy"), read=read_toy))
    yield tmp_path
    FORMATS.pop()


def test_a_new_format_gets_sets_checks_and_commands(toy):
    train = read_dataset(toy, role="train")
    assert (train.names, train.samples[1].boxes.tolist()) == (("cat", "dog"), [[5, 5, 60, 30]])
    assert "row 2 reaches outside 2.jpg" in train.warnings[0]
    found = json.loads(run_cli("inspect", toy, "--json").stdout)
    assert (found["format"], found["per_class"]) == ("toy", {"cat": 2, "dog": 1})
    assert run_cli("split", toy, "--shots", 1, "--out", toy / "one.json").exit_code == 0
    assert read_dataset(toy / "one.json").box_counts() == [1, 1]
    assert read_dataset(toy, role="train").format == "toy"  # the split beside it does not take its place


def test_a_new_format_is_named_in_messages(toy):
    with pytest.raises(FsodError, match=r"These formats are read: .*Toy"):
        read_dataset(toy / "images")
    with pytest.raises(FsodError, match=r"several formats: coco \(labels\.json\) and toy \(test\.toy\)"):
        read_dataset(save(toy).parent)
