"""runtime/preprocessing.py in ONNX's text form, with the same pixels to the last bit.

ONNX's Resize is a level off in up to 1% of them. So each pass is Pillow's own sum, with weights of 22 bits, which
doubles hold exactly. It is a matrix product for each block of lines, so a large photo is never held in doubles.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...runtime import Canvas

_BLOCK = 4
# A filter's cubic, highest power first, for distances from 0 to 1, from 1 to 2, and so on.
_FILTERS: dict[str, list[tuple[float, float, float, float]]] = {
    "bilinear": [(0, 0, -1, 1)],
    "bicubic": [(1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)],
}
# A height that shrinks goes first if these factors of the old height and width, and of the new, give a positive sum:
# if it shrinks by over twice as much as the width, or is over 100 widths. By a size of image that shows the rule.
_ORDERS = {(60, 3): (1, -2, -1, 2), (400, 3): (1, -100, 0, 0)}

# `Canvas.scaled`, and the order of the two passes.
SIZES = """
sizes (uint8[?,?,3] image, double[2] canvas, bool stretch, double[2] turn, int64[4] order)
    => (int32[1,2] size, int64[2] original, int64[1] height, int64[1] width, bool[1] height_first)
<double half = {0.5}, double one = {1}, double zero = {0}, int64[1] first = {0}, int64[2] swap = {1, 0}> {
    original = Shape<end=2>(image)
    sides = Cast<to=11>(original)
    ratios = Div(canvas, sides)
    scale = ReduceMin(ratios)
    scaled = Mul(sides, scale)
    raised = Add(scaled, half)
    inside = Max(raised, one)
    inside_sides = Cast<to=7>(inside)
    leaning = MatMul(sides, turn)
    turned = Less(leaning, zero)
    swapped = Gather(canvas, swap)
    filled = Where(turned, swapped, canvas)
    canvas_sides = Cast<to=7>(filled)
    chosen = Where(stretch, canvas_sides, inside_sides)
    height, width = Split<num_outputs=2>(chosen)
    narrow = Cast<to=6>(chosen)
    size = Unsqueeze(narrow, first)

    all_sides = Concat<axis=0>(original, chosen)
    terms = Mul(all_sides, order)
    balance = ReduceSum(terms)
    tall = Greater(balance, first)
    old_height = Shape<end=1>(image)
    lower = Less(height, old_height)
    height_first = And(tall, lower)
}"""

# For each block of `places` on the canvas: the lines that it reads, and their weights [block, lines].
WEIGHTS = """
weights (uint8[?,?] lines, int64[1] length, double[?,?,1] places, double[4,?] cubics, double pieces)
    => (double[?,?,?] weights, int64[?,1] starts, int64[?,1] ends)
<double half = {0.5}, double one = {1}, double unit = {4194304}, int64 zero = {0}, int64 step = {1},
 int64[1] block_axis = {1}, int64[1] line_axis = {2}> {
    count = Shape<end=1>(lines)
    old = Cast<to=11>(count)
    new = Cast<to=11>(length)
    scale = Div(old, new)
    widening = Max(scale, one)
    support = Mul(pieces, widening)
    last = Sub(new, one)
    filled = Min(places, last)
    middles = Add(filled, half)
    centres = Mul(middles, scale)

    lefts = Sub(centres, support)
    rights = Add(centres, support)
    leftmost = ReduceMin<keepdims=0>(lefts, block_axis)
    rightmost = ReduceMax<keepdims=0>(rights, block_axis)
    lows = Cast<to=7>(leftmost)
    highs = Cast<to=7>(rightmost)
    spans = Sub(highs, lows)
    widest = ReduceMax<keepdims=0>(spans)
    needed = Add(widest, step)
    window = Min(needed, count)
    latest = Sub(count, window)
    early = Min(lows, latest)
    starts = Max(early, zero)
    ends = Add(starts, window)

    limit = Squeeze(window)
    offsets = Range(zero, limit, step)
    indices = Add(starts, offsets)
    across = Unsqueeze(indices, block_axis)
    positions = Cast<to=11>(across)
    shifted = Sub(positions, centres)
    centred = Add(shifted, half)
    narrowing = Div(one, widening)
    signed = Mul(centred, narrowing)
    distances = Abs(signed)
    capped = Min(distances, pieces)
    piece = Cast<to=7>(capped)
    factors = Gather<axis=1>(cubics, piece)
    a, b, c, d = Split<num_outputs=4>(factors)
    ax = Mul(a, distances)
    linear = Add(ax, b)
    bx = Mul(linear, distances)
    square = Add(bx, c)
    cx = Mul(square, distances)
    cubic = Add(cx, d)
    shape = Shape(distances)
    raw = Reshape(cubic, shape)

    totals = ReduceSum(raw, line_axis)
    shares = Div(raw, totals)
    fixed = Mul(shares, unit)
    signs = Sign(fixed)
    halves = Mul(signs, half)
    away = Add(fixed, halves)
    whole = Cast<to=7>(away)
    rounded = Cast<to=11>(whole)
    in_image = Less(places, new)
    unpadded = Cast<to=11>(in_image)
    gains = Div(unpadded, unit)
    weights = Mul(rounded, gains)
}"""

# By side: an image as lines that each lie whole in memory, and those lines as an image again.
TO_LINES = {
    "height": """
