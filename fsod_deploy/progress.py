"""Progress and warnings, both on stderr."""

import logging
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

log = logging.getLogger("fsod_deploy")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar. Without a terminal, log a line at every quarter."""
    console = Console(stderr=True)
    if console.is_terminal:
        title = TextColumn("{task.description}", markup=False)
        remaining = TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(
            title, BarColumn(), MofNCompleteColumn(), remaining, console=console, redirect_stdout=False
        ) as bar:
            yield from bar.track(items, total=total, description=description)
        return
    total = total or length_hint(items)
    for done, item in enumerate(items, 1):
        yield item
        if total and 4 * done // total > 4 * (done - 1) // total:
            log.info("%s: %d/%d", description, done, total)
