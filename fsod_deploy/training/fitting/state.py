"""The values of a network's trained parameters and batch statistics, apart from the network."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...models import ADAPTERS, Network, adapter_parameters

State = dict[str, Tensor]


def unfreeze(network: Network, parts: Collection[str]) -> None:
    for name, parameters in parts_of(network).items():
        for parameter in parameters:
            parameter.requires_grad_(name in parts)


def parts_of(network: Network) -> dict[str, list[nn.Parameter]]:
    """The family's parts and the adapters, which lie within those and belong to none of them."""
    adapters = list(adapter_parameters(network).values())
    apart = set(adapters)
    return {name: [one for one in some if one not in apart] for name, some in network.parts().items()} | {
        ADAPTERS: adapters
    }


def trained_parameters(network: Network) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}


def _trained_batch_norms(network: Network) -> dict[str, nn.Module]:
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, _BatchNorm) and any(parameter.requires_grad for parameter in layer.parameters())
    }


def state_of(network: Network) -> State:
    names = [f"{name}.running_{kind}" for name in _trained_batch_norms(network) for kind in ("mean", "var")]
    tensors = {name: network.get_buffer(name) for name in names} | trained_parameters(network)
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@contextmanager
def batch_statistics(network: Network) -> Iterator[None]:
    """Within the block, trained batch norms use the batch and update their statistics, unless their momentum is 0."""
    layers = nn.ModuleList(layer for layer in _trained_batch_norms(network).values() if layer.momentum).train()
    try:
        yield
    finally:
        layers.eval()


def load_state(network: Network, state: State) -> None:
    network.load_state_dict(state, strict=False)


def interpolate(start: State, end: State, strength: float) -> State:
    """`strength` times the way from `start` to `end`."""
    return {name: torch.lerp(start[name], end[name], strength) for name in start}


@contextmanager
def applied(network: Network, state: State) -> Iterator[None]:
    """The network has `state` within the block, and what it had before afterwards."""
    before = state_of(network)
    load_state(network, state)
    try:
        yield
    finally:
        load_state(network, before)
