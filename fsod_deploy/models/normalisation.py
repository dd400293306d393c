"""The input that models from ImageNet expect."""

import torch
from torch import Tensor, nn

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageNetNormalisation(nn.Module):
    """Of images [B, 3, H, W] from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(_MEAN)[:, None, None], persistent=False)
        self.gain = nn.Buffer(1 / (255 * torch.tensor(_STD)[:, None, None]), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.gain
