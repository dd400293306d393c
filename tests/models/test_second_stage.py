from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data import FoundBoxes
from fsod_deploy.export.backends.plan_builder import build_plan
from fsod_deploy.models import CropPredictions, SecondStage, Trust, apply_deltas, distinct_boxes
from fsod_deploy.runtime import Canvas, preprocess
from fsod_deploy.training.second_stage.cropping import Cropper
from fsod_deploy.training.second_stage.examples import CropSampler
from fsod_deploy.training.second_stage.trainer import SecondStageTrainer
from fsod_deploy.training.selection import rescoring as trial
from tests.data.support import dataset, detections, logged, sample
from tests.serving.support import free_server
from tests.training.support import stored, tensors

BOXES = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10], [40, 0, 50, 10]]])


def test_a_crop_is_its_box_with_a_margin_and_swapped_sides_mirror_it(tiny_dino):
    stage, pixels = SecondStage(1, str(tiny_dino), ""), torch.zeros(1, 100, 200, 3, dtype=torch.uint8)
    pixels[..., 0], pixels[..., 1] = torch.arange(200), torch.arange(100)[:, None]
    plain, mirrored = stage.crops(pixels, torch.tensor([[[50.0, 20, 122, 56], [122, 20, 50, 56]]]))
    assert plain[0, 0].tolist() == pytest.approx(np.arange(38, 134, 6) + 2.5, abs=0.01)
    assert plain[1, :, 0].tolist() == pytest.approx(np.arange(14, 62, 3) + 1, abs=0.01)
    assert torch.allclose(mirrored, plain.flip(2), atol=0.01)


@pytest.fixture(scope="module")
def cropping(tiny_dino, workbench):
    stage, sample = SecondStage(1, str(tiny_dino), ""), fsod_deploy.load_dataset(workbench).samples[0]
    canvas = Canvas(128, 192, "stretch", "bilinear")
    return stage, Cropper(stage, [sample], canvas), preprocess(sample.path, canvas)


@given(st.lists(st.floats(-0.25, 1.25), min_size=4, max_size=4))
def test_training_cuts_the_crops_that_serving_does(cropping, shares):
    stage, crop, image = cropping
    own, placed = (torch.tensor(shares) * torch.tensor(size[::-1] * 2) for size in (image.original, image.size))
    served = stage.crops(torch.from_numpy(image.pixels)[None], placed[None, None])
    assert torch.allclose(crop([0], own[None]), served, atol=0.1)


@pytest.mark.parametrize("hflip", [True, False])
def test_the_deltas_lead_to_the_drawn_box_and_only_a_safe_mirror_is_used(hflip):
    data = dataset([sample(0, [0], [[40, 20, 60, 30]])], "ab", federated=True)
    batch = CropSampler(data, {}, hflip=hflip)(64, [0], np.random.default_rng(0))
    rows = (batch.targets.refined > 0) & (batch.targets.deltas.abs().amax(dim=1) < 0.4)
    ends = {tuple(box) for box in apply_deltas(batch.boxes, batch.targets.deltas)[rows].round().tolist()}
    assert ends == {(40, 20, 60, 30), *[(60, 20, 40, 30)] * hflip}


@pytest.mark.parametrize(("confidence", "mask", "score"), [(None, [1, 0], 0), (0.3, [1, 0], 0), (0.8, [1, 0.8], 0.8)])
def test_a_proposal_is_a_negative_only_of_the_classes_that_are_known_there(confidence, mask, score):
    """The first image is labelled for a alone, and the proposal lies on what may be a b."""
    there = [60.0, 60, 90, 90]
    data = dataset([sample(0, [0], [[0, 0, 20, 20]]), sample(1, [1], [[0, 0, 20, 20]])], "ab", federated=True)
    if confidence:
        data = data.with_found([FoundBoxes(np.array([there]), np.array([1]), np.array([confidence])), FoundBoxes()])
    batch = CropSampler(data, {0: detections(("a", 0.9, there))}, hflip=False)(200, [0], np.random.default_rng(0))
    row = (batch.boxes - torch.tensor(there)).abs().sum(dim=1).argmin()
    assert (batch.images == 0).all()
    assert batch.targets.mask[row].tolist() == pytest.approx(mask)
    assert batch.targets.scores[row].tolist() == pytest.approx([0, score])


def test_no_folds_stage_sees_its_images_and_the_run_gets_their_mean(train, monkeypatch):
    seen, real = [], SecondStageTrainer._train

    def spy(self, start, sampler, crop, images, steps, number):
        seen.append((self, set(images) & set(self.folds[number - 1])))
        return real(self, start, sampler, crop, images, steps, number)

    monkeypatch.setattr(SecondStageTrainer, "_train", spy)
    monkeypatch.setattr(trial, "_LEAST_GAIN", -1e6)
    stored_weight = tensors(train(folds=3))["second_look.classifier.weight"]
    assert len(seen) >= 3 and not any(shared for _, shared in seen)
    weights = torch.stack([state["classifier.weight"] for state in seen[0][0].states])
    assert torch.allclose(stored_weight, weights.mean(dim=0)) and not torch.allclose(stored_weight, weights[0])


