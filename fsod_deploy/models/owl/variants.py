"""The published OWL models."""

from typing import Literal, NamedTuple

from ..hub import HubModel


class Variant(NamedTuple):
    hub: HubModel
    kind: str  # transformers' model_type
    patch: int
    fit: Literal["inside", "stretch"]
    resample: Literal["bilinear", "bicubic"]


VARIANTS = {
    "owlvit-b32": Variant(
        HubModel("google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72"),
        "owlvit",
        32,
        "stretch",
        "bicubic",
    ),
    "owlvit-b16": Variant(
        HubModel("google/owlvit-base-patch16", "4b420debb9c806fc4caf9ecc8efb72208c0db892"),
        "owlvit",
        16,
        "stretch",
        "bicubic",
    ),
    "owlv2-b16": Variant(
        HubModel("google/owlv2-base-patch16-ensemble", "cfd3195ba4ea9592eec887ded089f4c08eff231d"),
        "owlv2",
        16,
        "inside",
        "bilinear",
    ),
}
