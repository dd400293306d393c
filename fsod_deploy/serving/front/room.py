"""How many requests, and how many of their bytes, are in the server at once."""

import zlib
from collections.abc import Iterator

from ...runtime import FULL_QUEUE

STALL_SECONDS = 30  # that a client may pause in the middle of a request
_OTHER_BYTES = 100_000  # the most of a request that is no inference
# Room is kept for small requests, so that one large request does not shut them out.
_SMALL_BYTES, _RESERVE = 1_000_000, 32_000_000


class Refusal(Exception):
    """`status` is HTTP's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Room:
    """Used from one thread. Beside the `max_queue` requests that wait, one runs."""

    def __init__(self, max_queue: int, max_bytes: int) -> None:
        self.max_requests, self.max_bytes = max_queue + 1, max_bytes
        self.requests = self.bytes = 0


class Place:
    """One request's share of the room, until it `leave`s. Unless `queued`, it gets in while the queue is full."""

    def __init__(self, room: Room, size: int, *, inference: bool, queued: bool) -> None:
        self._room, self._queued, self._size = room, queued, 0
        self._inference = inference
        self._check_size(size)
        if queued and room.requests >= room.max_requests:
            raise Refusal(503, f"{FULL_QUEUE}. Try again later.")
        self.grow_to(size)
        room.requests += queued

    def grow_to(self, size: int) -> None:
        if (more := size - self._size) <= 0:
            return
        self._check_size(size)
        if self._room.bytes + more > self._room.max_bytes + _RESERVE * (size <= _SMALL_BYTES):
            raise Refusal(
                503, f"{FULL_QUEUE}: other requests take the {self._room.max_bytes:,} bytes. Try again later."
            )
        self._room.bytes += more
        self._size = size

    def leave(self) -> None:
        self._room.requests -= self._queued
        self._room.bytes -= self._size
        self._room = Room(0, 0)  # so that it cannot take bytes that nobody would give back

    def _check_size(self, size: int) -> None:
        if size > (most := self._room.max_bytes if self._inference else _OTHER_BYTES):
            advice = " Send fewer or smaller images, or raise `serve --max-body`." * self._inference
            raise Refusal(413, f"The request has more than {most:,} bytes.{advice}")


class Inflater:
    """What gzip or deflate hides from the limits, a piece at a time. It is charged to a request's `place`."""

    def __init__(self, place: Place) -> None:
        self._place, self._size = place, 0
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header

    def pieces(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._zlib.decompress(data, _SMALL_BYTES):
                self._size += len(piece)
                self._place.grow_to(self._size)
                yield piece
                data = self._zlib.unconsumed_tail
        except zlib.error as error:
            raise Refusal(400, f"The request cannot be decompressed ({error}).") from None
        if self._zlib.unused_data:
            raise Refusal(400, "The request goes on after its compressed data.")
