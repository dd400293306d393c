"""A head that has grown: further classes come from a head of their own, so the earlier ones answer as they did."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .candidates import best_candidates
from .interface import Features, Form, Head, Loss, Predictions
from .targets import Target


def with_odds_times(scores: Any, gains: Any) -> Any:
    """For numbers, arrays and tensors. A class's scores keep their order, and so its AP stays."""
    return gains * scores / (1 + (gains - 1) * scores)


class JoinedHead(Head):
    """`added` scores the `kept` classes of `earlier` too, as rivals, and only its other classes are taken.

    It gives its `candidates` best pairs of box and class and no more, which bounds how many of the others it displaces.
    The odds of each of its classes are multiplied by that class's entry of `gains`.
    """

    def __init__(self, earlier: Head, added: Head, kept: int, candidates: int, gains: Sequence[float]) -> None:
        super().__init__()
        self.earlier, self.added = earlier, added
        self.kept, self.candidates, self.gains = kept, candidates, gains
        # A tensor that moves with the head, as a CUDA graph cannot hold a transfer.
        self._gains = nn.Buffer(torch.tensor(gains, device=next(added.parameters()).device), persistent=False)

    def in_form(self, form: Form) -> "JoinedHead":
        return JoinedHead(self.earlier.in_form(form), self.added.in_form(form), self.kept, self.candidates, self.gains)

    def float_layers(self) -> Iterable[nn.Module]:
        return [*self.earlier.float_layers(), *self.added.float_layers()]

    def half_output_layers(self) -> Iterable[nn.Module]:
        return [*self.earlier.half_output_layers(), *self.added.half_output_layers()]

    def forward(self, features: Features) -> Predictions:
        first, second = self.earlier(features), self.added(features)
        total = second.scores.shape[2]
        new = second._replace(scores=self._own(second.scores))
        boxes, scores, classes, _ = best_candidates(new, self.candidates).values()
        columns = torch.arange(-self.kept, total - self.kept, dtype=classes.dtype, device=classes.device)
        table = (classes[..., None] == columns).float() * scores[..., None]
        return first._replace(
            boxes=torch.cat([first.boxes, boxes], dim=1),
            scores=torch.cat([nn.functional.pad(first.scores, (0, total - self.kept)), table], dim=1),
        )

    def proposals(self, features: Features) -> Tensor:
        return torch.cat([self.earlier.proposals(features), self.added.proposals(features)])

    def classify(self, features: Features, boxes: Tensor) -> Tensor:
        new = self._own(self.added.classify(features, boxes))
        return torch.cat([self.earlier.classify(features, boxes), new], dim=1)

    def losses(
        self, examples: Sequence[Features], targets: Sequence[Target], generators: Sequence[torch.Generator]
    ) -> dict[str, Loss]:
        return self.added.losses(examples, targets, generators)

    def _own(self, scores: Tensor) -> Tensor:
        return with_odds_times(scores[..., self.kept :], self._gains)
