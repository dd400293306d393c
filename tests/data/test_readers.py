import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fsod_deploy.data.images import read_image
from fsod_deploy.data.inspection import inspect_dataset
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.errors import FsodError
from tests.data.support import content, document, logged, save


def changed(key, position, **fields):
    data = document()
    data[key][position].update(fields)
    return data


def test_boxes_become_corners_and_ids_become_classes(tmp_path):
    data = read_dataset(save(tmp_path))
    first, _, empty = data.samples
    assert [(category.id, category.name) for category in data.categories] == [(0, "cat"), (7, "dog")]
    assert first.boxes.tolist() == [[5, 10, 25, 25], [30, 5, 55, 35]]
    assert (first.classes.tolist(), first.areas.tolist()) == ([0, 1], [300, 750])
    assert (first.path, first.width, first.height) == (tmp_path / "images" / "1.jpg", 60, 40)
    assert empty.boxes.shape == (0, 4)
    assert (data.format, data.federated, data.warnings) == ("coco", False, ())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(tmp_path, encoding):
    file = save(tmp_path)
    file.write_text(json.dumps(changed("categories", 0, name="chie\u0300n "), ensure_ascii=False), encoding)
    assert read_dataset(file).names == ("cat", "chièn")


@pytest.mark.parametrize(
    "variant",
    [
        changed("images", 0, file_name="C:\\Users\\me\\photos\\1.jpg"),
        changed("images", 0, file_name="1.JPG"),
        changed("images", 0, file_name=None, coco_url="http://images.example/val2017/1.jpg"),
        changed("images", 0, width="60", height=40.0),
        changed("images", 0, width=0, height=None),
        changed("annotations", 0, image_id="1", category_id="0", bbox=["5", "10.0", 20, 15], iscrowd="0", area=""),
        changed("annotations", 0, id=2),
        changed("annotations", 2, bbox=[-1, 0, 62, 40.5]),
        document() | {"images": document()["images"] * 2, "info": None},
    ],
)
def test_other_spellings_read_the_same(tmp_path, variant):
    clean = read_dataset(save(tmp_path))
    data = read_dataset(save(tmp_path, variant))
    assert content(data) == content(clean)
    assert [sample.path for sample in data.samples] == [sample.path for sample in clean.samples]
    assert not data.warnings


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("labels.json", "."),
        ("annotations/instances_default.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("train.json", "images/train"),
    ],
)
def test_usual_layouts(tmp_path, name, images):
    save(tmp_path, name=name, images=images)
    assert read_dataset(tmp_path).samples[0].path == tmp_path / images / "1.jpg"


def test_images_elsewhere(tmp_path):
    file = save(tmp_path, images="far/away")
    with pytest.raises(FsodError, match=r"1\.jpg is missing.*--images"):
        read_dataset(file)
    assert read_dataset(file, tmp_path / "far/away").samples[0].path == tmp_path / "far/away/1.jpg"
    assert read_dataset(file, need_images=False).box_counts() == [1, 2]
    with pytest.raises(FsodError, match="nowhere is not a folder"):
        read_dataset(file, tmp_path / "nowhere")


def test_a_namesake_never_stands_in_for_a_missing_image(tmp_path):
    file = save(tmp_path)
    (tmp_path / "images/2.jpg").rename(tmp_path / "2.jpg")
    with pytest.raises(FsodError, match=r"images/2\.jpg is missing"):
        read_dataset(file)


def test_a_truncated_image_is_an_error(tmp_path):
    file = save(tmp_path)
    image = tmp_path / "images/2.jpg"
    image.write_bytes(image.read_bytes()[:-200])
    with pytest.raises(FsodError, match=r"2\.jpg cannot be read"):
        read_dataset(file)


def test_a_folder_is_read_by_role(tmp_path):
    for name in ("train.json", "valid.json", "latest.json"):
        save(tmp_path, name=name)
    (tmp_path / "test_notes.json").write_text("{}")
    assert read_dataset(tmp_path, role="train").source.name == "train.json"
    assert read_dataset(tmp_path, role="test").source.name == "valid.json"
    with pytest.raises(FsodError, match=r"several sets of labels: latest\.json, train\.json, valid\.json"):
        read_dataset(tmp_path)
    (tmp_path / "valid.json").rename(tmp_path / "test.json")
    with pytest.raises(FsodError, match="several sets of labels"):
        read_dataset(tmp_path, role="val")


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (changed("annotations", 0, category_id=9), "unknown category_id 9"),
        (changed("annotations", 0, category_id="cat"), r"annotations\[0\] has 'cat' in \"category_id\""),
        (changed("annotations", 0, image_id=44), "image_id 44"),
        (changed("images", 1, id=1), "image id 1 has two different entries"),
        (changed("images", 0, width=100), "declared as 100x40 but is 60x40"),
        (changed("categories", 0, name="cat"), "both named 'cat'"),
        (changed("categories", 0, id=0), "category id 0 is both"),
        (document() | {"categories": [{"id": n, "name": str(n)} for n in range(1231)]}, "1,231 categories"),
        (document() | {"images": []}, 'empty "images"'),
        (document() | {"annotations": [{"image_id": 1, "category_id": 0, "bbox": [0.1, 0.2, 0.3, 0.4]}]}, "fractions"),
        (document() | {"annotations": [{"image_id": 1, "category_id": 0}]}, "none of its boxes"),
        (document() | {"annotations": [{"image_id": 1, "category_id": 0, "bbox": [30, 9, 50, 20]}] * 5}, "x1, y1"),
        (document() | {"info": {"fsod_deploy": {"format_version": 2}}}, "Upgrade"),
        ([{"data": {}}], 'has no "images" list'),
    ],
)
def test_errors_name_the_file_and_the_value(tmp_path, variant, message):
    with pytest.raises(FsodError, match=rf"labels\.json.*{message}"):
        read_dataset(save(tmp_path, variant))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"images": [', "not valid JSON.*line 1"),
        ("a.json", "", "is empty"),
        ("a.csv", "who,when", "a.csv is CSV, but has no columns for an image and a box"),
        ("a.xlsx", "", "(no|not an) annotation file"),
    ],
)
def test_other_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FsodError, match=message):
            read_dataset(path)


