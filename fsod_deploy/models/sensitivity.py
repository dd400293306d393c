"""How much a change inside a network matters to its detections, from one backward pass."""

import torch
from torch import Tensor

from .interface import Predictions

# An edge that moves by a quarter of its box's side counts like a change of 1 in the logit.
_BOX_GAIN = 4


def random_projection(predictions: Predictions, generator: torch.Generator) -> Tensor:
    """A sum of all scores and boxes with random signs, in which each detection counts as far as it is confident.

    Its gradient times a small change, squared, is on average the squared change in logits and boxes (Fisher's
    information), summed over the detections with their scores as weights.
    """
    boxes, scores = predictions.boxes, predictions.scores
    sides = (boxes[..., 2:] - boxes[..., :2]).detach().clamp(min=1).repeat(1, 1, 2)
    roots = scores.detach().sqrt()
    terms = scores / roots.clamp(min=1e-3), _BOX_GAIN * roots.amax(dim=2, keepdim=True) * boxes / sides
    signs = (torch.randn(term.shape, generator=generator).sign().to(term.device) for term in terms)
    return torch.stack([(term * sign).sum() for term, sign in zip(terms, signs, strict=True)]).sum()
