"""OWL's most accurate settings for a task, and its fastest, each within about twenty minutes of two cores."""

from dataclasses import replace
from typing import Any

from ..family import ADAPTERS
from ..survey import Plan, Survey
from .variants import VARIANTS

_FEWEST_PATCHES = 144
_PATCH_PASSES = 240_000  # patches times views: what adapting may cost
_FAST_PATCH_PASSES = 160_000  # the cuts take time too
_WORTH_TRYING = 0.85  # of the model's own canvas
# An object of under this many patches a side is placed better in a tile.
_SMALL, _SHARE_OF_SMALL = 2.0, 0.25
_TINY, _LARGE = 1.0, 3.0
_WIDE = 1.5
# From such a long side over the short one, images can do as well as in a square with this share of the patches in
# their own shape.
_UNDISTORTED = {_WIDE: 0.78, 1.3: 0.75}


def reach_of(side: int) -> int:
    """How many patches a side of the model's own can be stretched over, with cropped positions."""
    return side + side // 6


def plan(survey: Survey) -> Plan:
    patch = VARIANTS[survey.model].patch
    own = survey.window[0] * survey.window[1] / patch**2

    def share_under(patches: float) -> float:
        kinds = filter(None, (survey.sizes, survey.detected_sizes))
        return max(sum(size * own**0.5 < patches for size in sizes) / len(sizes) for sizes in kinds)

    wanted = max(1 / survey.median_size**2, _FEWEST_PATCHES)  # the usual object then fills one
    if survey.unfamiliar and wanted <= own:
        canvas = survey.canvas(wanted, patch)
        too_wide = survey.own_side and max(canvas) > survey.own_side  # for the cropped positions of an earlier run
        return _adapted(*canvas, patch, _PATCH_PASSES, {"positions": "resampled"} if too_wide else {})
    if (small := share_under(_SMALL)) < _SHARE_OF_SMALL:
        return Plan({}, "the model knows such objects, and they are large")
    if survey.turning:
        return Plan({}, "a turning canvas has no tiles, which would suit these small objects")
    tiles = "2x2"
    if share_under(_TINY) >= _SHARE_OF_SMALL and _elongation(survey) >= _WIDE:
        tiles = "2x3" if survey.aspect > 1 else "3x2"
    return Plan({"tiles": tiles, "max_unlabelled": 0}, f"{small:.0%} of the objects are under {_SMALL:g} patches wide")


def fast_plans(survey: Survey, share: float) -> list[Plan]:
    """Positions are cropped: a frozen trunk keeps far more of its AP with them than with resampled ones."""
    patch = VARIANTS[survey.model].patch
    side = (survey.own_side or min(survey.window)) // patch
    layout: dict[str, Any] = {"positions": "cropped"}
    if survey.elongation:
        layout["turning"] = True
        survey = replace(survey, aspect=survey.elongation if survey.aspect > 1 else 1 / survey.elongation)

    def canvas(cells: float, longest: int) -> tuple[int, int]:
        height, width = survey.canvas(cells, patch)
        return min(height, longest * patch), min(width, longest * patch)

    wanted = max(1 / survey.median_size**2, _FEWEST_PATCHES)
    if survey.unfamiliar and wanted <= side**2:
        height, width = canvas(share * wanted, side)
        return [_adapted(height, width, patch, _FAST_PATCH_PASSES * share, layout)]
    # Small objects lose more AP to a smaller canvas than to a smaller encoder, unless a square distorts them.
    wanted = max((_LARGE / survey.median_size) ** 2, _FEWEST_PATCHES)
    most = side**2 * next((kept for least, kept in _UNDISTORTED.items() if _elongation(survey) >= least), 1)
    height, width = canvas(share * min(wanted, most), reach_of(side) if _elongation(survey) >= _WIDE else side)
    has_it = _has_canvas(survey, height, width) or (share == 1 and min(wanted, most) == side**2)
    if has_it or height * width > _WORTH_TRYING * (side * patch) ** 2:
        return []
    settings = {"size": f"{height}x{width}", **layout}
    return [Plan(settings, "that suits the images and their objects", keeps_detail=share == 1 and wanted >= most)]


def _has_canvas(survey: Survey, height: int, width: int) -> bool:
    """Whether the surveyed network has it already. One that does not turn lacks any canvas that should."""
    if survey.turning:
        return survey.window in ((height, width), (width, height))
    return survey.window == (height, width) and not survey.elongation


def _elongation(survey: Survey) -> float:
    return max(survey.aspect, 1 / survey.aspect)


def _adapted(height: int, width: int, patch: int, patch_passes: float, more: dict[str, Any]) -> Plan:
    steps = round(patch_passes * patch**2 / (height * width) / 2, -1)
    settings = {"train": ADAPTERS, "size": f"{height}x{width}", "steps": int(steps), **more}
    return Plan(settings, "the model does not know these classes, and the objects are large enough for that canvas")
