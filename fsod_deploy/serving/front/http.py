"""The ASGI application on `--http-port`. It passes `/v2` on to Triton, and checks each body as it streams through."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from .json_guard import JsonGuard
from .room import SMALL_BYTES, STALL_SECONDS, Inflater, Place, Refusal, Room
from .upstream import NOT_READY, Upstream

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]

_INFERENCE = re.compile(r"/v2/models/[^/]+(?:/versions/\d+)?/(infer|generate|generate_stream)")
_JSON_LENGTH = "inference-header-content-length"
# These are about one connection, and do not cross to the next.
_HOP_HEADERS = frozenset({"connection", "expect", "host", "keep-alive", "te", "transfer-encoding", "upgrade"})


class _Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class HttpFront:
    def __init__(self, upstream: Upstream, room: Room, session: aiohttp.ClientSession) -> None:
        self._upstream, self._room, self._session = upstream, room, session

    async def __call__(self, scope: _Message, receive: _Receive, send: Callable[[_Message], Awaitable[None]]) -> None:
        try:
            answer = await self._answer(scope, receive)
        except Refusal as refusal:
            answer = _error(refusal.status, str(refusal))
        headers = [*answer.headers, (b"content-length", b"%d" % len(answer.body))]
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        await send({"type": "http.response.body", "body": answer.body})

    async def _answer(self, scope: _Message, receive: _Receive) -> _Answer:
        path = scope["path"]
        if path != "/v2" and not path.startswith("/v2/"):
            raise Refusal(404, "There is no such route. A task answers at /v2/models/TASK/infer.")
        if path == "/v2/health/live" and self._upstream.address is None:  # `serve` is at work on it
            return _Answer(200, [], b"")
        if path == "/v2/health/ready" and not self._upstream.is_whole():
            raise Refusal(503, NOT_READY)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        inference = _INFERENCE.fullmatch(path)
        json_length = _number(headers, _JSON_LENGTH) if inference and inference[1] == "infer" else None
        size = _number(headers, "content-length") or 0
        place = Place(self._room, size, inference=bool(inference), queued=bool(inference))
        try:
            body = _Body(receive, place, headers.get("content-encoding", "identity"), json_length)
            return await self._forward(scope, headers, body)
        finally:
            place.leave()

    async def _forward(self, scope: _Message, headers: dict[str, str], body: "_Body") -> _Answer:
        start = await body.start()
        if (address := self._upstream.address) is None:
            raise Refusal(503, NOT_READY)
        path, query = scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")
        url = URL.build(
            scheme="http", host=address.host, port=address.http, path=path, query_string=query, encoded=True
        )
        passed = {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
        data = start if body.complete else body.rest(start)
        try:
            async with self._session.request(
                scope["method"], url, headers=passed, data=data or None, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.ClientError:
            raise body.refusal or Refusal(503, NOT_READY) from None
        except ValueError as error:
            raise Refusal(400, f"The request cannot be passed on ({error}).") from None
        if response.status >= 500 and not self._upstream.is_whole():
            raise Refusal(503, NOT_READY)
        if response.status >= 400 and not content:
            return _error(response.status, f"{response.reason}.")
        dropped = {*_HOP_HEADERS, "content-length"}
        kept = [(name, value) for name, value in response.raw_headers if name.decode().lower() not in dropped]
        return _Answer(response.status, kept, content)


class _Body:
    """No piece is handed on before it is checked, so Triton never has the whole of a refused body."""

    def __init__(self, receive: _Receive, place: Place, encoding: str, json_length: int | None) -> None:
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(415, "Content-Encoding must be gzip or deflate.")
        self.complete = False
        self.refusal: Refusal | None = None  # aiohttp wraps what `rest` raises
        self._receive, self._place, self._size = receive, place, 0
        self._inflater = None if encoding == "identity" else Inflater(place)
        self._guard, self._json_left = JsonGuard(), json_length

    async def start(self) -> bytes:
        """All of a small body."""
        pieces = []
        while not self.complete and self._size < SMALL_BYTES:
            pieces.append(await self._next())
        return b"".join(pieces)

    async def rest(self, start: bytes) -> AsyncIterator[bytes]:
        yield start
        try:
            while not self.complete:
                yield await self._next()
        except Refusal as refusal:
            self.refusal = refusal
            raise

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise Refusal(408, f"The request paused for more than {STALL_SECONDS} s.") from None
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The request ended early.")
        piece, self.complete = message["body"], not message["more_body"]
        self._size += len(piece)
        self._place.grow_to(self._size)
        if self._inflater is None:
            self._check(piece)
        else:
            for plain in self._inflater.pieces(piece):
                self._check(plain)
                await asyncio.sleep(0)
        return piece

    def _check(self, plain: bytes) -> None:
        """Binary tensors may follow the JSON."""
        self._guard.check(plain[: self._json_left])
        if self._json_left is not None:
            self._json_left = max(0, self._json_left - len(plain))


def _number(headers: dict[str, str], name: str) -> int | None:
    if name not in headers:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", text := headers[name].strip()):
        raise Refusal(400, f"The header {name} must be a number of bytes.")
    return int(text)


def _error(status: int, message: str) -> _Answer:
    headers = [(b"content-type", b"application/json"), *[(b"retry-after", b"1")] * (status == 503)]
    return _Answer(status, headers, json.dumps({"error": message}).encode())
