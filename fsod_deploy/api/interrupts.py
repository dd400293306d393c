"""Putting off Ctrl-C for a moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """The handler of SIGINT or SIGTERM runs after the block. A second signal does not wait."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers = {int(stop): handler for stop in stops if callable(handler := signal.getsignal(stop))}
    pending: list[Callable[[], object]] = []

    def put_off(number: int, frame: FrameType | None) -> None:
        pending.append(partial(handlers[number], number, frame))
        if len(pending) > 1:
            pending.pop()()

    try:
        for stop in handlers:
            signal.signal(stop, put_off)
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
    for handle in pending:
        handle()
