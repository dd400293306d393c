"""The feature pyramid: five maps of equal width, p3 to p7."""

from collections.abc import Sequence

from torch import Tensor, nn

CHANNELS = 256
STRIDES = (8, 16, 32, 64, 128)
# The levels that boxes are pooled from, by their names among the trunk's features.
POOLED_LEVELS = ("p3", "p4", "p5")


class Pyramid(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.fpn_lateral3, self.fpn_lateral4, self.fpn_lateral5 = (nn.Conv2d(width, CHANNELS, 1) for width in widths)
        self.fpn_output3, self.fpn_output4, self.fpn_output5 = (nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1) for _ in widths)
        self.top_block = nn.ModuleDict({name: nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1) for name in ("p6", "p7")})

    def initialise(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        c3, c4, c5 = maps
        t5 = self.fpn_lateral5(c5)
        t4 = self.fpn_lateral4(c4) + nn.functional.interpolate(t5, scale_factor=2.0)
        t3 = self.fpn_lateral3(c3) + nn.functional.interpolate(t4, scale_factor=2.0)
        p5 = self.fpn_output5(t5)
        p6 = self.top_block["p6"](p5)
        return [self.fpn_output3(t3), self.fpn_output4(t4), p5, p6, self.top_block["p7"](p6.relu())]
