"""The `clip:` targets, with CLIP's real weights."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fsod_deploy
from fsod_deploy import FsodError
from tests.support import run_cli

BOXES = [[10, 10, 90, 90], [110, 10, 190, 90]]


def opened(target, **options):
    try:
        return fsod_deploy.load(target, **options)
    except FsodError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))


def test_it_names_the_boxes_of_labels_and_refuses_other_images(tmp_path):
    image = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(image).ellipse(BOXES[0], "red")
    ImageDraw.Draw(image).rectangle(BOXES[1], "blue")
    image.save(tmp_path / "shapes.png")
    wrong = [{"image": tmp_path / "shapes.png", "boxes": BOXES, "labels": ["blue_square", "red_circle"]}]
    fsod_deploy.split(fsod_deploy.Dataset.from_records(wrong), out=tmp_path / "labels.json", shots=1)
    with opened(f"clip:{tmp_path / 'labels.json'}") as detector:
        found = detector.predict(tmp_path / "shapes.png")
        assert {label: list(box) for label, _, box in found} == {"red_circle": BOXES[0], "blue_square": BOXES[1]}
        with pytest.raises(FsodError, match="has none"):
            detector.predict(image)


def test_it_keeps_a_runs_boxes_and_shares_out_their_scores(tiny_run, workbench, monkeypatch):
    monkeypatch.setattr("fsod_deploy.runs.regions._PROPOSALS", 1)
    image = workbench.parent / "images" / "test-00.jpg"
    with fsod_deploy.load(tiny_run) as run, opened(f"clip:{tiny_run.path}", classes=["cat", "dog"]) as detector:
        best, found = run.predict(image, 0)[0], detector.predict(image, 0)
    assert sorted(found.labels) == ["cat", "dog"]
    assert np.allclose(found.boxes, best.box)
    assert np.square(found.scores).sum() == pytest.approx(best.score, rel=1e-4)


def test_a_missing_source_is_named(workbench):
    assert "nowhere does not exist" in run_cli("evaluate", "clip:nowhere", workbench).stderr
