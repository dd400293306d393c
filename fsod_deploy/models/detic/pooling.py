"""RoIAlign from p3 to p5, with adaptive sampling: the kernel of torchvision, and two ways by matrix products."""

from collections.abc import Sequence

import numpy as np
import torch
import torchvision  # noqa: F401  (registers its operators)
from torch import Tensor, nn

from ..static import is_static
from ..tracing import is_cpu_graph
from .graph import constant, fixed_shape
from .pyramid import STRIDES

BINS = 7
# Samples of one bin lie more than half a cell apart, so at most four are within a cell's reach. One more
# allows for rounding down to the first.
_NEARBY_SAMPLES = 5
# Boxes per matrix product. This bounds the largest intermediate: 37 MB per image at 640 x 640.
_CHUNK = 64
# Boxes that share one size of window. Few, so that their windows stay in the processor's cache.
_WINDOW_CHUNK = 16
# Up to this many cells a side, as in training on crops, the products' backward pass is faster than the kernel's.
_SMALL_MAP = 32


def pool(levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """From three maps [B, D, rows, columns] and boxes [B, R, 4] to [B, R, D, 7, 7]."""
    if is_cpu_graph():
        return pool_by_windows(levels, boxes)
    if is_static() or (levels[0].requires_grad and max(levels[0].shape[2:]) <= _SMALL_MAP):
        return pool_by_products(levels, boxes)
    return pool_by_kernel(levels, boxes)


def level_of(boxes: Tensor) -> Tensor:
    """0, 1 or 2 for p3, p4 or p5, as floats [..., 1]."""
    x1, y1, x2, y2 = boxes.split([1] * 4, dim=-1)
    area = (x2 - x1) * (y2 - y1)
    return (area >= 224.0**2).float() + (area >= 448.0**2).float()


def pool_by_kernel(levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    pooled = boxes.new_zeros(*boxes.shape[:2], levels[0].shape[1], BINS, BINS)
    # The kernel reads out of bounds for a box that is not finite. Such a box pools to zeros.
    homes = level_of(boxes)[..., 0].masked_fill(~boxes.isfinite().all(2), -1)
    for index, level in enumerate(levels):
        images, rows = torch.nonzero(homes == index, as_tuple=True)
        regions = torch.cat([images[:, None].float(), boxes[images, rows]], 1)
        # The operator itself: asked for determinism on CUDA, torchvision's wrapper swaps in a Python version
        # that visits the whole map for every bin.
        pooled[images, rows] = torch.ops.torchvision.roi_align(level, regions, 1 / STRIDES[index], BINS, BINS, 0, True)
    return pooled


def pool_by_products(levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Bilinear weights separate by axis: one product sums over a map's rows, and another over its columns."""
    count, _ = fixed_shape(boxes)
    if not count:
        return pool_by_kernel(levels, boxes)
    chunks = [min(_CHUNK, count - first) for first in range(0, count, _CHUNK)]
    homes = level_of(boxes)[..., None]
    by_level = []
    for index, level in enumerate(levels):
        depth, rows, columns = fixed_shape(level)
        x1, y1, x2, y2 = (boxes / float(STRIDES[index]) - 0.5).split([1] * 4, dim=2)
        down = _axis_weights(y1, y2, _numbers(rows, y1), float(rows)) * (homes == float(index)).float()
        across = _axis_weights(x1, x2, _numbers(columns, x1), float(columns))[:, :, None]
        flat = level.permute(0, 2, 3, 1).reshape(-1, rows, columns * depth)
        pieces = []
        for size, some_down, some_across in zip(chunks, down.split(chunks, 1), across.split(chunks, 1), strict=True):
            strips = some_down.reshape(-1, size * BINS, rows) @ flat
            pieces.append(some_across @ strips.reshape(-1, size, BINS, columns, depth))
        by_level.append(torch.cat(pieces, 1))
    return sum(by_level[1:], by_level[0]).permute(0, 1, 4, 2, 3)


def pool_by_windows(levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """The same products over only the cells around each box, which is several times faster on a CPU.

    Boxes are sorted by size and taken in chunks. A chunk's largest box sets its windows' size, so shapes vary.
    """
    count, _ = fixed_shape(boxes)
    depths, rows, columns = np.array([fixed_shape(level) for level in levels]).T
    depth, cells = int(depths[0]), rows * columns
    table = torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2).reshape(-1, depth)
    facts = np.stack([STRIDES[: len(levels)], columns, rows, cells.cumsum() - cells], 1).astype(np.float32)
    stride, extent, start = constant(facts, boxes)[level_of(boxes)[..., 0].long()].split([1, 2, 1], dim=2)
    low, high = (boxes / stride - 0.5).split([2, 2], dim=2)  # each x, y
    first, last = (torch.minimum(edge.floor().relu(), extent - 1.0) for edge in (low, high + 1.0))
    spans = (last - first).relu() + 1.0
    spans = torch.where(spans > 0, spans, torch.ones_like(spans))  # for a box that is not finite

    order = spans.sum(2).topk(count, dim=1).indices
    fields = torch.cat([low, high, first, spans, extent, start], 2)
    fields = fields.gather(1, order[..., None].expand(-1, -1, 11))
    image = (torch.arange(boxes.shape[0], device=boxes.device) * int(cells.sum()))[:, None, None, None]
    pieces = []
    for chunk in fields.split([min(_WINDOW_CHUNK, count - done) for done in range(0, count, _WINDOW_CHUNK)], 1):
        x1, y1, x2, y2, left, top, wide, tall, width, height, start = chunk.split([1] * 11, dim=2)
        down, ys = _window(y1, y2, top, tall, height)
        across, xs = _window(x1, x2, left, wide, width)
        places = ((start + ys * width)[..., None] + xs[:, :, None]).long() + image
        windows = nn.functional.embedding(places.clamp(min=0), table)  # [B, boxes, rows, columns, D]
        strips = (down @ windows.flatten(3)).reshape(boxes.shape[0], int(chunk.shape[1]), BINS, -1, depth)
        pieces.append(across[:, :, None] @ strips)
    back = (
        order.topk(count, dim=1, largest=False).indices
        + torch.arange(boxes.shape[0], device=boxes.device)[:, None] * count
    )
    pooled = nn.functional.embedding(back, torch.cat(pieces, 1).reshape(-1, BINS * BINS * depth))
    return pooled.reshape(-1, count, BINS, BINS, depth).permute(0, 1, 4, 2, 3)


def _window(low: Tensor, high: Tensor, first: Tensor, spans: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis: the weights [B, R, 7, W] of the W cells from `first` on, and those cells [B, R, W]."""
    numbers = first + torch.arange(spans.max().long(), device=low.device).float()  # type: ignore[call-overload]
    weights = _axis_weights(low, high, numbers[:, :, None, None], cells[..., None, None])
    return weights, torch.minimum(numbers, cells - 1.0)


def _numbers(count: int, beside: Tensor) -> Tensor:
    return constant(np.arange(count, dtype=np.float32), beside)


def _axis_weights(low: Tensor, high: Tensor, cell: Tensor, cells: Tensor | float) -> Tensor:
    """Each `cell`'s share [B, R, 7, W] in each bin, for box edges [B, R, 1] on an axis of `cells`.

    Going by cell, and looking only at the samples near it, makes the cost the same for a box of any size.
    """
    size = ((high - low) / float(BINS))[..., None, None]  # the axes are B, R, bin, nearby sample, cell
    start = low[..., None, None] + size * constant(np.arange(BINS, dtype=np.float32)[:, None, None], low)
    samples = size.ceil()
    divisor = samples.clamp(min=1.0)
    spacing = size / divisor

    first = ((cell - 1.0 - start) / spacing.clamp(min=0.25) - 0.5).floor().relu()
    sample = first + constant(np.arange(_NEARBY_SAMPLES, dtype=np.float32)[:, None], low)
    place = start + (sample + 0.5) * spacing
    counts = (sample < samples) & (place >= -1.0) & (place <= cells)
    share = (1.0 - (place.relu().clamp(max=cells - 1.0) - cell).abs()).relu()
    return (share * counts.float()).sum(3) / divisor[:, :, 0]
