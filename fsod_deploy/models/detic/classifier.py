"""From a region's projection to one logit per class. All stages share it."""

import torch
from torch import Tensor, nn

from ...errors import FsodError
from ..digeo import Margins, simplex_etf
from ..spec import ClassifierKind
from .centernet import PRIOR_LOGIT

VECTOR_LENGTH = 512
_SCALES = {"text": 50.0, "cosine": 20.0, "linear": 1.0, "etf": 20.0}


class Classifier(nn.Module):
    """`aligned` says that the projection was trained against CLIP's vectors, which makes most logits negative."""

    def __init__(self, kind: ClassifierKind, classes: int, *, aligned: bool) -> None:
        super().__init__()
        self.scale = _SCALES[kind]
        self.offset = 0.0 if aligned and kind == "text" else PRIOR_LOGIT
        length = 0.01 if kind == "linear" else 1.0
        vectors = length * _unit(torch.randn(classes, VECTOR_LENGTH))
        if kind == "etf" and classes > VECTOR_LENGTH:
            raise FsodError(f"Detic's etf classifier holds {VECTOR_LENGTH} classes, not {classes}. Use cosine.")
        # DiGeo's are turned at random, and then never trained.
        self.vectors = (
            nn.Buffer(simplex_etf(classes) @ torch.linalg.qr(vectors.T).Q.T) if kind == "etf" else nn.Parameter(vectors)
        )
        self.margins = Margins(classes) if kind == "etf" else None
        self.bias = nn.Parameter(torch.zeros(classes)) if kind == "linear" else None

    def forward(self, projections: Tensor) -> Tensor:
        if self.bias is not None:
            return projections @ self.vectors.t() + self.bias + self.offset
        return self.scale * _unit(projections) @ _unit(self.vectors).t() + self.offset


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors * vectors).sum(-1, keepdim=True).clamp(min=1e-24).sqrt()
