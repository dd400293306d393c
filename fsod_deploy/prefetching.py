"""Loading the next images in the background, while the network works on these."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_DEPTH = 2


def prefetch(load: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, in order, with a few results made before they are asked for."""
    with ThreadPoolExecutor(_DEPTH) as pool:
        waiting: deque[Future[R]] = deque()
        for item in items:
            waiting.append(pool.submit(load, item))
            if len(waiting) > _DEPTH:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
