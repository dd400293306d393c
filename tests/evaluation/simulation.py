"""Drawn scenes, and detectors of a chosen skill that find the same objects hard."""

from pathlib import Path

import numpy as np

from fsod_deploy.data import Dataset, Sample
from fsod_deploy.data.records import Category
from fsod_deploy.runtime import Detections


def simulate(seed, images, skills, shares=(0.5, 0.3, 0.2), clutter=3):
    """A dataset whose classes have these shares, and the detections for each skill."""
    random = np.random.default_rng(seed)
    names = [f"class {index}" for index in range(len(shares))]

    def boxes(count):
        corners = random.uniform(0, 300, (count, 2))
        return np.hstack([corners, corners + random.uniform(30, 90, (count, 2))])

    samples, found = [], [[] for _ in skills]
    for number in range(images):
        classes = random.choice(len(shares), 1 + random.poisson(3), p=shares)
        truth, ease = boxes(len(classes)), random.normal(0, 0.7) + random.normal(0, 0.7, len(classes))
        crowd, areas = np.zeros(len(truth), bool), (truth[:, 2:] - truth[:, :2]).prod(axis=1)
        samples.append(Sample(number, Path(f"{number}.jpg"), 400, 400, truth, classes, crowd, areas))
        for skill, own in zip(skills, found, strict=True):
            logits = skill + ease + random.normal(0, 0.5) + random.normal(0, 0.7, len(classes))
            near = truth + random.normal(0, 1, truth.shape) * (3 * np.exp(-0.2 * logits))[:, None]
            scores = 1 / (1 + np.exp(-np.concatenate([logits, random.normal(-1, 1, clutter)])))
            labels, order = np.concatenate([classes, random.choice(len(shares), clutter)]), np.argsort(-scores)
            every = np.vstack([near, boxes(clutter)]).astype(np.float32), scores.astype(np.float32), labels
            own.append(Detections(*every, tuple(names[index] for index in labels))[order])
    categories = tuple(Category(*pair) for pair in enumerate(names, 1))
    return Dataset(Path("simulated.json"), "coco", categories, tuple(samples)), *found
