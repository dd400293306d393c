import json

import numpy as np
import torch
from safetensors.torch import load_file

import fsod_deploy
from tests.models.detic import standins


def tensors(run):
    return load_file(run.path / "weights.safetensors")


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def stored(run, name):
    return json.loads((run.path / f"{name}.json").read_text(encoding="utf-8"))


def weights_in_use(run):
    with fsod_deploy.load(run, device="cpu") as detector:
        return detector.network.state_dict()


def small_detic(folder, classes=3):
    """Settings for the stand-in ResNet-18, small enough for a step to take a moment."""
    np.save(folder / "vectors.npy", standins.golden("r18")["class_embeddings"][:classes])
    return {
        "model": "detic-r18",
        "weights": standins.checkpoint("r18"),
        "class_vectors": folder / "vectors.npy",
        "size": "96x128",
        "proposals": 16,
        "training_proposals": 16,
        "sampled_boxes": 8,
        "negatives": "pseudo",
        "shots": 1,
        "steps": 2,
    }
