"""Asking a network whether it finds the labelled boxes, and whether it names them."""

import numpy as np
import torch

from ..data import Dataset
from ..prefetching import prefetch
from ..progress import track
from ..runs import TorchDetector
from ..runtime import preprocess
from .diagnosis import Recall, naming_accuracy, proposal_recall


@torch.no_grad()
def diagnose(detector: TorchDetector, dataset: Dataset, title: str) -> tuple[Recall, Recall]:
    """The proposals' recall, and the accuracy on the labelled boxes themselves."""
    head = detector.network.head
    names = list(map(dataset.name_now, detector.classes))
    columns = [column for column, name in enumerate(names) if name in dataset.names]
    known = [dataset.names.index(names[column]) for column in columns]
    regions, tables = [], []
    images = prefetch(lambda sample: preprocess(sample.path, detector.network.canvas), dataset.samples)
    for sample, image in zip(track(dataset.samples, title), images, strict=True):
        features, size, original = detector.features(image)
        scale = np.array([size.width / original.width, size.height / original.height] * 2, np.float32)
        proposals = head.proposals(features)
        regions.append((proposals.cpu().numpy() / scale).clip(0, [original.width, original.height] * 2))
        table = np.zeros((len(sample.boxes), len(dataset.names)), np.float32)
        if len(table):
            scores = head.classify(features, torch.tensor(sample.boxes * scale).to(proposals))
            np.maximum.at(table.T, known, scores.cpu().numpy().T[columns])  # merged classes score as their best
        tables.append(table)
    return proposal_recall(dataset, regions), naming_accuracy(dataset, tables)
