"""Numbers and shapes as files write them. Each shape becomes the upright box around it."""

import math
from contextlib import suppress
from pathlib import Path

from ...errors import ImageError
from ..images import Size, upright_size
from ..records import MAX_DECLARED, NO_BOX, Box

_UNKNOWN_SIZE = Size(1000, 1000)  # lets the boxes of a missing image be counted


def as_number(text: str | None) -> float:
    """With a decimal point or comma. NaN if it is no number."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def declared_size(height: str | None, width: str | None) -> Size | None:
    sides = as_number(height), as_number(width)
    return Size(*map(round, sides)) if all(1 <= side <= MAX_DECLARED for side in sides) else None


def size_for_fractions(image: Path) -> Size:
    with suppress(ImageError):  # the check of all images reports it
        return upright_size(image)
    return _UNKNOWN_SIZE


def from_corner(x: float, y: float, width: float, height: float) -> Box:
    return x, y, x + width, y + height


def from_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_ellipse(x: float, y: float, across: float, down: float, radians: float = 0) -> Box:
    """From its centre, and its two radii before the turn."""
    if not math.isfinite(radians):
        return NO_BOX
    cosine, sine = math.cos(radians), math.sin(radians)
    return from_centre(x, y, 2 * math.hypot(across * cosine, down * sine), 2 * math.hypot(across * sine, down * cosine))