@pytest.mark.parametrize("bbox", [[70, 0, 5, 5], [5, 5, 0, 5], [5, 5, -3, 5], [float("nan"), 1, 2, 3], [1, 2], None])
def test_a_broken_box_is_left_out_but_never_becomes_background(tmp_path, bbox):
    data = read_dataset(save(tmp_path, changed("annotations", 0, bbox=bbox)))
    assert (data.samples[0].classes.tolist(), data.samples[0].partial) == ([1], {0})
    (warning,) = data.warnings
    assert "annotation 1" in warning
    assert "1.jpg" in warning


def test_many_warnings_are_summarised_and_logged_once(tmp_path):
    boxes = [{"id": n, "image_id": 1, "category_id": 0, "bbox": [50, n, 20, 5]} for n in range(30)]
    file = save(tmp_path, document() | {"annotations": boxes})
    with logged() as messages:
        data = read_dataset(file)
    assert data.samples[0].boxes[0].tolist() == [50, 0, 60, 5]
    assert list(data.warnings) == messages
    assert len(messages) == 4
    assert "27 more" in messages[-1]
    assert len(inspect_dataset(file).warnings) == 30


def test_boxes_follow_a_resized_image(tmp_path):
    data = read_dataset(save(tmp_path, changed("images", 0, width=120, height=80)))
    assert data.samples[0].boxes[0].tolist() == [2.5, 5, 12.5, 12.5]
    assert "scaled" in data.warnings[0]


def turned_image(folder, orientation, size, bbox):
    """Stored as 60 x 40, with a white patch at [5, 10, 20, 15]."""
    image, exif = Image.new("L", (60, 40)), Image.Exif()
    image.paste(255, (5, 10, 25, 25))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(folder / "turned.png", exif=exif)
    images = [{"id": 1, "file_name": "turned.png", "width": size[0], "height": size[1]}]
    boxes = [{"image_id": 1, "category_id": 0, "bbox": bbox}]
    return read_dataset(save(folder, document() | {"images": images, "annotations": boxes}, images=None))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_are_turned_upright(tmp_path, orientation):
    data = turned_image(tmp_path, orientation, (60, 40), [5, 10, 20, 15])
    assert tuple(data.samples[0].boxes[0]) == read_image(tmp_path / "turned.png")[0].getbbox()
    assert "EXIF" in data.warnings[0]


@pytest.mark.parametrize(("size", "warnings"), [((40, 60), 0), ((60, 40), 1)])
def test_boxes_on_the_upright_image_stay(tmp_path, size, warnings):
    data = turned_image(tmp_path, 6, size, [5, 30, 20, 25])
    (sample,) = data.samples
    assert (sample.width, sample.height, sample.boxes.tolist()) == (40, 60, [[5, 30, 25, 55]])
    assert len(data.warnings) == warnings


def test_federated_fields(tmp_path):
    data = read_dataset(save(tmp_path, changed("images", 1, neg_category_ids=[0], not_exhaustive_category_ids=[7])))
    assert (data.format, data.federated) == ("lvis", True)
    assert (data.samples[1].absent, data.samples[1].partial) == ({0}, {1})


def test_roboflows_heading_is_not_a_class(tmp_path):
    data = changed("annotations", 0, category_id=7)
    data["categories"] = [
        {"id": 0, "name": "dog", "supercategory": "none"},
        {"id": 7, "name": "dog", "supercategory": "dog"},
    ]
    assert read_dataset(save(tmp_path, data)).names == ("dog",)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("data")).parent


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=5)
FIELDS = [(key, field) for key, records in document().items() for field in records[0]]


@given(st.lists(st.tuples(st.sampled_from(FIELDS), VALUES), min_size=1, max_size=2))
def test_any_value_gives_a_sound_dataset_or_a_message(folder, changes):
    data = document()
    for (key, field), value in changes:
        data[key][0][field] = value
    try:
        samples = read_dataset(save(folder, data, images=None)).samples
    except FsodError:
        return
    for sample in samples:
        assert (sample.boxes[:, 2:] > sample.boxes[:, :2]).all()
        assert ((sample.boxes >= 0) & (sample.boxes <= [60, 40, 60, 40])).all()


def test_lvis_images_are_found_by_their_address(tmp_path):
    data = document()
    for image in data["images"]:
        image.update(file_name=f"old_{image['id']}.jpg", coco_url=f"http://images.example/val2017/{image['id']}.jpg")
    assert read_dataset(save(tmp_path, data, images="val2017")).samples[0].path == tmp_path / "val2017/1.jpg"
