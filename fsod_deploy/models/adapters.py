"""Low-rank adapters (LoRA, Hu et al., 2021) on linear layers and convolutions, and folding them into those."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn


class Adapter(nn.Module):
    """What is added to a layer's output. It starts at zero."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        self.down: nn.Linear | nn.Conv2d
        self.up: nn.Linear | nn.Conv2d
        if isinstance(layer, nn.Linear):
            self.down = nn.Linear(layer.in_features, rank, bias=False)
            self.up = nn.Linear(rank, layer.out_features, bias=False)
        else:
            geometry = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")}
            self.down = nn.Conv2d(layer.in_channels, rank, bias=False, **geometry)
            self.up = nn.Conv2d(rank, layer.out_channels, 1, bias=False)
        nn.init.zeros_(self.up.weight)
        self.hook = layer.register_forward_hook(_adapted)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.up(self.down(inputs))


def _adapted(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + layer.get_submodule("adapter")(*inputs)


def add_adapters(modules: Iterable[nn.Module], rank: int) -> None:
    """To each layer within `modules` that has more inputs and outputs than `rank`. The layers keep their names."""
    for layer in [layer for module in modules for layer in module.modules()]:
        dense = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
        if isinstance(layer, nn.Linear | nn.Conv2d) and dense and min(layer.weight.flatten(1).shape) > rank:
            layer.adapter = Adapter(layer, rank)


def keep_outputs(layer: nn.Linear, rows: Tensor) -> None:
    """Drop the others, of its adapter too."""
    layer.weight, layer.out_features = _taken(layer.weight, 0, rows), len(rows)
    if layer.bias is not None:
        layer.bias = _taken(layer.bias, 0, rows)
    if isinstance(adapter := getattr(layer, "adapter", None), Adapter):
        keep_outputs(cast(nn.Linear, adapter.up), rows)


def keep_inputs(layer: nn.Linear, columns: Tensor) -> None:
    layer.weight, layer.in_features = _taken(layer.weight, 1, columns), len(columns)
    if isinstance(adapter := getattr(layer, "adapter", None), Adapter):
        keep_inputs(cast(nn.Linear, adapter.down), columns)


def _taken(parameter: Tensor, dim: int, index: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach().index_select(dim, index.to(parameter.device)), parameter.requires_grad)


def adapter_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if ".adapter." in name}


@torch.no_grad()
def fold_adapters(module: nn.Module) -> None:
    """The module then gives the same results at the cost that it had without them."""
    for layer in list(module.modules()):
        if isinstance(layer, nn.Linear | nn.Conv2d) and isinstance(adapter := getattr(layer, "adapter", None), Adapter):
            change = adapter.up.weight.flatten(1) @ adapter.down.weight.flatten(1)
            layer.weight = nn.Parameter(layer.weight + change.reshape_as(layer.weight), requires_grad=False)
            adapter.hook.remove()
            del layer.adapter
