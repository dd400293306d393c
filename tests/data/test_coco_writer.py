import shutil

import pytest
from pycocotools.coco import COCO

from fsod_deploy.data.formats.coco_writer import write_coco
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.data.splits import draw_split
from tests.data.support import content, document, save


@pytest.fixture
def split(tmp_path):
    return draw_split(read_dataset(save(tmp_path / "project/data")), 2, 0, "true-negatives")


def test_a_split_reads_back_the_same_and_pycocotools_finds_its_images(tmp_path, split):
    write_coco(split, tmp_path / "out/split.json")
    again = read_dataset(tmp_path / "out/split.json")
    assert (content(again), again.categories, again.federated) == (content(split), split.categories, True)
    coco = COCO(tmp_path / "out/split.json")
    assert [box["bbox"] for box in coco.loadAnns(coco.getAnnIds(catIds=0))] == [[5, 10, 20, 15]]
    assert all((tmp_path / "out" / image["file_name"]).is_file() for image in coco.imgs.values())


def test_a_left_out_box_does_not_make_a_file_federated(tmp_path):
    data = document()
    data["annotations"][0]["bbox"] = None
    write_coco(read_dataset(save(tmp_path, data)), tmp_path / "copy.json")
    again = read_dataset(tmp_path / "copy.json")
    assert (again.federated, again.samples[0].partial) == (False, {0})


@pytest.mark.parametrize(
    ("moves", "file", "images"),
    [
        ({"project/out": "far/away/out"}, "far/away/out/split.json", "project/data/images"),
        ({"project": "moved"}, "moved/out/split.json", "moved/data/images"),
        ({"project/out": "new", "project/data/images": "new/images"}, "new/split.json", "new/images"),
    ],
)
def test_a_split_works_after_it_is_moved(tmp_path, split, moves, file, images):
    write_coco(split, tmp_path / "project/out/split.json")
    for source, target in moves.items():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(tmp_path / source, tmp_path / target)
    assert read_dataset(tmp_path / file).samples[0].path.samefile(tmp_path / images / "1.jpg")


def test_images_that_moved_alone_can_be_pointed_to(tmp_path, split):
    write_coco(split, tmp_path / "split.json")
    images = (tmp_path / "project/data/images").rename(tmp_path / "images")
    assert read_dataset(tmp_path / "split.json", images).samples[0].path == images / "1.jpg"


def test_the_folders_own_name_leaves_no_trace(tmp_path, split):
    for name in ("staging", "run"):
        write_coco(split, tmp_path / name / "split.json")
    assert (tmp_path / "staging/split.json").read_bytes() == (tmp_path / "run/split.json").read_bytes()
