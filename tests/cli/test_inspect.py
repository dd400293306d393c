import json

from tests.data.support import document, save
from tests.support import run_cli


def test_a_folder_is_counted_over_all_its_files(tmp_path):
    with_crowd = document()
    with_crowd["annotations"][0]["iscrowd"] = 1
    save(tmp_path, name="train.json")
    save(tmp_path, with_crowd, name="test.json")
    report = json.loads(run_cli("inspect", tmp_path, "--json").stdout)
    expected = {"format": "coco", "images": 6, "boxes": 5, "crowds": 1, "per_class": {"cat": 1, "dog": 4}}
    assert {key: report[key] for key in expected} == expected
    (warning,) = report["warnings"]
    assert "3 of its images are also in" in warning
    assert "train.json: 3 images, 3 boxes" in run_cli("inspect", tmp_path).stdout


def test_every_problem_is_listed_in_one_pass(tmp_path):
    data = document()
    data["annotations"][0]["bbox"] = [500, 0, 5, 5]
    data["annotations"][1]["category_id"] = 99
    save(tmp_path, data)
    (tmp_path / "images/2.jpg").unlink()
    (tmp_path / "images/3.jpg").write_text("not an image")
    (tmp_path / "cut.json").write_text("{")
    report = json.loads(run_cli("inspect", tmp_path, "--json").stdout)
    assert (len(report["errors"]), len(report["warnings"])) == (4, 5)
    for text in ("\n".join(report["warnings"]), run_cli("inspect", tmp_path).stderr):
        assert all(part in text for part in ("cut.json", "500", "99", "2.jpg is missing", "3.jpg is not an image"))


def test_nothing_to_read_fails(tmp_path):
    result = run_cli("inspect", tmp_path / "labels.json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "labels.json does not exist" in result.stderr
