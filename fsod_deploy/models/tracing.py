"""Tracing a graph that only ONNX Runtime will run, which may use its own operators and shapes that vary."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_tracing = ContextVar("cpu_graph", default=False)


@contextmanager
def cpu_graph(enabled: bool = True) -> Iterator[None]:
    token = _tracing.set(enabled)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_cpu_graph() -> bool:
    return _tracing.get()


class FusedAttention(torch.autograd.Function):
    """Of queries, keys and values [B, T, D]. Its kernel never stores the T x T weights."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        split = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        mixed = graph.op("com.microsoft::MultiHeadAttention", query, key, value, num_heads_i=heads)
        return mixed.setType(query.type())
