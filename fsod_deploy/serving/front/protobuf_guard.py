"""Checks on a gRPC inference request. Parsed, two bytes of an empty field become a hundred, so it is measured first."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest

from .json_guard import MAX_STRUCTURE, refuse_classification
from .room import Refusal

# By field number, the ways to an image's bytes: raw_input_contents, and inputs.contents.bytes_contents.
_IMAGES = (7,), (5, 5, 8)
_OUTPUTS = (6,)
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def check_request(message: memoryview) -> None:
    structure = 0
    try:
        for path, content in _fields(message, ()):
            structure += 2 + (0 if path in _IMAGES else len(content))
            if structure > MAX_STRUCTURE:
                raise Refusal(400, f"The request has more than {MAX_STRUCTURE:,} bytes that are not images.")
            if path == _OUTPUTS:
                refuse_classification(
                    ModelInferRequest.InferRequestedOutputTensor.FromString(bytes(content)).parameters
                )
    except (DecodeError, IndexError, KeyError):
        raise Refusal(400, "The request is no valid ModelInferRequest.") from None


def _fields(message: memoryview, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], memoryview]]:
    """A field that may hold an image comes empty, followed by its own fields."""
    while message:
        key, message = _varint(message)
        inner, wire_type, length = (*path, key >> 3), key & 7, 0
        if wire_type in (0, 2):
            number, message = _varint(message)
            length = number if wire_type == 2 else 0
        else:
            length = _FIXED_BYTES[wire_type]
        content, message = message[:length], message[length:]
        if any(way[: len(inner)] == inner != way for way in _IMAGES):
            yield inner, content[:0]
            yield from _fields(content, inner)
        else:
            yield inner, content


def _varint(message: memoryview) -> tuple[int, memoryview]:
    number = 0
    for at in range(10):
        number |= (message[at] & 127) << 7 * at
        if message[at] < 128:
            return number, message[at + 1 :]
    raise DecodeError
