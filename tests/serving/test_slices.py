from dataclasses import replace

import numpy as np
import pytest
import urllib3

import fsod_deploy as fd
from tests.export.toy import DECODING, export_toy, halves
from tests.serving.support import free_server

IMAGE = np.tile(halves(), (2, 3, 1))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced") / "repo"
    export_toy(folder, "plain")
    export_toy(folder, "sliced", decoding=replace(DECODING, slice=64))
    with free_server(folder, device="cpu") as server:
        yield folder, server


def answer(target, threshold=None, **options):
    with fd.load(target, **options) as detector:
        return list(detector.predict(IMAGE, threshold))


@pytest.mark.parametrize("threshold", [None, 0])
def test_the_server_slices_as_a_client_would(served, threshold):
    folder, server = served
    expected = answer(folder / "plain", threshold, slice=64, device="cpu")
    assert len(expected) > DECODING.max_detections
    assert answer(folder / "sliced", threshold, device="cpu") == expected
    assert answer(f"{server.grpc_url}/sliced", threshold) == expected
    assert answer(f"{server.http_url}/plain", threshold, slice=64) == expected


@pytest.mark.parametrize("side", [0, 100])
def test_a_given_side_replaces_the_stored_one(served, side):
    folder, server = served
    expected = answer(folder / "plain", 0, slice=side, device="cpu")
    assert answer(f"{server.grpc_url}/sliced", 0, slice=side) == expected != answer(f"{server.grpc_url}/sliced", 0)


@pytest.mark.parametrize("side", [None, 100])
def test_tasks_that_are_asked_together_keep_their_own_sides(served, side):
    folder, server = served
    expected = {name: answer(folder / name, 0, slice=side, device="cpu") for name in ("plain", "sliced")}
    for target in (folder, server.grpc_url):
        with fd.load_tasks(target, slice=side) as group:
            assert {name: list(found) for name, found in group.predict(IMAGE, 0).items()} == expected


def test_plain_http_slices_too_and_refuses_too_many_passes(served, tmp_path):
    from PIL import Image

    def post(pixels):
        Image.fromarray(pixels).save(tmp_path / "a.png")
        return urllib3.request("POST", f"{served[1].http_url}/detect/sliced", body=(tmp_path / "a.png").read_bytes())

    assert len(post(IMAGE).json()["detections"]) == len(answer(served[0] / "sliced", device="cpu"))
    refused = post(np.zeros((2000, 2000, 3), np.uint8))
    assert refused.status == 422
    assert "1,522 passes" in refused.json()["error"]
