"""What a server does with too much: bytes, pixels, requests, and a signal among them."""

import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import urllib3
from PIL import Image

import fsod_deploy
from fsod_deploy import BusyError, Connection, FsodError, ImageError
from fsod_deploy.data.images import MAX_SENT_BYTES
from fsod_deploy.runtime import CONFIG_FILE, format_config, read_config
from fsod_deploy.serving.client import detector as _client
from tests.export.toy import TRUNK, encode, export_toy, halves, writer_of
from tests.serving.support import eventually, free_server, metric, under_load

IMAGE = encode(halves())
INPUT = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "data": [base64.b64encode(IMAGE).decode()]}


def too_many_pixels():
    file = io.BytesIO()
    Image.new("1", (9000, 9000)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def slow(tmp_path):
    """A repository whose one task needs 0.3 s for each request."""
    step = tmp_path / export_toy(tmp_path).steps.preprocess / "1" / "model.py"
    step.write_text(
        step.read_text().replace("        slotted = [", "        __import__('time').sleep(0.3)\n        slotted = [")
    )
    return tmp_path


def test_bad_images_among_good_ones_change_no_answer(server, monkeypatch):
    bad = {
        b"": "not an image",
        encode(halves(), "JPEG")[:-40]: "cannot be read",
        b"%PDF-1.7 \xff": "not an image",
        too_many_pixels(): "80,000,000 pixels",
        IMAGE + bytes(MAX_SENT_BYTES): "64,000,000 bytes",
    }
    with fsod_deploy.load(f"{server.grpc_url}/toy", connection=Connection(retries=0)) as toy:
        expected = list(toy.predict(IMAGE))
        with under_load(partial(toy.predict, IMAGE)) as (answers,):
            for checks_itself in (True, False):
                if not checks_itself:
                    monkeypatch.setattr(_client, "check_length", lambda *_: None)
                for image, message in bad.items():
                    with pytest.raises(ImageError, match=message):
                        toy.predict(image)
    assert answers
    assert all(list(found) == expected for found in answers)


def test_excess_requests_are_refused_as_busy_and_the_server_recovers(slow):
    def outcome(detector):
        try:
            return len(detector.predict(IMAGE))
        except BusyError:
            return "busy"

    with free_server(slow, max_queue=2) as server, ThreadPoolExecutor(24) as pool:
        for url in (server.http_url, server.grpc_url):
            with fsod_deploy.load(url, connection=Connection(retries=0)) as toy:
                assert set(pool.map(outcome, [toy] * 24)) == {2, "busy"}
                assert outcome(toy) == 2
        assert metric(server, "nv_inference_pending_request_count") == 0


def test_no_step_has_a_queue_policy_which_would_stall_its_batcher(server):
    steps = urllib3.request("GET", f"{server.http_url}/v2/models/toy/config").json()["ensemble_scheduling"]["step"]
    for step in steps:
        config = urllib3.request("GET", f"{server.http_url}/v2/models/{step['model_name']}/config").json()
        assert "default_queue_policy" not in config["dynamic_batching"]


@pytest.mark.parametrize("protocol", ["http_url", "grpc_url"])
def test_requests_in_flight_finish_when_the_server_stops(slow, protocol):
    """The first step notes the requests that it takes, and holds them until the stop has begun."""
    (step,), taken = slow.glob("preprocess-*"), slow / "taken"
    taken.touch()
    hold = f"""        with open({str(taken)!r}, "a") as file:
            file.write("." * len(requests))
        while not Path(self._slots, LAST).exists():
            __import__("time").sleep(0.01)
"""
    source = step / "1" / "model.py"
    source.write_text(source.read_text().replace("        new = ", hold + "        new = "))

    def arrived():  # in this order, a request that moves on meanwhile is not counted twice
        return len(taken.read_text()) + metric(server, "nv_inference_pending_request_count", model=step.name)

    with ThreadPoolExecutor(4) as pool, free_server(slow) as server:
        toy = fsod_deploy.load(getattr(server, protocol), connection=Connection(retries=0))
        futures = [pool.submit(toy.predict, IMAGE) for _ in range(4)]
        assert eventually(lambda: arrived() == 4)
        assert not any(future.done() for future in futures)
    with toy:
        assert [len(future.result()) for future in futures] == [2] * 4


def busy_trunk(constants, first=""):
    """The toy's trunk, which also squares a matrix of `sides`."""
    busywork = f"""{first}
    plain = Div(means, white)
    mean = ReduceMean<keepdims=0>(plain)
    square = Expand(mean, sides)
    product = MatMul(square, square)
    total = ReduceMean<keepdims=0>(product)
    nothing = Sub(total, total)
    scores = Add(plain, nothing)"""
    return writer_of(TRUNK.replace("scores = Div(means, white)", busywork).replace("<int64", f"<{constants}, int64"))


def test_a_stop_with_a_full_queue_fails_no_request_that_was_let_in(tmp_path):
    export_toy(tmp_path, write_trunk=busy_trunk("int64[2] sides = {1800,1800}"), max_batch=1)
    busy = []

    def until_refused(url):
        for _ in range(20_000):
            answer = urllib3.request("POST", url, json={"inputs": [INPUT]}, retries=False, timeout=60)
            if b"maximum queue size" in answer.data:
                assert answer.status == 503
                busy.append(time.sleep(0.005))
            elif answer.status != 200:
                return answer.json()["error"]
        return "never refused"

    with ThreadPoolExecutor(12) as pool, free_server(tmp_path, max_queue=6) as server:
        endings = pool.map(until_refused, [f"{server.http_url}/v2/models/toy/infer"] * 12)
        assert eventually(lambda: len(busy) >= 50)
    assert [ending for ending in endings if "The server is stopping" not in ending] == []


def test_a_stop_waits_for_a_request_that_another_instance_could_overtake(tmp_path):
    """The trunk has two instances, as on two GPUs, and is slow on a flat image alone."""
    constants = "int64[2] many = {3000,3000}, int64[2] few = {1,1}, int32 flat = {8}"
    choice = "least = ReduceMin<keepdims=0>(size) slow = Equal(least, flat) sides = Where(slow, many, few)"
    steps = export_toy(tmp_path, write_trunk=busy_trunk(constants, choice), max_batch=1).steps
    config = read_config(tmp_path / steps.trunk)
    config.instance_group[0].count = 2
    (tmp_path / steps.trunk / CONFIG_FILE).write_text(format_config(config))
    with ThreadPoolExecutor(1) as pool, free_server(tmp_path) as server:
        toy = fsod_deploy.load(server.grpc_url, connection=Connection(retries=0))
        future = pool.submit(toy.predict, encode(halves(height=16)), 0.1)
        assert eventually(lambda: metric(server, "nv_inference_request_success_total", model=steps.preprocess))
    with toy:
        assert len(future.result()) == 2


def test_a_parameter_that_is_not_text_fails_only_its_own_request(slow):
    good = json.dumps({"parameters": {"threshold": "0.3"}, "inputs": [INPUT]}).encode()
    bodies = [good, good, good.replace(b'"0.3"', b'"0.3\xb0"'), good]
    with free_server(slow) as server, ThreadPoolExecutor(4) as pool:
        url = f"{server.http_url}/v2/models/toy/infer"
        statuses = list(pool.map(lambda body: urllib3.request("POST", url, body=body).status, bodies))
    assert statuses == [200, 200, 400, 200]


def test_a_temporary_folder_that_triton_would_split_is_refused(slow, tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.mktemp("temporary") / "a b").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(FsodError, match="Set TMPDIR"), free_server(slow):
        pass
