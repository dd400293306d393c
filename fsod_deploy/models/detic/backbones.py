"""The four backbones. Each maps normalised images [B, 3, H, W] to three maps, at strides 8, 16 and 32."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.ops import FrozenBatchNorm2d

from .swin import Swin


class _ResNet(resnet.ResNet):  # type: ignore[misc]
    def __init__(self, block: type[nn.Module], depths: list[int]) -> None:
        super().__init__(block, depths, norm_layer=FrozenBatchNorm2d)
        del self.avgpool, self.fc

    def forward(self, images: Tensor) -> list[Tensor]:
        c3 = self.layer2(self.layer1(self.maxpool(self.relu(self.bn1(self.conv1(images))))))
        c4 = self.layer3(c3)
        return [c3, c4, self.layer4(c4)]


def _convnext() -> nn.Module:
    import timm

    return timm.create_model("convnext_tiny", features_only=True, out_indices=(1, 2, 3))


@dataclass(frozen=True)
class Backbone:
    make: Callable[[], nn.Module]
    widths: tuple[int, int, int]  # channels of the three maps
    prefix: str  # of its keys in an official checkpoint
    url: str  # of the official checkpoint
    imagenet: str  # the Hugging Face repository of its ImageNet weights


_URL = "https://dl.fbaipublicfiles.com/detic/Detic_LCOCOI21k_CLIP_{}b32_4x_ft4x_max-size.pth"

BACKBONES = {
    "detic-swin-b": Backbone(
        make=Swin,
        widths=(256, 512, 1024),
        prefix="backbone.bottom_up.",
        url=_URL.format("SwinB_896"),
        imagenet="timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k",
    ),
    "detic-convnext-t": Backbone(
        make=_convnext,
        widths=(192, 384, 768),
        prefix="backbone.bottom_up.base.",
        url=_URL.format("CXT21k_640"),
        imagenet="timm/convnext_tiny.fb_in22k_ft_in1k",
    ),
    "detic-r50": Backbone(
        make=lambda: _ResNet(resnet.Bottleneck, [3, 4, 6, 3]),
        widths=(512, 1024, 2048),
        prefix="backbone.bottom_up.base.",
        url=_URL.format("R5021k_640"),
        imagenet="timm/resnet50.a1_in1k",
    ),
    "detic-r18": Backbone(
        make=lambda: _ResNet(resnet.BasicBlock, [2, 2, 2, 2]),
        widths=(128, 256, 512),
        prefix="backbone.bottom_up.base.",
        url=_URL.format("R18_640"),
        imagenet="timm/resnet18.a1_in1k",
    ),
}
