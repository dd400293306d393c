"""AdamW, Muon for the convolutions of some parts, and the schedule of their learning rates."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...models import Network
from ..settings import Recipe
from .state import parts_of

_MOMENTUM = 0.9
# Five rounds of this odd polynomial bring every singular value from under 1 to about 1.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_SIZE_OF_ADAMW = 0.2  # the usual root mean square of its steps, so that one learning rate suits both


def schedule(step: int, steps: int, warmup: int) -> float:
    """The share of the full learning rate at `step`, counted from 0. The warm-up is at most half the steps."""
    warmup = min(warmup, steps // 2)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def optimisers_of(network: Network, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon takes the convolutions that have no bias, as those feed a norm and their scale does not matter."""
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    kernels = {layer.weight for layer in layers if layer.bias is None and layer.groups == 1}
    for_adamw, for_muon = [], []
    for name, parameters in parts_of(network).items():
        if name in recipe.parts:
            rate, own = recipe.part_rates.get(name, recipe.learning_rate), kernels if name in recipe.muon else ()
            for_adamw.append({"params": [one for one in parameters if one not in own], "lr": rate})
            for_muon.append({"params": [one for one in parameters if one in own], "lr": rate})
    adamw = torch.optim.AdamW(for_adamw, weight_decay=recipe.weight_decay, fused=True)
    return [adamw, Muon(for_muon, recipe.weight_decay)] if any(group["params"] for group in for_muon) else [adamw]


class Muon(torch.optim.Optimizer):
    """Momentum whose steps are made orthogonal (Jordan et al., 2024). New layers need about half as many as of AdamW.

    PyTorch's own takes no kernels, and computes in BF16, which many processors emulate slowly.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for kernel in (one for one in group["params"] if one.grad is not None):
                momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
                ahead = kernel.grad.lerp(momentum.lerp_(kernel.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
                length = group["lr"] * _SIZE_OF_ADAMW * math.sqrt(max(ahead.shape))
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(orthogonalised(ahead).view(kernel.shape), alpha=length)


def orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and singular values near 1, by the Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
