"""Checks on a request's JSON, made while it arrives and without keeping its images.

Triton's parser recurses until it crashes, takes 16 bytes a value, and allocates whatever shape a tensor claims.
"""

import json
from collections.abc import Container
from itertools import accumulate
from math import prod
from typing import Any

from .room import Refusal

MAX_DEPTH = 32
MAX_STRUCTURE = 200_000  # characters that are neither white space nor inside a string
_KEPT_STRING = 100  # longer ones cannot be a key that Triton knows, however they are escaped

_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - _STEPS.keys())


class JsonGuard:
    """Triton stops at the first fault, so only text that is valid so far must be judged right."""

    def __init__(self) -> None:
        self._outline = bytearray()  # the document, with its long strings left empty
        self._string: bytes | None = None  # the start of the one that is open
        self._escaping = False
        self._depth = self._structure = 0

    def check(self, piece: bytes) -> None:
        if self._escaping:
            piece = b"\\" + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"_").replace(b'\\"', b"_")
        self._escaping = piece.endswith(b"\\")
        for quotes, part in enumerate(piece.removesuffix(b"\\").split(b'"', MAX_STRUCTURE + 1)):
            if quotes:
                self._pass_quote()
            if self._string is None:
                self._add_structure(part.translate(None, b" \t\r\n"))
            elif len(self._string) <= _KEPT_STRING:
                self._string += part[: _KEPT_STRING + 1]

    def _pass_quote(self) -> None:
        if self._string is not None:
            self._outline += b'"%s"' % (self._string if len(self._string) <= _KEPT_STRING else b"")
        self._string = b"" if self._string is None else None
        self._structure += 1

    def _add_structure(self, text: bytes) -> None:
        steps = map(_STEPS.__getitem__, text[:MAX_STRUCTURE].translate(None, _NOT_BRACKETS))
        for self._depth in accumulate(steps, initial=self._depth):  # noqa: B020
            if self._depth > MAX_DEPTH:
                raise Refusal(400, f"The request's JSON is nested more than {MAX_DEPTH} deep.")
        self._structure += len(text)
        if self._structure > MAX_STRUCTURE:
            raise Refusal(
                400,
                f"The request's JSON has more than {MAX_STRUCTURE:,} characters outside its strings. "
                "Send an image as one base64 string, not as numbers.",
            )
        self._outline += text

    def check_tensors(self) -> None:
        """At the end of an inference request: each tensor has as many values as its shape says."""
        try:
            # Of two equal keys, Triton takes the first.
            request = json.loads(self._outline.decode("latin-1"), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
            tensors = [(list(each["shape"]), each.get("data")) for each in request["inputs"]]
            for output in request.get("outputs", ()):
                refuse_classification(output.get("parameters", ()))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise Refusal(400, 'The request is not JSON with "inputs" that have shapes, and valid "outputs".') from None
        for shape, data in tensors:
            if not 0 < len(shape) <= MAX_DEPTH or not all(type(side) is int and 0 < side < 2**31 for side in shape):
                raise Refusal(400, "A tensor's shape must be a list of positive whole numbers, such as [1, 1].")
            if data is not None and _count(data) != prod(shape):
                raise Refusal(400, f"A tensor of shape {shape} has {_count(data)} values.")


def refuse_classification(parameters: Container[str]) -> None:
    """Asked to rank text, Triton divides by zero."""
    if "classification" in parameters:
        raise Refusal(400, "An output takes no parameter classification. Detections come sorted by score.")


def _count(data: Any) -> int:
    return sum(map(_count, data)) if isinstance(data, list) else 1
