"""The four backbones. Each maps normalised images [B, 3, H, W] to three maps, at strides 8, 16 and 32."""

from collections.abc import Callable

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


BACKBONES: dict[str, Callable[[], nn.Module]] = {
    "detic-swin-b": Swin,
    "detic-convnext-t": _convnext,
    "detic-r50": lambda: _ResNet(resnet.Bottleneck, [3, 4, 6, 3]),
    "detic-r18": lambda: _ResNet(resnet.BasicBlock, [2, 2, 2, 2]),
}
