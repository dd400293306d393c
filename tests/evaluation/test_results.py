import json

import pytest

from fsod_deploy.errors import FsodError
from fsod_deploy.evaluation.results import read_results
from tests.data.support import dataset, document, logged, sample, save
from tests.support import run_cli

DATA = dataset([sample(1, [0]), sample("two", [1])])


def results(folder, *changes):
    record = {"image_id": 1, "category_id": 10, "bbox": [1, 2, 3, 4], "score": 0.5}
    (folder / "results.json").write_text(json.dumps([record | change for change in changes]))
    return folder / "results.json"


def test_results_become_detections_best_first(tmp_path):
    with logged() as messages:
        first, second = read_results(results(tmp_path, {}, {"image_id": "1", "category_id": 14, "score": 0.75}), DATA)
    assert list(first) == [("c", 0.75, (1, 2, 4, 6)), ("a", 0.5, (1, 2, 4, 6))]
    assert second.boxes.shape == (0, 4)
    assert "no detections for 1 of the 2 images" in messages[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "image ids 99"),
        ({"category_id": 0}, "category ids 0"),
        ({"score": float("nan")}, 'result 1 has nan in "score"'),
        ({"bbox": [1, 2, -3, 4]}, 'result 1 has -3 in "bbox"'),
        ({"bbox": [1, 2]}, r'result 1 has \[1, 2\] in "bbox"'),
    ],
)
def test_other_results_are_refused_by_name(tmp_path, change, message):
    with pytest.raises(FsodError, match=rf"results\.json.*{message}"):
        read_results(results(tmp_path, {}, change), DATA)


def test_a_teacher_may_cover_more_images_but_not_only_others(tmp_path):
    found = read_results(results(tmp_path, {}, {"image_id": 99}), DATA, allow_other_images=True)
    assert list(map(len, found)) == [1, 0]
    with pytest.raises(FsodError, match="image ids 99"):
        read_results(results(tmp_path, {"image_id": 99}), DATA, allow_other_images=True)


def test_a_results_file_is_a_target_that_needs_no_images(tmp_path):
    labels = save(tmp_path, images=None)
    file = results(tmp_path, *document()["annotations"][1:])
    report = json.loads(run_cli("evaluate", file, labels, "--json", "--novel", "dog").stdout)
    assert report["per_class"] == pytest.approx({"cat": 0, "dog": 100})
    assert report["by_cohort"] == pytest.approx({"base": 0, "novel": 100})
    assert run_cli("evaluate", file, labels).stdout.startswith("AP 50.0   AP50 50.0   AP75 50.0")
    assert "not a COCO results file" in run_cli("evaluate", labels, labels).stderr
