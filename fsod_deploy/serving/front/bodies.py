"""Reading an HTTP request's body, within its place in the room, and noticing that its client goes."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from starlette.types import Receive

from .room import STALL_SECONDS, Place, Refusal
from .services import Services
from .tickets import TICKET_HEADER

Headers = dict[bytes, bytes]


class Body:
    def __init__(self, receive: Receive, place: Place) -> None:
        self.place, self._receive = place, receive
        self.on_departure: Callable[[], object] | None = None
        """Called if the client goes between sending the last piece and `close`."""
        self.departed = False
        """Then its answer may be made of zeros, and says nothing about its images."""
        self._listening: asyncio.Task[None] | None = None

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        more, size = True, 0
        while more:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                raise Refusal(408, f"The request paused for more than {STALL_SECONDS} s.") from None
            if message["type"] == "http.disconnect":
                raise Refusal(400, "The request ended early.")
            more = message["more_body"]
            self.place.grow_to(size := size + len(message["body"]))
            yield message["body"]
        self.place.join_queue()
        if self.on_departure:
            self._listening = asyncio.create_task(self._listen(self.on_departure))

    async def _listen(self, on_departure: Callable[[], object]) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.departed = True
        on_departure()

    def close(self) -> None:
        self.place.leave()
        if self._listening:
            self._listening.cancel()


@contextmanager
def admitted(services: Services, headers: Headers, receive: Receive, *, inference: bool) -> Iterator[Body]:
    """Refuses from the headers alone, where they give the size. An inference gets its ticket put into them."""
    place = Place(services.room, number(headers, b"content-length") or 0, inference=inference, queued=inference)
    with closing(Body(receive, place)) as body:
        if inference:
            headers[TICKET_HEADER] = ticket = services.tickets.issue()
            body.on_departure = partial(services.tickets.cancel, ticket)
        yield body


def number(headers: Headers, name: bytes) -> int | None:
    if name in headers and not re.fullmatch(rb"[0-9]{1,18}", headers[name]):
        raise Refusal(400, f"The header {name.decode()} must be a number of bytes.")
    return int(headers[name]) if name in headers else None
