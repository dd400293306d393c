"""DiGeo's parts (Ma et al., 2023), for one sigmoid per class: fixed class vectors, margins and self-distillation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def simplex_etf(classes: int) -> Tensor:
    """[C, C]: unit vectors that are all equally far apart, and as far as can be."""
    return nn.functional.normalize(torch.eye(classes) - (classes > 1) / classes, dim=1)


class Margins(nn.Module):
    """Training lowers the logits of rare classes, which must then be learned with room to spare. Detection does not."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.prior = nn.Buffer(torch.zeros(classes))
        self.learned = nn.Parameter(torch.zeros(classes))  # only by a student
        self.teacher: Callable[..., Tensor] | None = None  # gives logits, as the head did before it started again

    def set_counts(self, boxes: Sequence[int]) -> None:
        counts = torch.tensor(boxes).float().clamp(min=1)
        self.prior.copy_((counts / counts.max()).log())

    def forward(self, logits: Tensor, targets: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The logits and the targets for the loss. The teacher, if there is one, is asked about `inputs`."""
        if self.teacher is None:
            return logits + self.prior, targets
        with torch.no_grad():
            taught = (self.teacher(*inputs) + self.prior).sigmoid()
        return logits + self.prior + self.learned, (targets + taught) / 2
