"""A student's backbone maps normalised images [B, 3, H, W] to maps at strides 8 and 16, and most also 32."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...data import Size
from ..dinov2 import load_dinov2
from ..graph import in_float
from ..helpers import DINOV2
from ..tensor_files import read_tensors, take
from .variants import VARIANTS

_STRIDE = 16  # of DINOv2's tokens, once the image is shrunk to suit its patches


def load_backbone(model: str, weights: Path | None) -> tuple[nn.Module, list[int]]:
    """And the channels of its maps. `weights` is a copy of the hub's folder, or None for the hub's."""
    hub = VARIANTS[model].hub
    remedy = f"Pass a copy of {hub.name} with --weights FOLDER, or as the recipe key student_weights."
    if hub == DINOV2:
        backbone = Dinov2Backbone(load_dinov2(str(weights) if weights else None, remedy))
        return backbone, [backbone.model.config.hidden_size] * 3
    import timm

    name = hub.name.removeprefix("timm/").partition(".")[0]
    indices = (2, 3, 4)[: VARIANTS[model].levels]
    convolutional: Any = timm.create_model(name, features_only=True, out_indices=indices)
    if VARIANTS[model].mobile and len(indices) < 3:  # timm leaves out unused stages of a ResNet only
        del convolutional.blocks[3:]
    file = weights or hub.file("model.safetensors", remedy)
    file = file / "model.safetensors" if file.is_dir() else file
    wanted = {key: like for key, like in convolutional.state_dict().items() if like.is_floating_point()}
    convolutional.load_state_dict(take(read_tensors(file), wanted, file, f"a copy of {hub.name}"), strict=False)
    for layer in convolutional.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.kernel_size != (3, 3):
            layer.forward = partial(_without_bf16, layer.forward)  # type: ignore[method-assign]
    return convolutional, convolutional.feature_info.channels()


def _without_bf16(forward: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """On a CPU, the backward pass of a 5 x 5 depthwise convolution takes up to 15 times as long in BF16."""
    return in_float(forward, values) if torch.is_autocast_enabled("cpu") else forward(values)


class Dinov2Backbone(nn.Module):
    """Its tokens at half, three quarters and all of its depth stand in for the maps, as in DPT."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.positions: Tensor | None = None

    def fix_positions(self, size: Size) -> None:
        """For an export at that size, as the exporter folds their bicubic resampling into other values."""
        self.positions = self._positions(*(side // _STRIDE for side in size)).detach()

    def _positions(self, rows: int, columns: int) -> Tensor:
        config = self.model.config
        like = torch.empty(1, 1 + rows * columns, config.hidden_size, device="meta")
        return self.model.embeddings.interpolate_pos_encoding(
            like, rows * config.patch_size, columns * config.patch_size
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        model, (rows, columns) = self.model, (side // _STRIDE for side in images.shape[2:])
        patch, blocks = model.config.patch_size, model.encoder.layer
        shrunk = nn.functional.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        patches = model.embeddings.patch_embeddings(shrunk)
        first = torch.cat([model.embeddings.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        tokens = [first + (self._positions(rows, columns) if self.positions is None else self.positions)]
        for block in blocks:
            tokens.append(block(tokens[-1]))
        taken = torch.stack([model.layernorm(tokens[len(blocks) * quarters // 4]) for quarters in (2, 3, 4)])
        fine, middle, coarse = taken[:, :, 1:].transpose(2, 3).unflatten(3, (rows, columns))
        return [
            nn.functional.interpolate(fine, scale_factor=2.0, mode="bilinear"),
            middle,
            nn.functional.avg_pool2d(coarse, 2),
        ]
