"""A function that an export traces once, however often it is called.

`torch.export` takes seconds for each size that comes with the data, so a pass that has dozens would take minutes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

SUBGRAPH_DOMAIN = "fsod_deploy"
# By the operator type of the nodes that stand for them.
SUBGRAPHS: dict[str, Callable[..., Tensor]] = {}


def as_subgraph(function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
    """`function(*inputs)`, which has that `shape`. All are float32, with a batch axis and an otherwise fixed shape."""
    if not torch.compiler.is_exporting():
        return function(*inputs)
    name = function.__name__.strip("_")
    SUBGRAPHS[name] = function
    return torch.onnx.ops.symbolic(f"{SUBGRAPH_DOMAIN}::{name}", inputs, dtype=torch.float32, shape=shape, version=1)
