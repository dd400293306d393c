import json
import os
import signal
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection

import numpy as np
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import grpc

import fsod_deploy
from fsod_deploy import FsodError, ImageError
from fsod_deploy.runtime.preprocessing import Canvas
from fsod_deploy.runtime.repository import read_task
from fsod_deploy.serving.server import staging
from tests.export.toy import CLASSES, DECODING, encode, export_toy, halves
from tests.serving.support import OTHER_TASK, eventually, free_server, metric
from tests.serving.test_client import IMAGES
from tests.serving.test_contract import post
from tests.serving.test_front import request_for
from tests.support import run_cli


@pytest.fixture(scope="module", params=["http_url", "grpc_url", "in process"])
def place(request, server, repository):
    return getattr(server, request.param, repository)


@pytest.fixture(scope="module")
def both(place, repository):
    with (
        fsod_deploy.load_tasks(place) as group,
        fsod_deploy.load(repository / "toy") as toy,
        fsod_deploy.load(repository / OTHER_TASK) as other,
    ):
        yield group, {"toy": toy, OTHER_TASK: other}


def passes(server, step):
    return metric(server, "nv_inference_request_success_total", model=step)


@given(IMAGES, st.none() | st.floats(0, 1))
def test_each_task_answers_as_it_does_alone(both, image, threshold):
    group, alone = both
    assert group.classes == {"toy": CLASSES, OTHER_TASK: ("r", "g", "b")}
    found = group.predict(image, threshold)
    assert {task: list(each) for task, each in found.items()} == {
        task: list(detector.predict(image, threshold)) for task, detector in alone.items()
    }


def test_wrong_tasks_and_bad_images_are_named(place, both):
    with pytest.raises(FsodError, match=r"no task 'fish'\. Choose from: toy, z_0"):
        fsod_deploy.load_tasks(place, ["toy", "fish"])
    with pytest.raises(ImageError, match="not an image"):
        both[0].predict(b"text")


def test_the_command_labels_each_detection_with_its_task(place, tmp_path):
    (tmp_path / "a.png").write_bytes(encode(halves()))
    flags = "--task", OTHER_TASK, "--task", "toy", "--draw", tmp_path / "drawn", "--json"
    (answer,) = json.loads(run_cli("predict", place, tmp_path / "a.png", *flags).stdout)
    found = [(each["task"], each["label"]) for each in answer["detections"]]
    assert found == [(OTHER_TASK, "r"), ("toy", "red"), (OTHER_TASK, "g"), ("toy", CLASSES[1])]
    assert (tmp_path / "drawn" / "a.png").is_file()


def test_a_plain_client_pays_for_one_pass_of_only_the_trunks_that_it_needs(tmp_path):
    export_toy(tmp_path, "a")
    shared = export_toy(tmp_path, "b").steps
    apart = export_toy(tmp_path, "c", trunk_key="other", canvas=Canvas(32, 48, "stretch", "bilinear")).steps
    image = grpc.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[encode(halves())]], object))
    with free_server(tmp_path) as server, grpc.InferenceServerClient(server.grpc_url[7:]) as client:
        outputs = [grpc.InferRequestedOutput(name) for name in ("a/boxes", "b/count")]
        result = client.infer("all-tasks", [image], outputs=outputs)
        assert result.as_numpy("b/count").tolist() == [[2]]
        assert result.as_numpy("a/boxes")[0, 0].tolist() == [0, 0, 48, 64]
        steps = shared.preprocess, shared.trunk, apart.preprocess, apart.trunk
        assert [passes(server, step) for step in steps] == [1, 1, 0, 0]
        assert len(client.infer("all-tasks", [image]).get_response().outputs) == 15
        assert [passes(server, step) for step in steps] == [2, 2, 1, 1]


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """Its tasks have two first steps, and three share a trunk."""
    repository = tmp_path_factory.mktemp("unlike")
    for name in "abc":
        export_toy(repository, name)
    apart = export_toy(repository, "d", trunk_key="other", canvas=Canvas(32, 48, "stretch", "bilinear")).steps
    with free_server(repository) as server, fsod_deploy.load_tasks(server.grpc_url) as group:
        yield server, group, apart


def test_a_damaged_image_is_refused_by_one_first_step_before_another_reads_it(unlike):
    server, group, apart = unlike
    pid, damaged = server.pid, encode(halves(), "JPEG")[:-30]
    for _ in range(300):
        with pytest.raises(ImageError, match="truncated"):
            group.predict(damaged)
    assert metric(server, "nv_inference_request_failure_total", model=apart.preprocess) == 0
    assert [len(found) for found in group.predict(halves()).values()] == [2] * 4
    assert server.pid == pid


def test_clients_that_leave_at_any_moment_fail_no_step_beside_another(unlike):
    server, group, apart = unlike
    pid, body = server.pid, request_for(b64encode(encode(halves())).decode())
    for seconds in np.linspace(0, 0.008, 150):
        with closing(HTTPConnection(server.http_url[7:])) as connection:
            connection.request("POST", "/v2/models/all-tasks/infer", body)
            time.sleep(seconds)
        assert [len(found) for found in group.predict(halves()).values()] == [2] * 4
    for step in (apart.preprocess, apart.trunk):
        assert metric(server, "nv_inference_request_failure_total", model=step) == 0
    assert server.pid == pid


