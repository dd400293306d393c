"""Limits on JSON, kept while it arrives. Triton's parser recurses until it crashes, and takes 16 bytes a value."""

from itertools import accumulate

from .room import Refusal

MAX_DEPTH = 32
MAX_STRUCTURE = 200_000  # characters that are neither white space nor inside a string

_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - _STEPS.keys())


class JsonGuard:
    """It parses nothing. Triton stops at the first fault, so only text that is valid so far must be judged right."""

    def __init__(self) -> None:
        self._in_string = self._escaping = False
        self._depth = self._structure = 0

    def check(self, piece: bytes) -> None:
        if self._escaping:
            piece = b"\\" + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping = piece.endswith(b"\\")
        parts = piece.split(b'"') if b'"' in piece else [piece]
        outside = b"".join(parts[self._in_string :: 2]).translate(None, b" \t\r\n")
        self._in_string ^= len(parts) % 2 == 0
        steps = map(_STEPS.__getitem__, outside[:MAX_STRUCTURE].translate(None, _NOT_BRACKETS))
        for self._depth in accumulate(steps, initial=self._depth):  # noqa: B020
            if self._depth > MAX_DEPTH:
                raise Refusal(400, f"The request's JSON is nested more than {MAX_DEPTH} deep.")
        self._structure += len(outside) + len(parts) - 1
        if self._structure > MAX_STRUCTURE:
            raise Refusal(
                400,
                f"The request's JSON has more than {MAX_STRUCTURE:,} characters outside its strings. "
                "Send an image as one base64 string, not as numbers.",
            )
