"""The Triton behind the front, and writing to a peer that may be gone."""

import asyncio
from typing import NamedTuple, Protocol

from ...runtime import TaskRecord

NOT_READY = "The server is not ready: Triton is starting. Try again shortly."


class Address(NamedTuple):
    host: str
    http: int
    grpc: int
    metrics: int


class Upstream(Protocol):
    address: Address | None
    """None while Triton starts, or starts again."""

    def is_whole(self) -> bool:
        """Whether Triton and all its steps are alive just now."""
        ...

    def tasks(self) -> dict[str, TaskRecord]: ...


async def write(writer: asyncio.StreamWriter, *pieces: bytes) -> None:
    if writer.is_closing():  # uvloop would raise a RuntimeError
        raise ConnectionResetError
    writer.writelines(pieces)
    await writer.drain()
