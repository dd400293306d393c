"""Triton's own routes under `/v2`. Each body is checked as it streams through."""

import asyncio
import re
from collections.abc import AsyncIterator
from functools import partial
from http import HTTPStatus

from starlette.types import Receive, Scope

from .bodies import Body, Headers, admitted, number
from .json_guard import JsonGuard
from .messages import http_answer, http_request
from .monitor import Watch
from .room import Inflater, Refusal
from .services import Services
from .triton_http import JSON_LENGTH, Answer, TritonHttp
from .upstream import NOT_READY

READY = "/v2/health/ready"
_INFERENCE = re.compile(r"/v2/models/[^/]+(?:/versions/\d+)?/(infer|generate|generate_stream)")
_NOT_UNDERSTOOD = re.compile(rb"Unable to parse|failed to parse|attempt to access")  # which Triton calls its own fault


async def pass_on(triton: TritonHttp, services: Services, scope: Scope, receive: Receive) -> Answer:
    try:
        return await _forwarded(triton, services, scope, receive)
    except Refusal as refusal:
        # `serve` starts Triton again, and exits if that does not help. Its ports close before its death shows.
        if refusal.status == 503 and scope["path"] == "/v2/health/live":
            if not triton.upstream.is_live():
                raise Refusal(503, "The server has given up, and must be started again.") from None
            return Answer(200)
        raise


async def _forwarded(triton: TritonHttp, services: Services, scope: Scope, receive: Receive) -> Answer:
    path, headers = scope["path"], dict(scope["headers"])
    if scope["method"] not in ("GET", "POST"):
        raise Refusal(405, "Use GET or POST.")
    if path.startswith("/v2/health/") and not triton.upstream.is_whole():
        raise Refusal(503, NOT_READY)
    if path == READY and triton.upstream.is_stopping():
        raise Refusal(503, "The server is stopping.")
    if b"transfer-encoding" not in headers:
        headers.setdefault(b"content-length", b"0")
    inference = _INFERENCE.fullmatch(path)
    target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
    tensors = inference and inference[1] == "infer"
    watch = services.monitor.watch(number(headers, b"content-length") or 0) if tensors else None
    with admitted(services, headers, receive, inference=bool(inference)) as body:
        line = b"%s %s" % (scope["method"].encode(), target)
        answer = await triton.request(line, headers, _checked(body, headers, watch))
    if watch and answer.status == 200 and not body.departed:
        read_request = partial(http_request, number(headers, JSON_LENGTH))
        services.monitor.answered(watch, read_request, partial(http_answer, answer))
    if answer.status == 500 and _NOT_UNDERSTOOD.search(answer.body):
        answer.status = 400
    if answer.status >= 400 and not answer.body:
        raise Refusal(answer.status, f"{HTTPStatus(answer.status).phrase}.")
    return answer


async def _checked(body: Body, headers: Headers, watch: Watch | None) -> AsyncIterator[bytes]:
    """The last piece waits for all checks, so Triton never has the whole of a refused body. Tensors have a `watch`."""
    if (encoding := headers.get(b"content-encoding", b"identity")) not in (b"identity", b"gzip", b"deflate"):
        raise Refusal(415, "Content-Encoding must be gzip or deflate.")
    inflater, guard, last = None if encoding == b"identity" else Inflater(body.place), JsonGuard(), b""
    json_left = json_length = number(headers, JSON_LENGTH) if watch else None  # binary tensors follow that many
    async for piece in body.pieces():
        for plain in inflater.pieces(piece) if inflater else [piece]:
            guard.check(plain[:json_left])
            json_left = json_left and max(0, json_left - len(plain))
            if watch:
                watch.add(plain)
            if inflater:
                await asyncio.sleep(0)
        if piece:
            yield last
            last = piece
    if watch and json_length != 0:  # 0 is for a bare image
        guard.check_tensors()
    yield last
