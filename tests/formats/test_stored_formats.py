"""What earlier releases stored still opens, and gives the same answers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.runs import current_settings, read_manifest
from tests.data.support import logged
from tests.export.toy import encode, export_toy, halves
from tests.formats.freeze import detections, thaw
from tests.serving.support import free_server
from tests.support import run_cli

every_version = pytest.mark.parametrize("stored", ["v1.zip", "v2.zip", "v3.zip"], indirect=True)


@pytest.fixture
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(getattr(request, "param", "v1.zip")), tmp_path)
    thaw(tmp_path)
    return tmp_path


def assert_answers(target, stored, name):
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert expected
    assert detections(target, name.endswith(" deep")) == [pytest.approx(row, abs=2e-3) for row in expected]


@every_version
@pytest.mark.parametrize("split", ["split.json", "run/split.json"])
def test_a_split_opens(stored, split):
    dataset = read_dataset(stored / split)
    assert (list(dataset.names), dataset.box_counts(), dataset.federated) == (["red", "grün"], [1, 1], True)
    assert [sample.path.resolve() for sample in dataset.samples] == [stored / "a.png", stored / "b.png"]


@every_version
def test_a_run_predicts_and_exports(stored):
    assert_answers(stored / "run", stored, "run")
    assert_answers(fsod_deploy.export(stored / "run", stored / "repo"), stored, "run")


@every_version
def test_a_repository_serves_rolls_back_and_takes_new_tasks(stored):
    assert_answers(stored / "repo", stored, "repo")
    assert run_cli("rollback", stored / "repo").exit_code == 0
    export_toy(stored / "repo", "new")
    with free_server(stored / "repo") as server:
        assert_answers(f"{server.grpc_url}/toy", stored, "repo")


@pytest.mark.parametrize("stored", ["v2-grown.zip"], indirect=True)
@pytest.mark.parametrize("name", ["run", "toy.onnx"])
def test_a_sliced_and_grown_run_and_a_standalone_file_open(stored, name):
    assert_answers(stored / name, stored, name)


@pytest.mark.parametrize("stored", ["v2-cut.zip", "v2-wide-cut.zip", "v2-turning-cut.zip"], indirect=True)
def test_a_pruned_run_that_merges_its_background_opens(stored):
    assert_answers(stored / "run", stored, "run")


@pytest.mark.parametrize("stored", ["v3-student.zip"], indirect=True)
def test_a_student_with_a_trained_second_stage_opens(stored):
    assert_answers(stored / "run", stored, "run")


@pytest.mark.parametrize("stored", ["v3.zip"], indirect=True)
@pytest.mark.parametrize("name", ["run deep", "repo deep", "toy.onnx", "toy.onnx deep"])
def test_levels_and_a_standalone_file_that_slices_open(stored, name):
    assert_answers(stored / name.split()[0], stored, name)


def test_a_stored_task_and_a_new_one_answer_one_request(stored, caplog):
    caplog.set_level("INFO", "fsod_deploy")
    with logged() as messages:
        export_toy(stored / "repo", "new", trunk_key="second")
    assert any("shares no trunk pass with toy" in message for message in messages)
    image = encode(np.random.default_rng(0).integers(0, 256, (301, 437, 3), np.uint8), "JPEG")
    with free_server(stored / "repo") as server, fsod_deploy.load_tasks(server.grpc_url) as tasks:
        served = tasks.predict(image, 0)
    with fsod_deploy.load(stored / "repo" / "new") as today:
        assert list(served["new"]) == list(served["toy"]) == list(today.predict(image, 0))


def test_a_stored_first_step_is_served_with_todays_corrections(stored):
    thermal = encode(np.uint16(halves((1, 0, 0), (0, 0, 0))[..., 0]) + 7000)
    with free_server(stored / "repo") as server, fsod_deploy.load(f"{server.grpc_url}/toy") as toy:
        assert toy.predict(thermal).scores[0] == pytest.approx(1, abs=0.02)


def test_a_stored_recipe_has_todays_keys(stored):
    old = json.loads((stored / "run" / "run.json").read_text(encoding="utf-8"))["settings"]
    settings = read_manifest(stored / "run").settings
    assert (settings["batch_size"], settings["hflip"]) == (old["batch"], old["mirror"])
    assert not settings.keys() & {"batch", "mirror", "turns", "penalty"}
    assert current_settings({"turns": True, "penalty": 1, "l2_sp": 2}) == {"rot90": True, "l2_sp": 2}


def test_a_run_outlives_a_renaming_of_its_base_weights(tiny_run, tmp_path):
    """New names change the order in which `sha256` reads the tensors."""
    file = shutil.copytree(tiny_run.path, tmp_path / "run") / "run.json"
    manifest = json.loads(file.read_text())
    manifest["base"]["sha256"] = "in another order"
    file.write_text(json.dumps(manifest))
    assert detections(file.parent) == detections(tiny_run)
    manifest["base"]["tensors_key"] = "other values"
    file.write_text(json.dumps(manifest))
    with pytest.raises(FsodError, match="now holds others"):
        fsod_deploy.load(file.parent)


@every_version
@pytest.mark.parametrize(
    ("file", "opened"),
    [("split.json", read_dataset), ("run/run.json", fsod_deploy.load), ("repo/toy/config.pbtxt", fsod_deploy.load)],
)
def test_a_newer_version_is_refused(stored, file, opened):
    path = stored / file
    text = path.read_text(encoding="utf-8")
    path.write_text(re.sub(r'(format_version\\?": ?)\d+', r"\g<1>99", text), encoding="utf-8")
    with pytest.raises(FsodError, match=r"format version 99.*Upgrade fsod-deploy"):
        opened(path if file == "split.json" else path.parent)
