"""`POST /detect/TASK`: an image in, compact JSON out."""

import asyncio
import base64
import io
import json
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from starlette.requests import Request

from ...data import Levels, Size, read_image, upright_size
from ...runtime import FULL_QUEUE, NMS_NOT_CONVERGED, file_content
from .bodies import admitted
from .choices import PARAMETERS, parse_choices
from .forms import form_parts
from .image_thread import ImageThread
from .messages import Outputs, Sent
from .room import Refusal
from .services import Services
from .tickets import TICKET_HEADER
from .triton_http import JSON_LENGTH, TritonHttp

_PREVIEW_SIDE = 1600
_HOW = "Send one image, as the body or in the form's field `image`: curl -F image=@photo.jpg"
# One thread, as the size of a PNG with metadata behind its pixels is known only when it is decoded.
_SIZES = ThreadPoolExecutor(1, "sizes")


async def detect(triton: TritonHttp, services: Services, request: Request) -> dict[str, Any]:
    if (task := request.path_params["task"]) not in (tasks := triton.upstream.tasks()):
        raise Refusal(404, f"There is no task {task!r}. Choose one of: {', '.join(tasks)}.")
    choices = parse_choices(request.query_params, tasks[task].decoding)
    parameters = {} if choices.threshold is None else {"threshold": repr(choices.threshold)}
    headers, watch, loop = dict(request.scope["headers"]), services.monitor.watch(), asyncio.get_running_loop()
    with admitted(services, headers, request.receive, inference=True) as body:
        watch.add(image := await _image(request, body.pieces()))
        answer = await _infer(triton, task, image, parameters, headers[TICKET_HEADER])
        size = await loop.run_in_executor(_SIZES, _size, image)
        result = {"task": task, "version": int(answer["model_version"]), "width": size.width, "height": size.height}
        if choices.preview:
            thread, levels = services.images, tasks[task].canvas.levels
            result["preview"] = await loop.run_in_executor(thread, _preview, thread, image, levels)
    found = {output["name"]: output["data"] for output in answer["outputs"]}

    def outputs() -> dict[str, Outputs]:  # before any filter, like those of the other protocols
        return {task: lambda name: np.array([found[name]])}

    if not body.departed:
        services.monitor.answered(watch, lambda content: Sent([content], parameters), outputs)
    detections = [
        {
            "label": found["labels"][row],
            "score": round(found["scores"][row], 5),
            "box": [round(edge, 2) for edge in found["boxes"][4 * row : 4 * row + 4]],
        }
        for row in range(found["count"][0])
        if choices.keeps(found["labels"][row], found["scores"][row])
    ]
    return result | {"detections": detections}


async def _image(request: Request, body: AsyncIterator[bytes]) -> bytes:
    if (content_type := request.headers.get("content-type", "")).lower().startswith("multipart/"):
        image = await _form_image(content_type, body)
    else:
        image = b"".join([piece async for piece in body])
    if not image:
        raise Refusal(400, f"The image is empty. {_HOW}")
    return image


async def _form_image(content_type: str, body: AsyncIterator[bytes]) -> bytes:
    try:
        parts = await form_parts(content_type, body)
    except ValueError:
        raise Refusal(400, f"The form cannot be read. {_HOW}") from None
    # .NET sends a part without a name, unless it is given one.
    if others := [name.decode(errors="replace") for name, _ in parts if name and name != b"image"]:
        if (field := others[0]) in PARAMETERS:
            raise Refusal(400, f"{field} is no field of the form. It goes into the address: /detect/TASK?{field}=...")
        raise Refusal(400, f"The form has an unknown field {field[:100]!r}. {_HOW}")
    if len(parts) != 1:
        raise Refusal(400, _HOW)
    return parts[0][1]


async def _infer(
    triton: TritonHttp, task: str, image: bytes, parameters: dict[str, str], ticket: bytes
) -> dict[str, Any]:
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "parameters": {"binary_data_size": 4 + len(image)}}
    header = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()

    async def body() -> AsyncIterator[bytes]:
        yield header + len(image).to_bytes(4, "little")
        yield image

    headers = {JSON_LENGTH: b"%d" % len(header), b"content-length": b"%d" % (len(header) + 4 + len(image))}
    answer = await triton.request(f"POST /v2/models/{task}/infer".encode(), headers | {TICKET_HEADER: ticket}, body())
    document = json.loads(answer.body)
    if answer.status != 200:
        raise _refusal(answer.status, document["error"].removeprefix(f"in ensemble '{task}', "))
    return document


def _refusal(status: int, reason: str) -> Refusal:
    """The last step gives 500 both for a fault of the server and when it fails on one image."""
    message = reason.removeprefix("Image 1 of 1: ")
    if status == 500 and (message != reason or NMS_NOT_CONVERGED in message):
        return Refusal(422, message)
    return Refusal(503 if FULL_QUEUE in message else status, message + f" {_HOW}" * ("not an image" in message))


def _size(image: bytes) -> Size:
    return upright_size(file_content(image))


def _preview(thread: ImageThread, image: bytes, levels: Levels | None) -> str:
    """As the detector saw it. Browsers cannot show every format, and do not turn each one upright."""

    def fitted(size: Size) -> Size:
        return Size(*(max(1, side * _PREVIEW_SIDE // max(*size, _PREVIEW_SIDE)) for side in size))

    with thread.decoding(content := file_content(image)):
        upright, size = read_image(content, fitted, levels=levels)
        upright = upright.resize(fitted(size)[::-1])
    upright.save(file := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
