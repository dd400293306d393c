"""Where each of OWL's patches lies: in the whole image, and in overlapping tiles of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn

from ...data import Size

# Neighbouring tiles share a quarter of their side, so that a small object is whole in one of them.
_TILE_STRIDE = 0.75


@dataclass(frozen=True)
class Grid:
    window: Size  # what the encoder sees at once
    patch: int
    tiles: Size
    # Whether the window swaps its sides to follow the image. There are then no tiles.
    turning: bool = False

    @property
    def cells(self) -> Size:
        return Size(self.window.height // self.patch, self.window.width // self.patch)

    def padded(self, sides: Size) -> Size:
        """On a turning grid, the square that holds `sides` both ways."""
        return Size(max(sides), max(sides)) if self.turning else sides

    @property
    def canvas(self) -> Size:
        sides = zip(self.window, self.tiles, strict=True)
        return Size(*(side + (count - 1) * int(side * _TILE_STRIDE) for side, count in sides))

    @property
    def tile_corners(self) -> list[tuple[int, int]]:
        """The top and left of each tile on the canvas. A single tile would be the whole image again."""
        sides = zip(self.window, self.tiles, strict=True)
        corners = product(*([step * int(side * _TILE_STRIDE) for step in range(count)] for side, count in sides))
        return [(top, left) for top, left in corners] if self.tiles != (1, 1) else []

    def each_way(self, rows_of: Callable[["Grid"], Tensor]) -> Tensor:
        """[ways, R, ...], from what gives one row for each patch of a grid that does not turn.

        The turned window's patches go column by column, so neighbours have the same numbers both ways.
        """
        plain = replace(self, turning=False)
        if not self.turning:
            return rows_of(plain)[None]
        turned = replace(plain, window=Size(self.window.width, self.window.height))
        return torch.stack([rows_of(plain), rows_of(turned).unflatten(0, turned.cells).transpose(0, 1).flatten(0, 1)])

    def corner_of(self, rows: Tensor) -> Tensor:
        """Of one row for each cell of a square, those of its top left corner that has this grid's cells.

        A side of the square that is too short is stretched.
        """
        side = math.isqrt(len(rows))
        corner = rows.T.unflatten(1, (side, side))[None, :, : self.cells.height, : self.cells.width]
        return nn.functional.interpolate(corner, self.cells, mode="bilinear")[0].flatten(1).T

    def drift(self, side: int) -> Tensor:
        """[cells, 2]: how far right and down each cell lies of its place in that square, as a share of the square."""

        def places(rows: int, columns: int) -> Tensor:
            return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).float()

        return (places(*self.cells) - self.corner_of(places(side, side))) / side

    def frames(self) -> Tensor:
        """[R, 4]: for each patch, the x1, y1, x2, y2 on the canvas of the view that it belongs to."""
        tiles = [(left, top, left + self.window.width, top + self.window.height) for top, left in self.tile_corners]
        height, width = self.padded(self.canvas)
        frames = torch.tensor([(0, 0, width, height), *tiles], dtype=torch.float32)
        return frames.repeat_interleave(self.cells.height * self.cells.width, dim=0)
