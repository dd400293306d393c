import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fsod_deploy as fd
from fsod_deploy.data import FoundBoxes, Slicer
from fsod_deploy.export.backends.standalone import slicing as standalone_slicing
from fsod_deploy.training.labels import Labels
from fsod_deploy.training.planning.job import Sliced
from fsod_deploy.training.planning.slicing import in_originals
from fsod_deploy.training.settings import make_recipe
from fsod_deploy.training.teaching.outside import outside_teachers
from tests.training.support import small_detic


@pytest.fixture(scope="module")
def run(train):
    return train(slice=320, shots=2, steps=2, folds=2)


def test_a_run_keeps_its_side_and_its_whole_images(run, workbench):
    sources = {sample.path.resolve() for sample in fd.load_dataset(workbench).samples}
    assert {sample.path.resolve() for sample in fd.load_dataset(run.path / "split.json").samples} <= sources
    assert run.metrics["slice"] == 320
    assert "They are slices" in run.metrics["expected_basis"]
    assert all("@" in image["id"] for image in json.loads((run.path / "negatives.json").read_bytes())["images"])
    image = min(sources)
    with fd.load(run) as own, fd.load(run, slice=320) as same, fd.load(run, slice=0) as single:
        assert list(own.predict(image, 0)) == list(same.predict(image, 0)) != list(single.predict(image, 0))


def test_its_export_and_its_calibration_slice_too(run, workbench, tmp_path):
    test = workbench.with_name("test.json")
    task, calibrated = fd.export(run, tmp_path / "repo"), fd.calibrate(run, test, out=tmp_path / "again")
    image = fd.load_dataset(test).samples[0].path
    with fd.load(task) as exported, fd.load(calibrated) as again, fd.load(run, slice=0) as single:
        scores = again.predict(image, 0).scores
        assert len(scores) > len(single.predict(image, 0))
        assert exported.predict(image, 0).scores[:20] == pytest.approx(scores[:20], abs=1e-3)


def test_a_standalone_file_that_slices_otherwise_is_refused(run, workbench, tmp_path, monkeypatch):
    constants = standalone_slicing.constants
    monkeypatch.setattr(standalone_slicing, "constants", lambda decoding: constants(replace(decoding, slice=400)))
    with pytest.raises(fd.ParityError, match="in slicing"):
        fd.export(run, tmp_path / "one.onnx", format="standalone", images=workbench.parent / "images")


def test_a_diagnosis_leaves_the_ap_with_slices(run, workbench):
    data = fd.Dataset.from_records(fd.load_dataset(workbench).to_records()[:2], run.classes)
    diagnosed = fd.evaluate(run, data, diagnose=True)
    assert diagnosed.proposal_recall
    assert diagnosed.ap == fd.evaluate(run, data).ap != fd.evaluate(run, data, slice=0).ap


def test_found_boxes_are_stored_in_their_whole_images(workbench, tmp_path):
    slicer, dataset = Slicer(320, tmp_path), fd.load_dataset(workbench)
    whole = dataset.samples[0]
    alone = dataset.take([0])
    parts = slicer.slices(alone, "score")
    twice = FoundBoxes(np.array([[300.0, 300, 320, 320]] * 2), np.array([1, 1]), np.array([0.6, 0.9]))
    labels = Labels(parts.with_found([twice] * len(parts)), len(parts), [])
    (stored,) = in_originals(labels, Sliced(slicer, alone, None)).to_json()["images"]
    assert (stored["id"], stored["digest"]) == (whole.id, whole.digest.hex())
    assert [box["confidence"] for box in stored["boxes"]] == [0.9] * len(parts) != [0.9]
    assert stored["boxes"][-1]["box"] == [whole.width - 20, whole.height - 20, whole.width, whole.height]


def test_a_results_file_teaches_the_slices_that_show_its_boxes(workbench, tmp_path):
    whole = fd.load_dataset(workbench).take([0])
    box = {"image_id": whole.samples[0].id, "category_id": 2, "bbox": [310, 5, 20, 10], "score": 0.9}
    (results := tmp_path / "seen.json").write_text(json.dumps([box]))
    parts = Slicer(320, tmp_path).slices(whole, "score")
    (ask,) = outside_teachers(make_recipe({"teachers": [results]}), parts, "cpu", None, None).values()
    seen = {part.corner: found.boxes.tolist() for part, found in zip(parts.samples, ask(), strict=True)}
    assert (seen[0, 0], seen[320, 0]) == ([[310, 5, 320, 15]], [[0, 5, 10, 15]])
    assert {len(boxes) for (_, top), boxes in seen.items() if top > 15} == {0}


def test_detic_trains_on_slices(train, tmp_path):
    assert train(**small_detic(tmp_path), slice=320).metrics["slice"] == 320


def test_small_objects_in_a_large_image_are_noticed(train, tmp_path):
    Image.effect_noise((1600, 200), 30).save(tmp_path / "a.jpg")
    data = fd.Dataset.from_records([{"image": tmp_path / "a.jpg", "boxes": [(90, 90, 110, 110)], "labels": ["bolt"]}])
    assert "--slice 512" in train(data=data, shots=None, steps=1).metrics["advice"]
    chosen = train(data=data, shots=None, steps=1, slice="auto").metrics
    assert chosen["slice"] == 512
    assert "--slice" not in chosen.get("advice", "")
