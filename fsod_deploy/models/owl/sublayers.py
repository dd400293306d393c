"""OWL's encoder as a row of residual sublayers, attention and MLP by turns, each made of units that can be dropped.

A unit is a head of an attention, or a neuron of an MLP. Tokens are rows [views * length, D].
Only a stored run's `kept_units` drop any.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..adapters import keep_inputs, keep_outputs
from ..interface import Form

_MOST_PLAIN_TOKENS = 1024  # with more, a whole matrix of attention takes too much memory


@dataclass(frozen=True)
class Attention:
    block: Any

    @property
    def output(self) -> nn.Linear:
        return self.block.self_attn.out_proj

    @property
    def units(self) -> int:
        return self.block.self_attn.num_heads

    def hidden(self, tokens: Tensor, length: int, form: Form = "eager", bias: Tensor | None = None) -> Tensor:
        """The input of `output`. `bias` is added to the logits [views, heads, length, length]."""
        attention, tokens = self.block.self_attn, self.block.layer_norm1(tokens)
        width = attention.num_heads * attention.head_dim
        projected = [projection(tokens) for projection in (attention.q_proj, attention.k_proj, attention.v_proj)]
        if form == "onnx_cpu":  # without a bias, this kernel never stores the length x length weights
            rows = [each.reshape(-1, length, width) for each in projected]
            operator, heads = "com.microsoft::MultiHeadAttention", {"num_heads": attention.num_heads}
            given = rows if bias is None else [*rows, None, None, bias]
            mixed = torch.onnx.ops.symbolic(operator, given, heads, dtype=tokens.dtype, shape=rows[0].shape, version=1)
            return mixed.reshape(-1, width)
        shape = (-1, length, attention.num_heads, attention.head_dim)
        query, key, value = (each.reshape(shape).transpose(1, 2) for each in projected)
        bias = None if bias is None else bias.to(query.dtype)
        # The same. It spares a graph the exporter's shape arithmetic, and in BF16 a CPU takes under half the time.
        if form == "onnx" or (query.dtype == torch.bfloat16 and (query.requires_grad or length <= _MOST_PLAIN_TOKENS)):
            logits = (query * attention.scale) @ key.transpose(2, 3)
            mixed = (logits if bias is None else logits + bias).softmax(dim=-1) @ value
        else:
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        return mixed.transpose(1, 2).reshape(-1, width)

    def keep(self, units: Tensor) -> None:
        attention = self.block.self_attn
        channels = (units[:, None] * attention.head_dim + torch.arange(attention.head_dim)).flatten()
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
            keep_outputs(projection, channels)
        keep_inputs(self.output, channels)
        attention.num_heads = len(units)


@dataclass(frozen=True)
class Mlp:
    block: Any

    @property
    def output(self) -> nn.Linear:
        return self.block.mlp.fc2

    @property
    def units(self) -> int:
        return self.output.in_features

    def hidden(self, tokens: Tensor, length: int, form: Form = "eager", bias: Tensor | None = None) -> Tensor:
        return self.block.mlp.activation_fn(self.block.mlp.fc1(self.block.layer_norm2(tokens)))

    def keep(self, units: Tensor) -> None:
        keep_outputs(self.block.mlp.fc1, units)
        keep_inputs(self.output, units)


Sublayer = Attention | Mlp


def sublayers_of(vision: Any) -> list[Sublayer]:
    return [sublayer for block in vision.encoder.layers for sublayer in (Attention(block), Mlp(block))]


def from_text(text: str) -> Tensor:
    """A set of units, from a hexadecimal number with one bit for each."""
    return torch.from_numpy(np.flatnonzero([bit == "1" for bit in f"{int(text, 16):b}"[::-1]]))
