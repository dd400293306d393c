"""Latency, scores and drift in the metrics, doubtful images, and the work of clients that have gone."""

import base64
import gzip
import queue
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import grpc

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data import list_images
from fsod_deploy.runtime import DriftReference, appearance_of
from fsod_deploy.serving.front import doubtful, monitor
from tests.export.toy import encode, export_toy, halves
from tests.serving.support import eventually, free_server, metric
from tests.serving.test_front import GOOD, IMAGE, INFER, LARGE, decoding_held, post, request_for, scratch_of, tensor
from tests.serving.test_hangs import detect


@pytest.fixture(scope="module")
def keeping(tmp_path_factory):
    """`toy` was trained on images like `halves()`. `plain` has no reference, like a task of an earlier release."""
    repository, folder = tmp_path_factory.mktemp("keeping"), tmp_path_factory.mktemp("doubtful") / "new"
    export_toy(repository, drift_reference=DriftReference.of([halves()] * 3, None))
    export_toy(repository, "plain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor, "_SHARE", 1000)  # every image is sampled, however busy the machine is
        patch.setattr(monitor, "_WINDOW", 12)
        with free_server(repository, device="cpu", keep_doubtful=folder) as server:
            server.folder = folder
            server.kept = lambda task: {file.read_bytes(): file.name for file in (folder / task).glob("[!.]*")}
            yield server


def as_json(server, image):
    body = gzip.compress(request_for(base64.b64encode(image).decode()))
    assert post(server, body, Content_Encoding="gzip", Accept_Encoding="gzip").status == 200


def bare(server, image):
    assert post(server, image, Inference_Header_Content_Length="0").status == 200


def over_http(server, image):
    with fsod_deploy.load(f"{server.http_url}/toy") as toy:
        toy.predict(image)


def with_all_tasks(server, image):
    with fsod_deploy.load_tasks(server.grpc_url, ["toy", "plain"]) as tasks:
        tasks.predict(image)


def over_grpc(server, image):
    outputs = list(map(grpc.InferRequestedOutput, ("scores", "labels")))
    with grpc.InferenceServerClient(server.grpc_url[7:]) as client:
        client.infer("toy", tensor(image), outputs=outputs, compression_algorithm="gzip")


def on_a_stream(server, image):
    errors = queue.Queue()
    with grpc.InferenceServerClient(server.grpc_url[7:]) as client:
        client.start_stream(lambda result, error: errors.put(error))
        for sent in (b"\xff no image", image):
            client.async_stream_infer("toy", tensor(sent))
        assert [errors.get(timeout=60) is None for _ in range(2)] == [False, True]


@pytest.mark.parametrize("send", [detect, as_json, bare, over_http, with_all_tasks, over_grpc, on_a_stream])
def test_every_protocol_is_counted_measured_and_kept(keeping, send):
    def counts():
        names = "request_duration_seconds_count", "detection_score_count", "detection_score_sum"
        return np.array([metric(keeping, f"fsod_{name}", task="toy") for name in names])

    before, image = counts(), encode(halves(right=(0, 153, 0))) + send.__name__.encode()  # scores 1 and 0.6
    send(keeping, image)
    assert eventually(lambda: image in keeping.kept("toy"))
    assert counts() - before == pytest.approx([1, 2, 1.6], abs=0.03)
    assert keeping.kept("toy")[image].startswith("unsure-")
    assert 0 < metric(keeping, "fsod_request_duration_seconds_sum", task="toy") < 600


def test_only_doubtful_images_are_kept_as_they_came_and_prelabel_takes_them(keeping, tmp_path):
    unusual, empty = (
        encode(halves((255, 255, 255), (255, 255, 255)), "TIFF"),
        encode(halves((9,) * 3, (9,) * 3), "JPEG"),
    )
    for image, task in ((IMAGE, "toy"), (IMAGE, "plain?threshold=1"), (unusual, "plain"), (unusual, "toy")):
        assert detect(keeping, image, task).status == 200
    detect(keeping, base64.b64encode(empty), "plain")
    assert eventually(lambda: empty in keeping.kept("plain"))
    names = [keeping.kept(task).get(image, "") for task in ("toy", "plain") for image in (IMAGE, unusual, empty)]
    assert [name[:5] + name[-4:] for name in names] == ["", "unusutiff", "", "", "", "empty.jpg"]
    drafts = fsod_deploy.prelabel(f"{keeping.http_url}/plain", keeping.folder / "plain", tmp_path / "drafts")
    assert names[-1] in [Path(each.image).name for each in drafts.images]
    assert keeping.folder.stat().st_mode & 0o077 == 0


def test_drift_follows_the_latest_images_where_a_task_has_a_reference(keeping):
    def drift_after(image):
        for task in ["plain", *["toy"] * 12]:
            assert detect(keeping, image, task).status == 200
        return lambda: metric(keeping, "fsod_drift", task="toy")

    drift = drift_after(encode(halves() // 2))
    assert eventually(lambda: drift() > 2 and metric(keeping, "fsod_image_shift", property="brightness") < -2)
    drift = drift_after(IMAGE)
    assert eventually(lambda: drift() < 0.1)
    assert metric(keeping, "fsod_sampled_images") == 12
    assert b'fsod_drift{task="plain"' not in urllib3.request("GET", keeping.metrics_url).data


def test_a_server_keeps_no_image_unless_it_is_asked_to(server, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, before = encode(halves(right=(0, 153, 0))), metric(server, "fsod_drift", task="toy")
    assert eventually(lambda: detect(server, image) and metric(server, "fsod_drift", task="toy") != before)
    files = [
        file for folder in (scratch_of(server), repository, tmp_path) for file in folder.rglob("*") if file.is_file()
    ]
    assert not any(file.stat().st_size == len(image) and file.read_bytes() == image for file in files)


def test_copies_of_requests_are_bounded_and_given_back(monkeypatch):
    monkeypatch.setattr(monitor, "_MOST_COPIED_BYTES", 10)
    shared = {}
    first, second = monitor.Watch(shared, sampled=True), monitor.Watch(shared, sampled=True)
    for watch in (first, second, second, second):
        watch.add(b"1234")
    assert (first.body, second.body, sum(shared.values())) == (b"1234", None, 4)
    del first, second, watch
    assert shared == {}


def test_the_folder_is_bounded_across_restarts_and_other_files_stay(tmp_path, monkeypatch):
    (own := tmp_path / "kept" / "toy" / "unsure-mine.png").parent.mkdir(parents=True)
    own.write_bytes(IMAGE)

    def keep(reason, *numbers):
        for number in numbers:
            doubtful.DoubtfulImages(tmp_path / "kept", 4, tmp_path / "repo").keep(
                "toy", reason, IMAGE + bytes([number])
            )
        return sorted(Path(path).name.partition("-")[0] for path in list_images([own.parent]) if path != str(own))

    assert keep("unsure", 0, 0) == keep("unusual", 0) == ["unsure"]
    assert keep("empty", *range(1, 20)) == ["empty", "empty", "empty", "unsure"]
    monkeypatch.setattr(doubtful, "MOST_BYTES", 2.5 * len(IMAGE))
    assert len(keep("unusual", 20)) == 2
    assert own.exists()


def test_a_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    for options, words in (
        ({"keep_doubtful": tmp_path / "file" / "below"}, "not a folder"),
        ({"keep_doubtful": tmp_path / "repo" / "toy"}, "in the repository"),
        ({"keep_doubtful": tmp_path, "bare": True}, "--bare"),
        ({"keep_doubtful": tmp_path, "max_doubtful": 0}, "at least 1"),
    ):
        with pytest.raises(FsodError, match=words):
            fsod_deploy.serve(tmp_path / "repo", **options)


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 40))
def test_images_do_not_drift_from_themselves(seed, height, width):
    rng = np.random.default_rng(seed)
    images = [rng.integers(0, top, (height, width, 3), np.uint8) for top in (1, 99, 256)]
    reference = DriftReference.of([*images, b"no image"], None)
    assert reference.drift([appearance_of(image, None) for image in images]) < 0.02
    assert DriftReference.of(images[:2], None) is None


@pytest.mark.parametrize("path", ["/detect/toy", INFER])
def test_the_zeros_that_stand_for_a_gone_clients_answer_are_not_counted(keeping, path):
    def counted():
        return metric(keeping, "fsod_request_duration_seconds_count", task="toy")

    before, gone = counted(), scratch_of(keeping) / "gone"
    with decoding_held(keeping) as is_held_up:
        with closing(HTTPConnection(keeping.http_url[7:])) as connection:
            connection.request("POST", path, request_for(base64.b64encode(LARGE).decode()) if path == INFER else LARGE)
            assert eventually(is_held_up)
            earlier = set(gone.iterdir())
        assert eventually(lambda: set(gone.iterdir()) > earlier)
    over_http(keeping, IMAGE)
    assert eventually(lambda: counted() > before)
    assert counted() == before + 1


def test_the_work_of_clients_that_have_gone_is_dropped(keeping):
    def passes():
        return metric(keeping, "fsod_detections_total", task="toy", **{"class": "red"})

    def send(path, body):
        connection = HTTPConnection(keeping.http_url[7:], timeout=60)
        connection.request("POST", path, body)
        return closing(connection)

    before, gone = passes(), scratch_of(keeping) / "gone"
    earlier = len(list(gone.iterdir()))
    with ExitStack() as staying:
        with decoding_held(keeping) as is_held_up:
            staying.enter_context(send("/detect/plain", LARGE))
            assert eventually(is_held_up)
            with (
                send("/detect/toy", IMAGE + bytes(300_000)),
                send(INFER, GOOD),
                grpc.InferenceServerClient(keeping.grpc_url[7:]) as client,
            ):
                call = client.async_infer("toy", tensor(IMAGE), lambda result, error: None)
                client.start_stream(lambda result, error: None)
                client.async_stream_infer("toy", tensor(IMAGE))
                last = staying.enter_context(send("/detect/toy", IMAGE))
                assert eventually(lambda: metric(keeping, "nv_inference_pending_request_count") == 5)
                call.cancel()
                client.stop_stream(cancel_requests=True)
            assert eventually(lambda: len(list(gone.iterdir())) == earlier + 4)
        assert last.getresponse().status == 200
    assert eventually(lambda: metric(keeping, "nv_inference_pending_request_count") == 0)
    assert passes() - before == 1
