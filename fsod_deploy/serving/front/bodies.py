"""Reading an HTTP request's body, within its place in the room."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from starlette.types import Receive

from .room import STALL_SECONDS, Place, Refusal, Room

Headers = dict[bytes, bytes]


@contextmanager
def admitted(room: Room, headers: Headers, *, inference: bool) -> Iterator[Place]:
    """Refuses from the headers alone, where they give the size."""
    place = Place(room, number(headers, b"content-length") or 0, inference=inference, queued=inference)
    try:
        yield place
    finally:
        place.leave()


async def pieces(receive: Receive, place: Place) -> AsyncGenerator[bytes, None]:
    more, size = True, 0
    while more:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"The request paused for more than {STALL_SECONDS} s.") from None
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The request ended early.")
        more = message["more_body"]
        place.grow_to(size := size + len(message["body"]))
        yield message["body"]
    place.join_queue()


def number(headers: Headers, name: bytes) -> int | None:
    if name in headers and not re.fullmatch(rb"[0-9]{1,18}", headers[name]):
        raise Refusal(400, f"The header {name.decode()} must be a number of bytes.")
    return int(headers[name]) if name in headers else None
