"""Which classes may share an object, and so are spared by NMS across classes."""

import torch
from torchvision.ops import box_iou

from ..data import Dataset


def overlapping_classes(dataset: Dataset, iou: float) -> set[tuple[int, int]]:
    """The pairs of classes that are labelled on one object somewhere."""
    pairs = set()
    for sample in dataset.samples:
        boxes, classes = torch.tensor(sample.boxes[~sample.crowd]), sample.classes[~sample.crowd].tolist()
        pairs |= {(classes[one], classes[other]) for one, other in torch.nonzero(box_iou(boxes, boxes) > iou).tolist()}
    return {(first, second) for first, second in pairs if first < second}
