"""Showing text that holds users' names: a terminal must not obey it, and must not fail on it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# Control codes but for tab and newline, the marks that reverse text, and the undecodable bytes of a file's name.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# How tqdm, which other libraries' downloads use, begins a redraw and moves up a line.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z")


def printable(text: str, encoding: str | None = None) -> str:
    """With backslash escapes in place of control codes, and of the characters that `encoding` lacks."""
    text = _UNPRINTABLE.sub(lambda code: f"\\x{n:02x}" if (n := ord(code[0])) < 256 else f"\\u{n:04x}", text)
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


class _Filtered:
    """A text stream that only writes what is printable. It has no `buffer`, by which click would go round it."""

    def __init__(self, stream: TextIO, *, bars: bool) -> None:
        self._stream, self.unfiltered, self._bars = stream, unfiltered(stream), bars

    def write(self, text: str) -> int:
        redraws = self._bars and _REDRAW.match(text)
        self._stream.write(text if redraws else printable(text, self.unfiltered.encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":
            raise AttributeError(name)
        return getattr(self._stream, name)


def unfiltered(stream: TextIO) -> TextIO:
    """For a table or a progress bar, which has control codes of its own and makes its text printable itself."""
    return getattr(stream, "unfiltered", stream)


def filter_stderr_again() -> None:
    """rich's progress bar puts a stream of its own in place of a filtered stderr, until it ends."""
    if hasattr(sys.stderr, "unfiltered"):
        vars(sys)["stderr"] = _Filtered(sys.stderr, bars=True)


@contextmanager
def printable_output() -> Iterator[None]:
    """Filter all that is written to stdout and stderr."""
    before = {name: stream for name in ("stdout", "stderr") if (stream := getattr(sys, name))}  # it may be closed
    streams = {name: _Filtered(stream, bars=name == "stderr") for name, stream in before.items()}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, stream in streams.items():
            if getattr(sys, name) is stream:  # after a broken pipe, click has put a quiet one there
                setattr(sys, name, before[name])
