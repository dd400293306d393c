"""The published OWL models."""

from typing import Literal, NamedTuple


class Variant(NamedTuple):
    repository: str
    kind: str  # transformers' model_type
    patch: int
    fit: Literal["inside", "stretch"]
    resample: Literal["bilinear", "bicubic"]


VARIANTS = {
    "owlvit-b32": Variant("google/owlvit-base-patch32", "owlvit", 32, "stretch", "bicubic"),
    "owlvit-b16": Variant("google/owlvit-base-patch16", "owlvit", 16, "stretch", "bicubic"),
    "owlv2-b16": Variant("google/owlv2-base-patch16-ensemble", "owlv2", 16, "inside", "bilinear"),
}
