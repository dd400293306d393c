"""Detic, from weights that know nothing, learns to find, place and name objects in images that it has not seen."""

import json
from itertools import accumulate

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from fsod_deploy.models.detic import centernet, head, network, pyramid
from fsod_deploy.models.detic.backbones import BACKBONES
from fsod_deploy.models.detic.variants import VARIANTS
from tests.support import run_cli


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


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU())
        self.maps = nn.ModuleList(nn.Conv2d(16, 16, 3, 2, 1) for _ in range(3))

    def forward(self, images):
        return list(accumulate(self.maps, lambda values, layer: layer(values).relu(), initial=self.stem(images)))[1:]


@pytest.fixture
def narrow(monkeypatch, tmp_path):
    """All of Detic's own code, at a width at which a step takes a moment."""
    torch.manual_seed(0)
    save_file(Backbone().state_dict(), tmp_path / "backbone.safetensors")
    monkeypatch.setattr(network, "imagenet_file", lambda _: tmp_path / "backbone.safetensors")
    monkeypatch.setattr(network, "read_imagenet", lambda path, *_: load_file(path))
    monkeypatch.setitem(BACKBONES, "detic-r18", Backbone)
    monkeypatch.setitem(VARIANTS, "detic-r18", VARIANTS["detic-r18"]._replace(widths=(16, 16, 16)))
    for module, name, value in (
        (pyramid, "CHANNELS", 64),
        (centernet, "CHANNELS", 64),
        (head, "_POOLED", 64 * 7 * 7),
        (head, "_HIDDEN", 64),
    ):
        monkeypatch.setattr(module, name, value)


def test_detic_learns(narrow, train, tmp_path):
    data, test = squares(tmp_path, "train", 24, seed=0), squares(tmp_path, "test", 8, seed=1)
    settings = {"data": data, "model": "detic-r18", "weights": "imagenet", "size": "64x64", "shots": None, "crop": 64}
    settings |= {"negatives": "naive", "proposals": 16, "batch_size": 2, "learning_rate": 2e-3, "warmup_steps": 10}
    runs = (train(**settings, steps=steps) for steps in (0, 120))
    before, after = (json.loads(run_cli("evaluate", run.path, test, "--json").stdout) for run in runs)
    assert before["ap"] < 5
    assert after["ap50"] > 90
    assert after["ap"] > 50
