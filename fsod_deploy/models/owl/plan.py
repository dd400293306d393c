"""OWL's most accurate settings for a task, within about twenty minutes of two cores."""

from ..family import ADAPTERS
from ..survey import Plan, Survey
from .variants import VARIANTS

_FEWEST_PATCHES = 144
_PATCH_PASSES = 240_000  # patches times views: what adapting may cost
# An object of under this many patches a side is placed better in a tile.
_SMALL, _SHARE_OF_SMALL = 2.0, 0.25
_TINY = 1.0
_WIDE = 1.5


def plan(survey: Survey) -> Plan:
    patch = VARIANTS[survey.model].patch
    own = survey.window[0] * survey.window[1] / patch**2

    def share_under(patches: float) -> float:
        kinds = filter(None, (survey.sizes, survey.detected_sizes))
        return max(sum(size * own**0.5 < patches for size in sizes) / len(sizes) for sizes in kinds)

    wanted = max(1 / survey.median_size**2, _FEWEST_PATCHES)  # the usual object then fills one
    if survey.unfamiliar and wanted <= own:
        height, width = survey.canvas(wanted, patch)
        steps = round(_PATCH_PASSES * patch**2 / (height * width) / 2, -1)
        settings = {"train": ADAPTERS, "size": f"{height}x{width}", "steps": int(steps)}
        return Plan(settings, "the model does not know these classes, and the objects are large enough for that canvas")
    if (small := share_under(_SMALL)) < _SHARE_OF_SMALL:
        return Plan({}, "the model knows such objects, and they are large")
    tiles = "2x2"
    if share_under(_TINY) >= _SHARE_OF_SMALL and max(survey.aspect, 1 / survey.aspect) >= _WIDE:
        tiles = "2x3" if survey.aspect > 1 else "3x2"
    return Plan({"tiles": tiles, "max_unlabelled": 0}, f"{small:.0%} of the objects are under {_SMALL:g} patches wide")
