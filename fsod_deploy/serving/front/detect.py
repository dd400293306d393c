"""`POST /detect/TASK`: an image in, compact JSON out."""

import asyncio
import json
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ...data import Size, upright_size
from ...errors import FsodError
from ...runtime import FULL_QUEUE, file_content, parse_threshold
from .bodies import admitted, pieces
from .room import Place, Refusal, Room
from .triton_http import JSON_LENGTH, TritonHttp

_HOW = "Send one image, as the body or as the file of the form's field `image`: curl -F image=@photo.jpg"
# One thread, as the size of a PNG with metadata behind its pixels is known only when it is decoded.
_SIZES = ThreadPoolExecutor(1, "sizes")


async def detect(triton: TritonHttp, room: Room, request: Request) -> dict[str, Any]:
    if (task := request.path_params["task"]) not in (tasks := triton.upstream.tasks()):
        raise Refusal(404, f"There is no task {task!r}. Choose one of: {', '.join(tasks)}.")
    parameters = _parameters(request)
    with admitted(room, dict(request.scope["headers"]), inference=True) as place:
        image = await _image(request, place)
        answer = await _infer(triton, task, image, parameters)
        size = await asyncio.get_running_loop().run_in_executor(_SIZES, _size, image)
    found = {output["name"]: output["data"] for output in answer["outputs"]}
    detections = [
        {
            "label": found["labels"][row],
            "score": round(found["scores"][row], 5),
            "box": [round(edge, 2) for edge in found["boxes"][4 * row : 4 * row + 4]],
        }
        for row in range(found["count"][0])
    ]
    version = int(answer["model_version"])
    return {"task": task, "version": version, "width": size.width, "height": size.height, "detections": detections}


def _parameters(request: Request) -> dict[str, str]:
    if unknown := request.query_params.keys() - {"threshold"}:
        raise Refusal(400, f"There is no parameter {min(unknown)!r}. The only one is threshold.")
    try:
        return {name: repr(parse_threshold(value)) for name, value in request.query_params.items()}
    except FsodError as error:
        raise Refusal(400, str(error)) from None


async def _image(request: Request, place: Place) -> bytes:
    body = pieces(request.receive, place)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        if not (image := b"".join([piece async for piece in body])):
            raise Refusal(400, f"The request is empty. {_HOW}")
        return image
    try:
        form = await MultiPartParser(request.headers, body, max_files=8, max_fields=8).parse()
    except (MultiPartException, ValueError):
        raise Refusal(400, f"The form cannot be read. {_HOW}") from None
    try:
        match form.getlist("image"):
            case [UploadFile() as file] if "threshold" not in form:
                return await file.read()
            case [UploadFile()]:
                raise Refusal(400, "The threshold goes into the address: /detect/TASK?threshold=0.3")
        raise Refusal(400, _HOW)
    finally:
        await form.close()


async def _infer(triton: TritonHttp, task: str, image: bytes, parameters: dict[str, str]) -> dict[str, Any]:
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "parameters": {"binary_data_size": 4 + len(image)}}
    header = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()

    async def body() -> AsyncIterator[bytes]:
        yield header + len(image).to_bytes(4, "little")
        yield image

    headers = {JSON_LENGTH: b"%d" % len(header), b"content-length": b"%d" % (len(header) + 4 + len(image))}
    answer = await triton.request(f"POST /v2/models/{task}/infer".encode(), headers, body())
    document = json.loads(answer.body)
    if answer.status != 200:
        message = document["error"].removeprefix(f"in ensemble '{task}', ").removeprefix("Image 1 of 1: ")
        # A step that fails on one image, as when its NMS does not converge, gives 500.
        raise Refusal(503 if FULL_QUEUE in message else 422 if answer.status == 500 else answer.status, message)
    return document


def _size(image: bytes) -> Size:
    return upright_size(file_content(image))
