"""A student: a pretrained backbone, a pyramid that ends in one level, and a dense head."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from ...data import Size
from ...errors import FsodError
from ...runtime import Canvas
from ..identity import tensors_key
from ..interface import BaseWeights, Features, Form, Network, Trunk
from ..normalisation import ImageNetNormalisation
from ..spec import NetworkSpec
from .backbones import Dinov2Backbone, load_backbone
from .head import StudentHead
from .layers import MOMENTUM, conv_block
from .variants import VARIANTS

_SIDE = 512


class Pyramid(nn.Module):
    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.lateral3, self.lateral4, *coarsest = (conv_block(width, channels, 1) for width in widths)
        self.lateral5 = coarsest[0] if coarsest else None
        self.output3, self.output4 = (conv_block(channels, channels, 3) for _ in range(2))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        p4 = self.lateral4(maps[1])
        if self.lateral5:
            p4 = p4 + nn.functional.interpolate(self.lateral5(maps[2]), scale_factor=2.0)
        return self.output3(self.lateral3(maps[0]) + nn.functional.interpolate(self.output4(p4), scale_factor=2.0))


class StudentTrunk(Trunk):
    """Its feature is `p3` [B, D, H / 8, W / 8]."""

    def __init__(self, backbone: nn.Module, pyramid: Pyramid, size: Size) -> None:
        super().__init__()
        self.size = size  # of the canvas
        self.normalise, self.backbone, self.pyramid = ImageNetNormalisation(), backbone, pyramid

    def rearrange(self, form: Form) -> None:
        if isinstance(self.backbone, Dinov2Backbone):
            self.backbone.fix_positions(self.size)

    def forward(self, pixels: Tensor, size: Tensor) -> Features:
        return {"p3": self.pyramid(self.backbone(self.normalise(pixels.float().permute(0, 3, 1, 2))))}


class Student(Network):
    """`weights` is a copy of the backbone's folder on the hub. Without one, that is fetched."""

    trunk: StudentTrunk
    head: StudentHead

    def __init__(self, spec: NetworkSpec, weights: str | None) -> None:
        super().__init__()
        if spec.classifier != "linear":
            raise FsodError(f"{spec.model} has a linear classifier, and no {spec.classifier} one. Leave that out.")
        path = None if weights in (None, "official", "imagenet") else Path(weights or "").absolute()
        backbone, widths = load_backbone(spec.model, path)
        for layer in backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 0 if VARIANTS[spec.model].mobile else MOMENTUM
        self.spec, self.score_floor = spec, 0.002
        self.base = BaseWeights(str(path or "imagenet"), tensors_key(backbone.parameters()))
        self.canvas = Canvas(spec.height or _SIDE, spec.width or _SIDE, "inside", "bicubic", multiple=32)
        channels = VARIANTS[spec.model].channels
        self.trunk = StudentTrunk(backbone, Pyramid(widths, channels), self.canvas.padded)
        self.head = StudentHead(channels, spec.num_classes)

    def parts(self) -> dict[str, list[nn.Parameter]]:
        backbone, head = self.trunk.backbone, self.head
        stem = dict.fromkeys(nn.ModuleList(map(backbone.get_submodule, VARIANTS[self.spec.model].stem)).parameters())
        return {
            "stem": list(stem),
            "backbone": [parameter for parameter in backbone.parameters() if parameter not in stem],
            "pyramid": list(self.trunk.pyramid.parameters()),
            "box": [*head.bbox_tower.parameters(), *head.bbox_pred.parameters()],
            "classifier": [*head.cls_tower.parameters(), *head.cls_logits.parameters()],
        }

    def task_tensors(self) -> set[str]:
        own = (name for name in self.state_dict() if name.startswith(("trunk.pyramid.", "head.")))
        return {name for name in own if not name.endswith("num_batches_tracked")}

    def class_tensors(self) -> set[str]:
        return {"head.cls_logits.weight", "head.cls_logits.bias"}