def test_metrics_count_detections_by_class_and_refused_images_by_task(server, repository):
    def counts():
        found = [metric(server, "fsod_detections_total", task="toy", **{"class": name}) for name in CLASSES]
        return np.array([*found, *(metric(server, "fsod_refused_images_total", task=task) for task in server.tasks)])

    before = counts()
    with fsod_deploy.load(f"{server.grpc_url}/toy") as toy, fsod_deploy.load_tasks(server.http_url) as group:
        toy.predict_batch([halves(), halves(right=(255, 0, 0))])
        for detector in (toy, group):
            with pytest.raises(ImageError):
                detector.predict(b"")
    assert (counts() - before).tolist() == [3, 1, 0, 2, 1]
    assert passes(server, "toy") > 0


def test_a_slot_that_no_task_has_is_an_error_for_its_sender_alone(server, repository):
    ensemble = urllib3.request("GET", f"{server.http_url}/v2/models/toy/config").json()
    pool = ensemble["ensemble_scheduling"]["step"][-1]["model_name"]
    assert pool != read_task(repository / "toy").steps.head
    inputs = [
        {"name": "scores", "datatype": "FP32", "shape": [1, 2, 3], "data": [0] * 6},
        {"name": "count", "datatype": "FP32", "shape": [1, 2], "data": [32, 48]},
        {"name": "size", "datatype": "INT32", "shape": [1, 2], "data": [32, 48]},
    ]
    assert urllib3.request("POST", f"{server.http_url}/v2/models/{pool}/infer", json={"inputs": inputs}).status != 200
    with fsod_deploy.load(f"{server.grpc_url}/toy") as toy:
        assert len(toy.predict(halves())) == 2


def test_a_client_cannot_close_the_server_by_calling_its_request_the_last(server):
    assert [post(server, encode(halves()), last="1")[0] for _ in range(2)] == [200, 200]


def test_a_trunk_of_its_own_is_served_in_one_step_through_a_new_version(tmp_path):
    first = export_toy(tmp_path, own_trunk=True)
    assert export_toy(tmp_path, "apart").steps.trunk != first.steps.trunk
    images = [[encode(halves((n, 0, 0), height=40 + n))] * (1 + n % 2) for n in range(130, 154)]
    images[5] = [encode(halves(height=1))]  # on which the toy's NMS does not settle

    def answers(detector, batch):
        try:
            return list(map(list, detector.predict_batch(batch)))
        except FsodError as error:
            return "did not converge" in str(error)

    with free_server(tmp_path, live=True) as server, ThreadPoolExecutor(8) as pool:
        ensemble = urllib3.request("GET", f"{server.http_url}/v2/models/toy/config").json()["ensemble_scheduling"]
        assert [step["model_name"] for step in ensemble["step"]] == [first.steps.preprocess, first.steps.trunk]
        with fsod_deploy.load(f"{server.grpc_url}/toy") as served, fsod_deploy.load(tmp_path / "toy") as own:
            assert list(pool.map(partial(answers, served), images)) == [answers(own, batch) for batch in images]
            export_toy(tmp_path, own_trunk=True, decoding=replace(DECODING, classes=("r", "g", "b")))
            assert eventually(lambda: served.predict(halves()).labels == ("r", "g"))
        with fsod_deploy.load_tasks(server.http_url) as group:
            assert {task: found[0].label for task, found in group.predict(halves()).items()} == {
                "toy": "r",
                "apart": "red",
            }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_a_gpu_tasks_share_a_pass_in_their_trunks_process_and_replay_it(tmp_path, monkeypatch, device):
    """On a CPU, the server is wired as for a GPU."""
    monkeypatch.setattr(staging, "_is_gpu", lambda _: True)
    trunk = export_toy(tmp_path, "a").steps.trunk
    export_toy(tmp_path, "b", decoding=replace(DECODING, classes=("r", "g", "b")))
    export_toy(tmp_path, "sliced", decoding=replace(DECODING, slice=48))
    images = [halves((red, 0, 0), (0, red - 9, 0)) for red in range(150, 174)]

    def answers(group, image):
        found = group.predict(image).items()
        return {(task, row, each.label): each.score for task, some in found for row, each in enumerate(some)}

    def replays():
        return np.array([metric(server, "fsod_replayed_passes_total", graph=graph) for graph in ("trunk", "head")])

    with free_server(tmp_path, device=device) as server, ThreadPoolExecutor(6) as pool:
        assert set(server.devices.values()) == {device}
        with fsod_deploy.load_tasks(server.grpc_url) as served, fsod_deploy.load_tasks(tmp_path, device="cpu") as own:
            expected = [pytest.approx(answers(own, image), abs=1e-4) for image in images]
            assert [answers(served, image) for image in images[:3]] == expected[:3]
            assert list(pool.map(partial(answers, served), images)) == expected
        before, plain_passes = replays(), passes(server, trunk)
        with fsod_deploy.load_tasks(server.grpc_url, ["a", "b"]) as both:
            assert [list(both.predict(images[0])) for _ in range(2)] == [["a", "b"]] * 2
        assert ((replays() - before).tolist(), passes(server, trunk)) == ([2, 4], plain_passes)
        os.kill(server.pid, signal.SIGKILL)
        assert eventually(lambda: _answers_again(f"{server.grpc_url}/b"))


def _answers_again(url):
    with suppress(FsodError), fsod_deploy.load(url) as detector:
        return detector.predict(halves()).labels == ("r", "g")
    return False
