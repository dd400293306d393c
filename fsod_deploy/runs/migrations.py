"""All that knows how earlier releases stored a run or a study. The rest of the package sees today's form alone.

`runtime/migrations.py` does the same for model repositories, which are read where this package is not installed.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

_RENAMED_KEYS = {"batch": "batch_size", "mirror": "hflip", "turns": "rot90", "penalty": "l2_sp"}
# A second stage was once a linear classifier on the frozen encoder, with smaller crops, and moved no box.
_LINEAR_STAGE = {"naming": False, "refinement": 0, "patches": 7, "margin": 0.1}
_UNROUNDED = {"score_step": 0}  # as its boxes were chosen then, which decides among near ties
_RENAMED_TENSORS = {f"second_look.{name}": f"second_look.classifier.{name}" for name in ("weight", "bias")}

T = TypeVar("T")


def current_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored recipe, with its keys under their names of today. Where it has both names, today's counts."""
    renamed = {new: settings[old] for old, new in _RENAMED_KEYS.items() if old in settings}
    return renamed | {key: value for key, value in settings.items() if key not in _RENAMED_KEYS}


def current_manifest(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a run.json of any format version. A ValueError if they cannot be a manifest's."""
    try:
        settings = current_settings(fields["settings"])
        stage = fields.get("second_look") and _LINEAR_STAGE | _UNROUNDED | fields["second_look"]
        # Before a manifest had `former_classes`, only its recipe told which classes were renamed or dropped.
        former = dict(settings.get("rename") or {}) | dict.fromkeys(settings.get("drop") or ())
    except (KeyError, TypeError, AttributeError):
        raise ValueError("its settings are not a recipe") from None
    return {"former_classes": former, **fields, "settings": settings, "second_look": stage}


def current_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    return {_RENAMED_TENSORS.get(name, name): tensor for name, tensor in tensors.items()}
