"""The largest values of each row of [B, N], where the earlier of two equals wins.

TensorRT's TopK and PyTorch's on CUDA promise no order among equals. The `static` forms, for graphs, depend on none.
"""

import torch
from torch import Tensor

_LEFT_OUT = -1e30


def only_best(values: Tensor, count: int, *, static: bool) -> Tensor:
    """All but the `count` largest are made lower than any."""
    if count >= values.shape[1]:
        return values
    if static:
        return torch.where(_chosen(values, count), values, _LEFT_OUT)
    best, places = stable_topk(values, count, static=False)
    return torch.full_like(values, _LEFT_OUT).scatter(1, places, best)


def stable_topk(values: Tensor, count: int, *, static: bool) -> tuple[Tensor, Tensor]:
    """The values and their places, largest first. A static `count` is at most 4,000, which keeps its keys exact."""
    if not static:
        best, places = values.sort(dim=1, descending=True, stable=True)
        return best[:, :count], places[:, :count]
    chosen = _chosen(values, count)
    best, places = torch.where(chosen, values, _LEFT_OUT).topk(count, dim=1)
    larger = (torch.cat([best[:, :1], best[:, :-1]], 1) > best).float().cumsum(1)  # distinct values before each
    keys = larger * float(count) + chosen.float().cumsum(1).gather(1, places)
    return best, places.gather(1, (-keys).topk(count, dim=1).indices)


def _chosen(values: Tensor, count: int) -> Tensor:
    best = values.topk(count, dim=1).values
    last = best[:, -1:]
    tied, room = values == last, (best == last).float().sum(1, keepdim=True)
    return (values > last) | (tied & (tied.float().cumsum(1) <= room))
