import json
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsod_deploy.data.formats.coco_writer import write_coco
from fsod_deploy.errors import FsodError
from fsod_deploy.evaluation.average_precision import score
from tests.data.support import dataset, detections, sample

HIT, MISS = [0, 0, 10, 10], [100, 100, 120, 120]


def scene(seed, federated, clutter):
    """Boxes of all sizes, and detections near them and elsewhere, with many tied scores."""
    random = np.random.default_rng(seed)

    def boxes(count):
        corners = random.integers(0, 150, (count, 2))
        return np.hstack([corners, corners + random.choice([15, 32, 60, 130], (count, 1))])

    samples, found = [], []
    for number in random.permutation(8).tolist():
        classes = random.integers(0, 3, random.integers(2, 8)).tolist()
        truth = boxes(len(classes))
        if federated:
            absent = {index for index in range(4) if index not in classes and random.random() < 0.5}
            flags = {"absent": absent, "partial": {index for index in classes if random.random() < 0.2}}
        else:
            flags = {"crowd": (random.random(len(classes)) < 0.15).tolist()}
        samples.append(sample(number, classes, truth, **flags))
        extra = clutter if number == 0 else 10
        labels = ["abcd"[index] for index in classes * 2 + random.integers(0, 4, extra).tolist()]
        predictions = np.vstack([np.tile(truth, (2, 1)) + random.integers(-4, 5, (2 * len(truth), 4)), boxes(extra)])
        found.append(detections(*zip(labels, random.integers(1, 33, len(labels)) / 32, predictions, strict=True)))
    return dataset(samples, "abcd", federated), found


def as_results(data, found):
    ids = {category.name: category.id for category in data.categories}
    return [
        {"image_id": image.id, "category_id": ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": confidence}
        for image, own in zip(data.samples, found, strict=True)
        for label, confidence, (x1, y1, x2, y2) in own
    ]


def as_fractions(*figures):
    return pytest.approx([-1 if figure is None else figure / 100 for figure in figures], abs=1e-9)


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_the_coco_protocol_equals_pycocotools_on_the_whole_file(tmp_path_factory, seed):
    data, found = scene(seed, federated=False, clutter=500)
    file = tmp_path_factory.mktemp("coco") / "truth.json"
    write_coco(data, file)
    truth = COCO(file)
    reference = COCOeval(truth, truth.loadRes(as_results(data, found)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    metrics = score(data, found)
    assert list(reference.stats[:6]) == as_fractions(metrics.ap, metrics.ap50, metrics.ap75, *metrics.by_size.values())
    assert list(reference.eval["precision"][..., 0, -1].mean(axis=(0, 1))) == as_fractions(*metrics.per_class.values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:lvis")
@pytest.mark.parametrize("seed", range(4))
def test_the_lvis_protocol_equals_the_lvis_package(tmp_path, monkeypatch, seed):
    monkeypatch.setitem(sys.modules, "cv2", ModuleType("cv2"))  # lvis only draws with it, and it needs libGL
    monkeypatch.setattr(np, "float", float, raising=False)  # lvis predates this name's removal
    from lvis import LVIS, LVISEval, LVISResults

    data, found = scene(seed, federated=True, clutter=500)
    categories = (replace(category, frequency=mark) for category, mark in zip(data.categories, "fcrr", strict=True))
    data = replace(data, categories=tuple(categories))
    write_coco(data, tmp_path / "truth.json")
    truth = LVIS(tmp_path / "truth.json")
    reference = LVISEval(truth, LVISResults(truth, as_results(data, found)), "bbox")
    reference.run()
    metrics = score(data, found)
    cohorts = [metrics.by_cohort[title] for title in ("frequent", "common", "rare")]
    expected = [reference.results[f"AP{suffix}"] for suffix in ("", "50", "75", *"smlfcr")]
    assert metrics.protocol == "lvis"
    assert expected == as_fractions(metrics.ap, metrics.ap50, metrics.ap75, *metrics.by_size.values(), *cohorts)


@pytest.mark.parametrize(
    ("federated", "flags", "ap"),
    [(False, {}, 50), (True, {}, 100), (True, {"absent": {0}}, 50), (False, {"partial": {0}}, 100)],
)
def test_a_detection_is_only_wrong_where_its_class_is_known(federated, flags, ap):
    data = dataset([sample(1, [0]), sample("two", [], **flags)], federated=federated)
    assert score(data, [detections(("a", 0.5, HIT)), detections(("a", 0.9, MISS))]).ap == pytest.approx(ap)


def test_no_detections_score_zero_quietly(capsys):
    metrics = score(dataset([sample(1, [0])]), [detections()])
    assert (metrics.ap, metrics.per_class) == (0, {"a": 0, "b": None, "c": None})
    assert json.loads(json.dumps(metrics.to_json(), allow_nan=False))["by_size"]["large"] is None
    assert capsys.readouterr().out == ""


def test_cohorts_go_by_the_full_data_where_it_is_recorded():
    data, found = dataset([sample(1, [0, 1, 1, 2, 2, 2])]), [detections(("a", 1, HIT), ("zebra", 1, HIT))]
    by_cohort = score(data, found, novel=["a", "b"]).by_cohort
    assert by_cohort == pytest.approx({"many": 0, "medium": 0, "few": 100, "base": 0, "novel": 50})
    recorded = tuple(replace(category, box_count=100 - category.id) for category in data.categories)
    assert score(replace(data, categories=recorded), found).cohorts == {"many": ["a"], "medium": ["b"], "few": ["c"]}


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(FsodError, match="no boxes"):
        score(dataset([sample(1, [])]), [detections()])
    with pytest.raises(FsodError, match="detections for 0"):
        score(dataset([sample(1, [0])]), [])
    with pytest.raises(FsodError, match="no class 'zebra'"):
        score(dataset([sample(1, [0])]), [detections()], novel=["zebra"])
