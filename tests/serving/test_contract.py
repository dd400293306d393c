"""The served model, as a client sees it that knows nothing of fsod-deploy."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import urllib3
from tritonclient import grpc

from tests.export.toy import CLASSES, encode, halves

IMAGE = encode(halves())


def post(server, *images, **parameters):
    data = [base64.b64encode(image).decode() if isinstance(image, bytes) else image for image in images]
    inputs = [{"name": "image", "datatype": "BYTES", "shape": [len(data), 1], "data": data}]
    url = f"{server.http_url}/v2/models/toy/infer"
    response = urllib3.request("POST", url, json={"inputs": inputs, "parameters": parameters}, timeout=30)
    if response.status != 200:
        return response.status, response.json()["error"]
    return 200, {each["name"]: np.reshape(each["data"], each["shape"]).tolist() for each in response.json()["outputs"]}


def test_the_tensors_are_the_documented_ones(server):
    metadata = urllib3.request("GET", f"{server.http_url}/v2/models/toy").json()
    assert metadata["versions"] == ["2"]
    assert [tuple(tensor.values()) for tensor in metadata["inputs"] + metadata["outputs"]] == [
        ("image", "BYTES", [-1, 1]),
        ("boxes", "FP32", [-1, 5, 4]),
        ("scores", "FP32", [-1, 5]),
        ("classes", "INT32", [-1, 5]),
        ("labels", "BYTES", [-1, 5]),
        ("count", "INT32", [-1, 1]),
    ]


def test_rows_are_padded_and_an_empty_image_counts_zero(server):
    _, outputs = post(server, IMAGE, encode(np.zeros((50, 70, 3), np.uint8)))
    assert outputs["count"] == [[2], [0]]
    assert outputs["labels"] == [[*CLASSES[:2], "", "", ""], [""] * 5]
    assert outputs["classes"] == [[0, 1, -1, -1, -1], [-1] * 5]
    assert outputs["boxes"][0] == [[0, 0, 48, 64], [48, 0, 96, 64], *[[0] * 4] * 3]
    np.testing.assert_allclose(outputs["scores"], [[1, 0.8, 0, 0, 0], [0] * 5], atol=0.01)  # resizing blurs the middle


def test_base64_may_be_wrapped_or_a_data_url(server):
    wrapped = base64.encodebytes(IMAGE).decode()
    assert post(server, wrapped) == post(server, f"data:image/png;base64,{wrapped}") == post(server, IMAGE)


def test_a_raw_file_may_be_the_whole_request(server):
    header = "Inference-Header-Content-Length"
    response = urllib3.request("POST", f"{server.http_url}/v2/models/toy/infer", body=IMAGE, headers={header: "0"})
    assert response.status == 200
    assert len(json.loads(response.data[: int(response.headers[header])])["outputs"]) == 5


@pytest.mark.parametrize(("threshold", "count"), [(0.9, 1), ("0.9", 1), (1, 0), (0, 5), ("0", 5), (0.15, 4)])
def test_the_threshold_is_a_number_or_its_text(server, threshold, count):
    content = encode(halves((250, 50, 30), (20, 200, 60)))
    assert post(server, content, threshold=threshold)[1]["count"] == [[count]]

    image = grpc.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[content]], object))
    with grpc.InferenceServerClient(server.grpc_url.removeprefix("grpc://")) as client:
        only_count = [grpc.InferRequestedOutput("count")]
        result = client.infer("toy", [image], outputs=only_count, parameters={"threshold": threshold})
    assert result.as_numpy("count").tolist() == [[count]]


def test_a_bad_request_fails_alone(server):
    good = post(server, IMAGE)
    cases = [
        (IMAGE, {}, None),
        (b"", {}, "not an image"),
        ("plain text!", {}, "not an image"),
        (IMAGE, {}, None),
        (encode(halves(), "JPEG")[:-60], {}, "cannot be read"),
        (IMAGE, {"threshold": "high"}, "'high'"),
        (IMAGE, {"threshold": 'a"b\\'}, "threshold must be"),
        (IMAGE, {"threshold": 1.5}, "from 0 to 1"),
        (IMAGE, {"threshold": True}, "from 0 to 1"),
    ] * 8
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda case: post(server, case[0], **case[1]), cases))
    for (_, _, message), (status, answer) in zip(cases, answers, strict=True):
        assert (status == 400 and message in answer) if message else (status, answer) == good, answer


def test_nms_that_has_not_settled_fails_the_request(server):
    status, message = post(server, encode(halves(height=1)))
    assert status == 500
    assert "did not converge" in message


def test_model_control_is_off(server):
    response = urllib3.request("POST", f"{server.http_url}/v2/repository/models/toy/unload", json={})
    assert response.status != 200
    assert post(server, IMAGE)[0] == 200
