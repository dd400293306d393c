"""Keeping transformers' own progress bars out of our output."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils.logging import set_tqdm_hook


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hide the bar for reading weights, which takes a moment. Downloads have a bar of their own, which stays."""
    previous = set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
