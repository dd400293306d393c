"""The ASGI application on `--http-port`. It passes `/v2` on to Triton, and checks each body as it streams through."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from .json_guard import JsonGuard
from .room import STALL_SECONDS, Inflater, Place, Refusal, Room
from .triton_http import Answer, TritonHttp
from .upstream import NOT_READY, Upstream

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]

_INFERENCE = re.compile(r"/v2/models/[^/]+(?:/versions/\d+)?/(infer|generate|generate_stream)")
_NOT_UNDERSTOOD = re.compile(rb"Unable to parse|failed to parse|attempt to access")  # which Triton calls its own fault
_JSON_LENGTH = b"inference-header-content-length"


class HttpFront:
    def __init__(self, upstream: Upstream, room: Room, triton: TritonHttp) -> None:
        self._upstream, self._room, self._triton = upstream, room, triton

    async def __call__(self, scope: _Message, receive: _Receive, send: Callable[[_Message], Awaitable[None]]) -> None:
        try:
            answer = await self._answer(scope, receive)
        except Refusal as refusal:
            healing = (scope["path"], refusal.status) == ("/v2/health/live", 503)  # `serve` exits if that fails
            answer = Answer(200) if healing else _error(refusal.status, str(refusal))
        headers = [*answer.headers, (b"content-length", b"%d" % len(answer.body))]
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        await send({"type": "http.response.body", "body": answer.body})

    async def _answer(self, scope: _Message, receive: _Receive) -> Answer:
        path, headers = scope["path"], dict(scope["headers"])
        if path != "/v2" and not path.startswith("/v2/"):
            raise Refusal(404, "There is no such route. A task answers at /v2/models/TASK/infer.")
        if scope["method"] not in ("GET", "POST"):
            raise Refusal(405, "Use GET or POST.")
        if path == "/v2/health/ready" and not self._upstream.is_whole():
            raise Refusal(503, NOT_READY)
        inference = _INFERENCE.fullmatch(path)
        tensors = bool(inference and inference[1] == "infer")
        if b"transfer-encoding" not in headers:
            headers.setdefault(b"content-length", b"0")
        size = _number(headers, b"content-length") or 0
        place = Place(self._room, size, inference=bool(inference), queued=bool(inference))
        try:
            return await self._forward(scope, headers, _checked(_pieces(receive), place, headers, tensors))
        finally:
            place.leave()

    async def _forward(self, scope: _Message, headers: dict[bytes, bytes], body: AsyncIterator[bytes]) -> Answer:
        if (address := self._upstream.address) is None:
            raise Refusal(503, NOT_READY)
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        try:
            answer = await self._triton.request(address, b"%s %s" % (scope["method"].encode(), target), headers, body)
        except OSError:
            raise Refusal(503, NOT_READY) from None
        if answer.status >= 500 and not self._upstream.is_whole():
            raise Refusal(503, NOT_READY)
        if answer.status == 500 and _NOT_UNDERSTOOD.search(answer.body):
            answer.status = 400
        if answer.status >= 400 and not answer.body:
            return _error(answer.status, f"{HTTPStatus(answer.status).phrase}.")
        return answer


async def _pieces(receive: _Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"The request paused for more than {STALL_SECONDS} s.") from None
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The request ended early.")
        more = message["more_body"]
        yield message["body"]


async def _checked(
    pieces: AsyncIterator[bytes], place: Place, headers: dict[bytes, bytes], tensors: bool
) -> AsyncIterator[bytes]:
    """The last piece waits for all checks, so Triton never has the whole of a refused body."""
    if (encoding := headers.get(b"content-encoding", b"identity")) not in (b"identity", b"gzip", b"deflate"):
        raise Refusal(415, "Content-Encoding must be gzip or deflate.")
    inflater, guard, size, last = None if encoding == b"identity" else Inflater(place), JsonGuard(), 0, b""
    json_left = json_length = _number(headers, _JSON_LENGTH) if tensors else None  # binary tensors follow that many
    async for piece in pieces:
        place.grow_to(size := size + len(piece))
        for plain in inflater.pieces(piece) if inflater else [piece]:
            guard.check(plain[:json_left])
            json_left = json_left and max(0, json_left - len(plain))
            if inflater:
                await asyncio.sleep(0)
        if piece:
            yield last
            last = piece
    if tensors and json_length != 0:  # 0 is for a bare image
        guard.check_tensors()
    yield last


def _number(headers: dict[bytes, bytes], name: bytes) -> int | None:
    if name in headers and not re.fullmatch(rb"[0-9]{1,18}", headers[name]):
        raise Refusal(400, f"The header {name.decode()} must be a number of bytes.")
    return int(headers[name]) if name in headers else None


def _error(status: int, message: str) -> Answer:
    headers = [(b"content-type", b"application/json"), *[(b"retry-after", b"1")] * (status == 503)]
    return Answer(status, headers, json.dumps({"error": message}).encode())
