"""A network's settings. Importing this file loads no torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NetworkSpec:
    """Everything besides the weights that decides what a network computes."""

    model: str
    num_classes: int
    height: int | None = None  # None: the model's own size
    width: int | None = None
    # "text" compares regions with fixed class vectors. The other two are learned from scratch, as in TFA.
    classifier: Literal["text", "linear", "cosine"] = "text"
    # Detic's proposal NMS takes this many candidates, keeps `proposals`, and has `nms_rounds` in a graph.
    proposal_candidates: int = 1024
    proposals: int = 256
    nms_rounds: int = 32
    # In training, Detic keeps `training_proposals` per image and draws `sampled_boxes` of them at each step.
    sampled_boxes: int = 512
    training_proposals: int = 2000
    # OWL sees the whole image and, if this is more than 1 x 1, as many overlapping tiles of it.
    tile_rows: int = 1
    tile_columns: int = 1
