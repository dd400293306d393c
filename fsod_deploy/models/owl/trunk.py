"""OWL's image encoder. The layers are transformers' own; the pass through them is written for export."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..interface import Features, Form, Trunk
from .grid import Grid
from .merging import Merger, Scheme
from .sublayers import Sublayer, sublayers_of


class OwlTrunk(Trunk):
    """Its one feature is `patches` [B, R, D]: those of the whole image, then of each tile, row by row."""

    def __init__(self, vision: Any, merge_norm: nn.Module, grid: Grid, *, cropped: bool) -> None:
        super().__init__()
        self.vision = vision
        self.merge_norm = merge_norm
        self.grid = grid
        self.length = 1 + grid.cells.height * grid.cells.width  # of one view's tokens
        self.mean = nn.Buffer(255 * torch.tensor(OPENAI_CLIP_MEAN)[:, None, None], persistent=False)
        self.gain = nn.Buffer(1 / (255 * torch.tensor(OPENAI_CLIP_STD)[:, None, None]), persistent=False)
        # Positions are made once, for this window. So they are a constant here, and never trained.
        if cropped:
            own = vision.embeddings.position_embedding.weight
            positions = torch.cat([own[:1], grid.corner_of(own[1:])])[None]
        else:
            tokens = torch.empty(1, self.length, vision.config.hidden_size)
            positions = vision.embeddings.interpolate_pos_encoding(tokens, *grid.window)
        self.positions = nn.Buffer(positions.detach(), persistent=False)
        self.merger: Merger | None = None
        self.on_pixels: nn.Linear | None = None  # in place of the normalisation and the patch embedding

    @torch.no_grad()
    def rearrange(self, form: Form) -> None:
        if form != "onnx_cpu":
            return
        embeddings = self.vision.embeddings
        weight = embeddings.patch_embedding.weight * self.gain
        self.on_pixels = nn.Linear(weight[0].numel(), len(weight), device="meta")
        self.on_pixels.weight = nn.Parameter(weight.permute(0, 2, 3, 1).flatten(1), requires_grad=False)
        self.on_pixels.bias = nn.Parameter(-(weight * self.mean).sum(dim=(1, 2, 3)), requires_grad=False)
        embeddings.patch_embedding = None

    def pixel_layers(self) -> Iterable[nn.Module]:
        return [self.on_pixels] if self.on_pixels else []

    def half_output_layers(self) -> Iterable[nn.Module]:
        for layer in self.vision.encoder.layers:
            yield from (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj, layer.mlp.fc1)

    def attention_elements(self) -> int:
        heads = max(layer.self_attn.num_heads for layer in self.vision.encoder.layers)
        return (1 + len(self.grid.tile_corners)) * heads * self.length**2

    def forward(self, pixels: Tensor, size: Tensor) -> Features:
        sublayers, tokens = sublayers_of(self.vision), self.embed(pixels)
        if not self.merger:
            return self.merge(self._through(sublayers, tokens, self.length))
        scheme, length = self.merger.scheme, self.merger.length
        before = scheme.sublayers_before(len(self.vision.encoder.layers))
        tokens = self._through(sublayers[:before], tokens, self.length)
        grouping = self.merger(tokens)
        fewer = grouping.merged(tokens)
        bias = grouping.log_sizes[:, None, None]
        if self.form == "onnx_cpu":  # its kernel takes a row for each query
            bias = bias.expand(-1, 1, length, length)
        change = self._through(sublayers[before:], fewer, length, bias if scheme.proportional else None) - fewer
        return self.merge(grouping.unmerged(tokens, change))

    def _through(
        self, sublayers: Sequence[Sublayer], tokens: Tensor, length: int, bias: Tensor | None = None
    ) -> Tensor:
        for sublayer in sublayers:
            tokens = tokens + sublayer.output(sublayer.hidden(tokens, length, self.form, bias))
        return tokens

    def merge_background(self, unmerged_share: float, scheme: Scheme) -> Merger:
        """The probe is zero, until it is fitted or loaded."""
        self.merger = Merger(self.grid.cells, self.vision.config.hidden_size, unmerged_share, scheme, self.positions)
        return self.merger

    def embed(self, pixels: Tensor) -> Tensor:
        """The tokens of all views as rows, so that each linear layer is one matrix product with its bias."""
        vision, depth = self.vision, self.vision.config.hidden_size
        if self.on_pixels:
            side, columns, images = self.grid.patch, self.grid.cells.width, pixels.float()
            if self.grid.tile_corners:
                images = self._views(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            rows = images.reshape(-1, side, columns, 3 * side).transpose(1, 2).reshape(-1, 3 * side * side)
            patches = self.on_pixels(rows).reshape(-1, self.length - 1, depth)
        else:
            images = self._views((pixels.float().permute(0, 3, 1, 2) - self.mean) * self.gain)
            patches = vision.embeddings.patch_embedding(images).reshape(-1, depth, self.length - 1).transpose(1, 2)
        summary = vision.embeddings.class_embedding.expand(patches.shape[0], 1, depth)
        return vision.pre_layernorm(torch.cat([summary, patches], dim=1) + self.positions).reshape(-1, depth)

    def _views(self, images: Tensor) -> Tensor:
        height, width = self.grid.window
        views = [images[..., top : top + height, left : left + width] for top, left in self.grid.tile_corners]
        if not views:
            return images
        whole = nn.functional.interpolate(images, (height, width), mode="bilinear")
        return torch.stack([whole, *views], dim=1).reshape(-1, 3, height, width)

    def merge(self, tokens: Tensor) -> Features:
        depth, views = self.vision.config.hidden_size, 1 + len(self.grid.tile_corners)
        tokens = self.vision.post_layernorm(tokens).reshape(-1, self.length, depth)
        return {"patches": self.merge_norm(tokens[:, 1:] * tokens[:, :1]).reshape(-1, views * (self.length - 1), depth)}
