"""OWL's image encoder. The layers are transformers' own; the pass through them is written for export."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..interface import Features, Form, Trunk
from .grid import Grid


class OwlTrunk(Trunk):
    """Its one feature is `patches` [B, R, D]: those of the whole image, then of each tile, row by row."""

    def __init__(self, vision: Any, merge_norm: nn.Module, grid: Grid) -> None:
        super().__init__()
        self.vision = vision
        self.merge_norm = merge_norm
        self.grid = grid
        self.mean = nn.Buffer(255 * torch.tensor(OPENAI_CLIP_MEAN)[:, None, None], persistent=False)
        self.gain = nn.Buffer(1 / (255 * torch.tensor(OPENAI_CLIP_STD)[:, None, None]), persistent=False)
        # Positions are resampled once, for this window. So they are a constant here, and never trained.
        tokens = torch.empty(1, 1 + grid.cells.height * grid.cells.width, vision.config.hidden_size)
        positions = vision.embeddings.interpolate_pos_encoding(tokens, *grid.window)
        self.positions = nn.Buffer(positions.detach(), persistent=False)

    def half_output_layers(self) -> Iterable[nn.Module]:
        for layer in self.vision.encoder.layers:
            yield from (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj, layer.mlp.fc1)

    def attention_elements(self) -> int:
        return (1 + len(self.grid.tile_corners)) * self.vision.config.num_attention_heads * self.positions.shape[1] ** 2

    def forward(self, pixels: Tensor, size: Tensor) -> Features:
        images = (pixels.float().permute(0, 3, 1, 2) - self.mean) * self.gain
        height, width = self.grid.window
        views = [images[..., top : top + height, left : left + width] for top, left in self.grid.tile_corners]
        if views:
            whole = nn.functional.interpolate(images, (height, width), mode="bilinear")
            images = torch.stack([whole, *views], dim=1).reshape(-1, 3, height, width)
        cells = self.grid.cells.height * self.grid.cells.width
        patches = self._encode(images, cells)
        return {"patches": patches.reshape(-1, (1 + len(views)) * cells, self.vision.config.hidden_size)}

    def _encode(self, images: Tensor, cells: int) -> Tensor:
        vision, depth = self.vision, self.vision.config.hidden_size
        patches = vision.embeddings.patch_embedding(images).reshape(-1, depth, cells).transpose(1, 2)
        summary = vision.embeddings.class_embedding.expand(patches.shape[0], 1, depth)
        tokens = vision.pre_layernorm(torch.cat([summary, patches], dim=1) + self.positions)
        tokens = tokens.reshape(-1, depth)  # as rows, each linear layer is one matrix product with its bias
        for layer in vision.encoder.layers:
            tokens = tokens + _attend(layer.self_attn, layer.layer_norm1(tokens), 1 + cells, self.form)
            tokens = tokens + layer.mlp(layer.layer_norm2(tokens))
        tokens = vision.post_layernorm(tokens).reshape(-1, 1 + cells, depth)
        return self.merge_norm(tokens[:, 1:] * tokens[:, :1])


def _attend(attention: Any, tokens: Tensor, length: int, form: Form) -> Tensor:
    projected = [projection(tokens) for projection in (attention.q_proj, attention.k_proj, attention.v_proj)]
    if form == "onnx_cpu":  # this kernel never stores the length x length weights
        rows = [each.reshape(-1, length, attention.embed_dim) for each in projected]
        operator, heads = "com.microsoft::MultiHeadAttention", {"num_heads": attention.num_heads}
        mixed = torch.onnx.ops.symbolic(operator, rows, heads, dtype=tokens.dtype, shape=rows[0].shape, version=1)
        return attention.out_proj(mixed.reshape(-1, attention.embed_dim))
    shape = (-1, length, attention.num_heads, attention.head_dim)
    query, key, value = (each.reshape(shape).transpose(1, 2) for each in projected)
    # The same. It spares a graph the exporter's shape arithmetic, and a CPU a slow backward pass in BF16.
    if form == "onnx" or (query.dtype == torch.bfloat16 and query.requires_grad):
        mixed = ((query * attention.scale) @ key.transpose(2, 3)).softmax(dim=-1) @ value
    else:
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
    return attention.out_proj(mixed.transpose(1, 2).reshape(-1, attention.embed_dim))
