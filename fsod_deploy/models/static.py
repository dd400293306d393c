"""Running a network with shapes that do not depend on the data, as an exported graph and a CUDA graph both need."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Constants = dict[object, Tensor]

_constants: ContextVar[Constants | None] = ContextVar("constants", default=None)


@contextmanager
def static_shapes(constants: Constants) -> Iterator[None]:
    """The first pass fills `constants`, so that later ones copy nothing to the device."""
    token = _constants.set(constants)
    try:
        yield
    finally:
        _constants.reset(token)


def is_static() -> bool:
    return torch.onnx.is_in_onnx_export() or _constants.get() is not None


def kept_constants() -> Constants | None:
    return _constants.get()