def test_it_looks_at_each_object_once_and_changes_all_its_boxes_and_no_others():
    scores = torch.tensor([[0.81, 0.64, 0.49, 0.36]])
    chosen = distinct_boxes(BOXES, scores, 2, 0)
    assert torch.equal(chosen, BOXES[:, [0, 2]])
    table = torch.stack([scores, 0 * scores], dim=2)
    second = CropPredictions(torch.tensor([[[0.25, 0.25], [1, 0]]]).logit(), torch.tensor([[[0, 0, 0.2, 0], [0] * 4]]))
    boxes, after = Trust(0.5, refinement=0.5).applied(BOXES, table, chosen, second)
    assert after[0].T.tolist() == [pytest.approx([0.45, 0.4, 0.7, 0.36]), [0] * 4]
    assert boxes[0, :, 2].tolist() == [11, 11.5, 30, 50]
    assert Trust(0.5, naming=True).applied(BOXES, table, chosen, second)[1][0, 0].tolist() == pytest.approx([0.45] * 2)


def test_it_is_served_as_it_was_measured(train, tiny_dino, workbench, tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_LEAST_GAIN", -1e6)
    settings, test = {"train": "adapters", "adapter_rank": 2, "steps": 2}, workbench.with_name("test.json")
    run, plain = (
        train(second_look=4, crop_encoder=tiny_dino, val=test, **settings),
        train(second_look=0, val=test, **settings),
    )
    image = workbench.parent / "images" / "test-00.jpg"
    with fsod_deploy.load(run) as twice, fsod_deploy.load(plain) as once:
        expected = twice.predict(image, 0)
        assert expected.scores[:5] != pytest.approx(once.predict(image, 0).scores[:5], abs=0.01)
    assert fsod_deploy.evaluate(run, test).ap == pytest.approx(run.metrics["after"]["ap"], abs=0.2)
    with (
        free_server(fsod_deploy.export(run, tmp_path / "repo").parent) as server,
        fsod_deploy.load(server.grpc_url) as served,
    ):
        assert served.predict(image, 0).scores[:20] == pytest.approx(expected.scores[:20], abs=1e-3)
    with logged() as messages:
        assert set(train(weights=run.path, steps=0).metrics["thresholds"].values()) == {0.1}
    assert any("second stage" in message and "not carried over" in message for message in messages)
    if find_spec("tensorrt_rtx"):
        (head,) = (tmp_path / "repo").glob("head-*/1/model.onnx")
        build_plan(head, tmp_path / "head.plan", 2, trt=import_module("tensorrt_rtx"))
        assert (tmp_path / "head.plan").stat().st_size > 1000

    manifest = run.path / "run.json"
    manifest.write_text(manifest.read_text().replace(str(tiny_dino), str(tmp_path / "moved")))
    with pytest.raises(FsodError, match=r"moved, is not a folder.*second stage"):
        fsod_deploy.load(run)


@pytest.mark.parametrize("alike", [True, False])
def test_it_is_kept_where_the_head_confuses_what_crops_tell_apart(grid_family, tiny_dino, tmp_path, monkeypatch, alike):
    """The toy trunk sees only a square's mean colour. The crops are taken to cost as much as it does."""
    monkeypatch.setattr(trial, "gigaflops_of_crops", lambda *_: 2e-7)
    random, records = np.random.default_rng(0), []
    for number in range(24):
        pixels, (left, top) = (
            random.integers(0, 60, (16, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1),
            32 * random.integers(4, size=2),
        )
        halves = [(120, 0, 120)] * 2 if number % 2 else [(240, 0, 0), (0, 0, 240)] if alike else [(0, 240, 0)] * 2
        pixels[top : top + 32, left : left + 32] = np.repeat(halves, 16, axis=0)
        Image.fromarray(pixels).save(path := tmp_path / f"{number}.png")
        records.append({"image": path, "boxes": [[left, top, left + 32, top + 32]], "labels": ["ab"[number % 2]]})
    settings = {
        "model": "grid",
        "cells": 4,
        "negatives": "completed",
        "crop_encoder": tiny_dino,
        "complete_images": "*",
    }
    data = fsod_deploy.Dataset.from_records(records)
    run = fsod_deploy.finetune(data, tmp_path / "run", learning_rate=2, steps=200, batch_size=2, **settings)
    assert (run.metrics["second_look"]["kept"], stored(run, "run")["second_look"] is not None) == (alike, alike)
    assert run.metrics["after"]["ap"] > 85


def test_errors_of_rounding_do_not_choose_among_the_boxes_of_a_plain_background():
    corners = torch.arange(300.0)[None, :, None] * 4
    boxes, random = corners + torch.tensor([0, 0, 20, 20]), torch.Generator().manual_seed(0)
    scores = torch.full((1, 300), 0.005).index_fill(1, torch.tensor([200]), 0.5)
    one, other = (
        distinct_boxes(boxes, scores + 1e-8 * torch.randn(300, generator=random), 4, 2**-14) for _ in range(2)
    )
    assert torch.equal(one, other) and one[0, :2, 0].tolist() == [800, 0]
