"""Detic, from weights that know nothing, learns to find, place and name objects in images that it has not seen."""

import json

import numpy as np
from PIL import Image

from tests.support import run_cli
from tests.training.support import small_detic


def squares(folder, name, count, seed):
    """A red and a green rectangle on noise, one in each half."""
    random, images, boxes = np.random.default_rng(seed), [], []
    for number in range(count):
        pixels = random.integers(0, 60, (64, 64, 3), np.uint8)
        for half, colour in enumerate(random.permutation(2).tolist()):
            width, height, x, y = random.integers([18, 18, 0, 0], [26, 26, 7, 39]).tolist()
            pixels[y : y + height, 32 * half + x : 32 * half + x + width, colour] = 255
            boxes.append({"image_id": number, "category_id": colour, "bbox": [32 * half + x, y, width, height]})
        Image.fromarray(pixels).save(folder / f"{name}{number}.png")
        images.append({"id": number, "file_name": f"{name}{number}.png"})
    categories = [{"id": 0, "name": "red"}, {"id": 1, "name": "green"}]
    annotations = [box | {"id": number} for number, box in enumerate(boxes)]
    (folder / f"{name}.json").write_text(
        json.dumps({"images": images, "categories": categories, "annotations": annotations})
    )
    return folder / f"{name}.json"


def test_detic_learns(train, tmp_path):
    data, test = squares(tmp_path, "train", 24, seed=0), squares(tmp_path, "test", 6, seed=1)
    settings = small_detic(tmp_path, classes=2) | {"data": data, "size": "64x64", "shots": None, "negatives": "naive"}
    runs = (
        train(**settings | {"steps": 0}),
        train(**settings | {"steps": 60}, train="rpn,box,projection", crop=64, batch_size=2, learning_rate=3e-4),
    )
    before, after = (json.loads(run_cli("evaluate", run.path, test, "--json").stdout) for run in runs)
    print(before, after)
    assert before["ap50"] < 10
    assert after["ap50"] > 70
    assert after["ap"] > 30
