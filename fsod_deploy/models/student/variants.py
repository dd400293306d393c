"""The students' sizes."""

from typing import NamedTuple

from ..detic.variants import VARIANTS as _DETIC
from ..helpers import DINOV2
from ..hub import HubModel


class Variant(NamedTuple):
    hub: HubModel  # the backbone's weights
    channels: int  # of the pyramid and the head
    backbone_rate: float
    stem: tuple[str, ...]  # the backbone's first modules, which are costly to train and have little to learn
    levels: int = 3  # the backbone's maps that are used, from stride 8 on
    # Its batch norms keep ImageNet's statistics, as those of a few crops upset its narrow layers. Muon trains it.
    mobile: bool = False


_RESNET_STEM = "conv1", "bn1", "layer1"
_MOBILE = Variant(
    HubModel("timm/mobilenetv4_conv_small.e2400_r224_in1k", "331fb803779522b685cf942e15f914fb6741c1eb"),
    64,
    1e-3,
    ("conv_stem", "bn1"),
    mobile=True,
)

VARIANTS = {
    "student-mobile": _MOBILE,
    # The last stage holds most of the weights, takes nearly half of a step, and learns little from small crops.
    "student-mobile-c4": _MOBILE._replace(levels=2),
    "student-r18": Variant(_DETIC["detic-r18"].imagenet, 96, 1e-3, _RESNET_STEM),
    "student-r18-c4": Variant(
        HubModel("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"), 96, 1e-3, _RESNET_STEM, levels=2
    ),
    "student-r50": Variant(_DETIC["detic-r50"].imagenet, 128, 5e-4, _RESNET_STEM),
    "student-dinov2": Variant(DINOV2, 128, 4e-5, ("model.embeddings",)),
}
