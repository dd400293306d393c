"""What earlier releases stored still opens, and gives the same answers."""

import json
import re
import shutil
from pathlib import Path

import pytest

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data.loading import read_dataset
from tests.export.toy import export_toy
from tests.formats.freeze import detections, thaw
from tests.serving.support import free_server
from tests.support import run_cli


@pytest.fixture(params=["v1.zip"])
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    thaw(tmp_path)
    return tmp_path


def assert_answers(target, stored, name):
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert expected
    assert detections(target) == [pytest.approx(row, abs=2e-3) for row in expected]


@pytest.mark.parametrize("split", ["split.json", "run/split.json"])
def test_a_split_opens(stored, split):
    dataset = read_dataset(stored / split)
    assert (list(dataset.names), dataset.box_counts(), dataset.federated) == (["red", "grün"], [1, 1], True)
    assert [sample.path.resolve() for sample in dataset.samples] == [stored / "a.png", stored / "b.png"]


def test_a_run_predicts_and_exports(stored):
    assert_answers(stored / "run", stored, "run")
    assert_answers(fsod_deploy.export(stored / "run", stored / "repo"), stored, "run")


def test_a_repository_serves_rolls_back_and_takes_new_tasks(stored):
    assert_answers(stored / "repo", stored, "repo")
    assert run_cli("rollback", stored / "repo").exit_code == 0
    export_toy(stored / "repo", "new")
    with free_server(stored / "repo") as server:
        assert_answers(f"{server.grpc_url}/toy", stored, "repo")


@pytest.mark.parametrize(
    ("file", "opened"),
    [("split.json", read_dataset), ("run/run.json", fsod_deploy.load), ("repo/toy/config.pbtxt", fsod_deploy.load)],
)
def test_a_newer_version_is_refused(stored, file, opened):
    path = stored / file
    text = path.read_text(encoding="utf-8")
    path.write_text(re.sub(r'(format_version\\?": ?)1', r"\g<1>99", text), encoding="utf-8")
    with pytest.raises(FsodError, match=r"format version 99.*Upgrade fsod-deploy"):
        opened(path if file == "split.json" else path.parent)
