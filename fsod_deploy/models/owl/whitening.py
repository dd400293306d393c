"""A linear layer on whitened features, for which a plain L2 penalty is a good prior."""

import torch
from torch import Tensor, nn

# Added to every variance, as a share of their mean, so that directions of almost no variance are not blown up.
_SHRINKAGE = 0.5


class WhitenedLinear(nn.Module):
    """It gives zeros until `weight` [outputs, inputs] is trained. Whitened features have a mean length of 1."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.centre = nn.Buffer(torch.zeros(inputs))
        self.whitening = nn.Buffer(torch.zeros(inputs, inputs))

    @property
    def fitted(self) -> bool:
        return bool(self.whitening.any())

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Take the statistics of [N, inputs]."""
        self.centre.copy_(features.mean(dim=0))
        centred = features - self.centre
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(features))
        variances = variances.clamp(min=0)
        padded = variances + _SHRINKAGE * variances.mean() + 1e-12
        self.whitening.copy_(axes / (padded * (variances / padded).sum().clamp(min=1)).sqrt())

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ (self.whitening @ self.weight.T)

    def cosines(self, features: Tensor) -> Tensor:
        whitened = nn.functional.normalize((features - self.centre) @ self.whitening, dim=-1)
        return whitened @ nn.functional.normalize(self.weight, dim=-1).T