rows (uint8[?,?,3] image) => (uint8[?,?] lines) {
    lines = Flatten(image)
}""",
    "width": """
columns (uint8[?,?,3] image) => (uint8[?,?] lines) <int64[1] rest = {-1}> {
    flat = Flatten(image)
    turned = Transpose(flat)
    width = Shape<start=1, end=2>(image)
    shape = Concat<axis=0>(width, rest)
    lines = Reshape(turned, shape)
}""",
}
FROM_LINES = {
    "height": """
rows (uint8[?,?] resampled) => (uint8[?,?,3] resized) <int64[3] shape = {0, -1, 3}> {
    resized = Reshape(resampled, shape)
}""",
    "width": """
columns (uint8[?,?] resampled, uint8[?,?,3] image) => (uint8[?,?,3] resized)
<int64[1] rest = {-1}, int64[3] in_colours = {0, -1, 3}> {
    height = Shape<end=1>(image)
    shape = Concat<axis=0>(rest, height)
    turned = Reshape(resampled, shape)
    flat = Transpose(turned)
    resized = Reshape(flat, in_colours)
}""",
}

# The padding has no weights, and so is black.
RESAMPLE = """
resample (uint8[?,?] lines, double[?,?,?] weights, int64[?,1] starts, int64[?,1] ends, int64[1] padded)
    => (uint8[?,?] resampled)
<double half = {0.5}, double black = {0}, double white = {255}, int64[1] first = {0}> {
    blocks = Scan<num_scan_inputs=3, body = block (double[?,?] own, int64[1] start, int64[1] end) => (uint8[?,?] done) {
        read = Slice(lines, start, end)
        values = Cast<to=11>(read)
        sums = Gemm(own, values, half)
        levels = Clip(sums, black, white)
        done = Cast<to=2>(levels)
    }>(weights, starts, ends)
    joined = Flatten<axis=2>(blocks)
    resampled = Slice(joined, first, padded)
}"""

CANVAS = """
canvas (uint8[?,?,3] resized, int64[4] shape) => (uint8[1,?,?,3] pixels) {
    pixels = Reshape(resized, shape)
}"""


def size_constants(canvas: Canvas) -> dict[str, NDArray[Any]]:
    return {
        "canvas": np.array([canvas.height, canvas.width], np.float64),
        "stretch": np.array(canvas.fit != "inside"),
        "turn": np.array([1.0, -1.0]) * (canvas.height - canvas.width) * (canvas.fit == "turn"),
        "order": np.array(_pillows_order(), np.int64),
    }


def _pillows_order() -> tuple[int, ...]:
    """Pillow rounds between its passes, and its releases differ in which comes first. This one's rule is tried out."""
    for shape, order in _ORDERS.items():
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
        if image.resize((20, 20)) != image.resize((20, image.height)).resize((20, 20)):
            return order
    return 0, 0, 0, 0


def filter_constants(canvas: Canvas, padded: int) -> dict[str, NDArray[Any]]:
    pieces = _FILTERS[canvas.resample]
    return {
        "places": np.arange(-(-padded // _BLOCK) * _BLOCK, dtype=np.float64).reshape(-1, _BLOCK, 1),
        "cubics": np.array([*pieces, (0, 0, 0, 0)], np.float64).T.copy(),
        "pieces": np.array(len(pieces), np.float64),
        "padded": np.array([padded], np.int64),
    }
