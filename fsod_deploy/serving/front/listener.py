"""The thread in which the front listens, for as long as the server runs."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import uvicorn
from starlette.types import ASGIApp

from .app import application, metrics_application
from .grpc import relay
from .room import Room
from .triton_http import TritonHttp
from .upstream import Address, Upstream

_BACKLOG = 2048
_LAST_ANSWERS_SECONDS = 2
_IDLE_SECONDS = 3600  # Triton keeps an idle connection for ever, and its clients count on that


class Front:
    """It listens at `address`. Pages of the `origins` may call it from a browser."""

    def __init__(self, upstream: Upstream, room: Room, address: Address, origins: Sequence[str]) -> None:
        import uvloop

        self._upstream, self._room, self._origins = upstream, room, origins
        sockets = [socket.create_server((address.host, port), backlog=_BACKLOG) for port in address[1:]]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(*sockets)), name="front", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hand on the last answers, and close every connection. Triton's stop would wait for the idle ones."""
        self._stopping.set()
        self._thread.join()

    async def _serve(self, http: socket.socket, grpc: socket.socket, metrics: socket.socket) -> None:
        with closing(TritonHttp(self._upstream)) as triton, closing(TritonHttp(self._upstream, "metrics")) as counters:
            servers = {
                http: _server(application(triton, self._room, self._origins)),
                metrics: _server(metrics_application(counters)),
            }
            serving = asyncio.gather(*(server.serve([listener]) for listener, server in servers.items()))
            relaying = await asyncio.start_server(self._relay, sock=grpc, backlog=_BACKLOG)
            while not self._stopping.is_set():
                await asyncio.sleep(0.1)
            relaying.close()
            for server in servers.values():
                server.should_exit = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_ANSWERS_SECONDS):
                    while self._room.requests:
                        await asyncio.sleep(0.02)
            await serving

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.CancelledError):  # as the thread ends
            await relay(self._upstream, self._room, reader, writer)


def _server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",  # httptools takes headers of any size, and drops the body after Java's `Upgrade: h2c`
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    return uvicorn.Server(config)
