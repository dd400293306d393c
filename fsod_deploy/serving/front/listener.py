"""The thread in which the front listens, for as long as the server runs."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import uvicorn

from .app import application
from .grpc import relay
from .room import Room
from .triton_http import TritonHttp
from .upstream import Upstream

_LAST_ANSWERS_SECONDS = 2
_IDLE_SECONDS = 3600  # Triton keeps an idle connection for ever, and its clients count on that


class Front:
    def __init__(
        self, upstream: Upstream, room: Room, host: str, http_port: int, grpc_port: int, origins: Sequence[str]
    ) -> None:
        import uvloop

        self._upstream, self._room, self._origins = upstream, room, origins
        self._http, self._grpc = (socket.create_server((host, port), backlog=2048) for port in (http_port, grpc_port))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()), name="front", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Hand on the last answers, and close every connection. Triton's stop would wait for the idle ones."""
        self._stopping.set()
        self._thread.join()

    async def _serve(self) -> None:
        with closing(TritonHttp(self._upstream)) as triton:
            config = uvicorn.Config(
                application(triton, self._room, self._origins),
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
            http = uvicorn.Server(config)
            serving = asyncio.create_task(http.serve([self._http]))
            grpc = await asyncio.start_server(self._relay, sock=self._grpc, backlog=2048)
            while not self._stopping.is_set():
                await asyncio.sleep(0.1)
            grpc.close()
            http.should_exit = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_ANSWERS_SECONDS):
                    while self._room.requests:
                        await asyncio.sleep(0.02)
            await serving

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.CancelledError):  # as the thread ends
            await relay(self._upstream, self._room, reader, writer)
