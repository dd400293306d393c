"""How many requests, and how many of their bytes, are in the server at once."""

import zlib
from collections.abc import Iterator

from ...runtime import FULL_QUEUE

STALL_SECONDS = 30  # that a client may pause in the middle of a request
_OTHER_BYTES = 100_000  # the most of a request that is no inference
# Room is kept for small requests, so that one large request does not shut them out.
_SMALL_BYTES, _RESERVE = 10_000_000, 60_000_000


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
    """One request's share of the room, until it `leave`s. Unless `queued`, it gets in while the queue is full.

    It takes only the bytes that have come, and joins the queue when it is whole, so a slow client holds up no other.
    What will not fit is still refused at once, by the `size` that is announced.
    """

    def __init__(self, room: Room, size: int, *, inference: bool, queued: bool) -> None:
        self._room, self._inference, self._queued = room, inference, queued
        self._announced, self._size, self._waits = size, 0, False
        self._check_size(size)
        self._check_bytes(size)
        self._check_queue()

    def grow_to(self, size: int) -> None:
        if size > self._size:
            self._check_size(size)
            self._check_bytes(size)
            self._room.bytes += size - self._size
            self._size = size

    def join_queue(self) -> None:
        self._check_queue()
        self._waits = self._queued
        self._room.requests += self._waits

    def leave(self) -> None:
        self._room.requests -= self._waits
        self._room.bytes -= self._size
        self._room = Room(0, 0)  # so that it cannot take bytes that nobody would give back

    def _check_queue(self) -> None:
        if self._queued and self._room.requests >= self._room.max_requests:
            raise Refusal(503, f"{FULL_QUEUE}. Try again later.")

    def _check_bytes(self, size: int) -> None:
        most = self._room.max_bytes + _RESERVE * (max(size, self._announced) <= _SMALL_BYTES)
        if size and self._room.bytes - self._size + size > most:
            raise Refusal(503, f"{FULL_QUEUE}: other requests take the bytes that --max-body allows. Try again later.")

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
            while piece := self._zlib.decompress(data, 1 << 20):
                self._size += len(piece)
                self._place.grow_to(self._size)
                yield piece
                data = self._zlib.unconsumed_tail
        except zlib.error as error:
            raise Refusal(400, f"The request cannot be decompressed ({error}).") from None
        if self._zlib.unused_data:
            raise Refusal(400, "The request goes on after its compressed data.")
