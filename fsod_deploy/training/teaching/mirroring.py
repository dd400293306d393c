"""One answer from an image and its mirror image. It beats the network's own, so the network can learn from it."""

from collections.abc import Sequence

import numpy as np

from ...data import pairwise_iou
from ...runtime import Detections
from ..fitting.state import State, applied
from ..fitting.trainer import Trainer

_MIRROR_IOU = 0.6


def search(trainer: Trainer, state: State, images: Sequence[int]) -> dict[int, Detections]:
    """In each of those images of the pool and, if that is safe, in its mirror image."""
    samples = trainer.pool.take(images).samples
    found = trainer.detect(state, samples)
    if trainer.recipe.hflip:
        with applied(trainer.network, state):
            both = zip(found, trainer.detect_live(samples, hflip=True), samples, strict=True)
        found = [with_mirror(own, mirrored, sample.width) for own, mirrored, sample in both]
    return dict(zip(images, found, strict=True))


def with_mirror(found: Detections, mirrored: Detections, width: int) -> Detections:
    """Each box and score is averaged with its twin's in `mirrored`. One without a twin keeps half its score."""
    if not len(found) or not len(mirrored):
        return Detections(found.boxes, found.scores / 2, found.classes, found.labels)
    others = (mirrored.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]).astype(np.float32)
    near = pairwise_iou(found.boxes, others) > _MIRROR_IOU
    offers = (near & (found.classes[:, None] == mirrored.classes)) * mirrored.scores
    boxes = np.where(offers.any(axis=1, keepdims=True), (found.boxes + others[offers.argmax(axis=1)]) / 2, found.boxes)
    scores = (found.scores + offers.max(axis=1)) / 2
    return Detections(boxes, scores, found.classes, found.labels)[np.argsort(-scores, kind="stable")]
