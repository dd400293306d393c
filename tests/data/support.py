"""Small datasets, on disk and in memory."""

import json
import logging
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from fsod_deploy.data.dataset import Dataset
from fsod_deploy.data.records import Category
from fsod_deploy.data.sample import Sample
from fsod_deploy.runtime.detections import Detections


def document():
    """Three 60 x 40 images: a cat and a dog, a dog, and nothing."""
    return {
        "categories": [{"id": 7, "name": "dog"}, {"id": 0, "name": "cat"}],
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 60, "height": 40} for n in (1, 2, 3)],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 0, "bbox": [5, 10, 20, 15]},
            {"id": 2, "image_id": 1, "category_id": 7, "bbox": [30, 5, 25, 30]},
            {"id": 3, "image_id": 2, "category_id": 7, "bbox": [0, 0, 60, 40]},
        ],
    }


def save(folder, content=None, name="labels.json", images="images"):
    """Write the file, and the three images unless `images` is None."""
    if images is not None:
        (folder / images).mkdir(parents=True, exist_ok=True)
        for number in (1, 2, 3):
            Image.effect_noise((60, 40), 50).save(folder / images / f"{number}.jpg")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content or document()))
    return folder / name


def sample(number, classes, boxes=None, crowd=None, **flags):
    """By default, 10 x 10 boxes in a row."""
    if boxes is None:
        boxes = [[20 * row, 0, 20 * row + 10, 10] for row in range(len(classes))]
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    crowd = np.array(crowd or [False] * len(classes), bool)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    flags = {key: frozenset(value) for key, value in flags.items()}
    return Sample(number, Path(f"{number}.jpg"), 400, 300, boxes, np.array(classes, np.int64), crowd, areas, **flags)


def dataset(samples, names="abc", federated=False):
    categories = tuple(Category(10 + 2 * index, name) for index, name in enumerate(names))
    return Dataset(Path("memory.json"), "coco", categories, tuple(samples), federated)


def datasets():
    """Three classes; the first image has one box, so that something can always be drawn."""
    images = st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=8)
    return images.map(lambda rest: dataset(sample(n, classes) for n, classes in enumerate([[0], *rest])))


def detections(*found, names=None):
    """From (label, score, box) triples."""
    labels, scores, boxes = zip(*found, strict=True) if found else ((), (), ())
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    classes = np.array([names.index(label) if names else 0 for label in labels], np.int32)
    return Detections(boxes, np.array(scores, np.float32), classes, labels)


def content(data):
    """Everything that a dataset says about its images, in a form that compares."""
    return [
        (s.id, s.width, s.height, s.boxes.round(5).tolist(), s.classes.tolist(), s.crowd.tolist(), s.absent, s.partial)
        for s in data.samples
    ]


@contextmanager
def logged():
    """Collect the library's messages, whether or not a command has redirected them."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fsod_deploy").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("fsod_deploy").removeHandler(handler)
