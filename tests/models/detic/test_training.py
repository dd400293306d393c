"""Losses and gradients against the original implementation, and what training relies on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fsod_deploy.models.detic.centernet import cells_of
from fsod_deploy.models.detic.centernet_losses import cell_targets, centernet_losses
from fsod_deploy.models.detic.checkpoint import official_key
from fsod_deploy.models.detic.matching import match, sample
from fsod_deploy.models.targets import Target

from . import standins

LEVELS = ("p3", "p4", "p5")


@pytest.fixture(scope="module")
def golden():
    return standins.golden("r18.train")


def target(boxes=(), classes=(), negatives=(True,) * 7):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    classes = torch.as_tensor(classes, dtype=torch.int64)
    return Target(boxes, classes, torch.as_tensor(negatives), torch.zeros(7, dtype=torch.bool))


def golden_targets(golden, negatives=((True,) * 7,) * 2):
    rows = [golden["gt_image"] == image for image in range(2)]
    return [target(golden["gt_boxes"][rows[at]], golden["gt_classes"][rows[at]], negatives[at]) for at in range(2)]


def golden_features(features, golden):
    proposals = [torch.from_numpy(golden["proposals"][golden["proposals_image"] == image]) for image in range(2)]
    return [features | {"training_proposals": boxes[None]} for boxes in proposals]


def head_losses(network, images, targets, seed=0):
    examples = [network.head.prepare(*image) for image in zip(images, targets, strict=True)]
    return means(network.head.losses(examples, targets, [torch.Generator().manual_seed(seed)] * len(targets)))


def means(losses):
    return {name: loss.mean for name, loss in losses.items()}


def per_stage(losses, kind):
    return [losses[f"loss_{kind}_stage{stage}"].item() for stage in range(3)]


def train_only(network, *parts):
    for name, parameters in network.parts().items():
        for parameter in parameters:
            parameter.requires_grad_(name in parts)


def crop_losses(network, targets, seed=0):
    """All the losses of one step on small crops."""
    pixels = torch.randint(
        256, (len(targets), 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    batch = network.trunk.training_features(pixels, torch.tensor([[64, 96]] * len(targets), dtype=torch.int32))
    images = [{name: value[at : at + 1] for name, value in batch.items()} for at in range(len(targets))]
    return means(network.trunk.losses(batch, targets)) | head_losses(network, images, targets, seed)


def test_cascade_losses_and_gradients_match_the_original(r18, features, golden):
    images = [
        image | {name: image[name].clone().requires_grad_() for name in LEVELS}
        for image in golden_features(features, golden)
    ]
    losses = head_losses(r18, images, golden_targets(golden))
    assert_allclose(per_stage(losses, "cls"), golden["loss_cls_plain"], rtol=1e-4)
    assert_allclose(per_stage(losses, "box_reg"), golden["loss_box"], rtol=1e-4)

    sum(losses.values()).backward()
    gradients = {official_key(key, "detic-r18"): value.grad for key, value in r18.named_parameters()}
    norms = [gradients[name].double().norm() for name in golden["grad_names"]]
    assert_allclose(norms, golden["grad_norms"], rtol=1e-4)
    norms = [torch.cat([image[name].grad for image in images]).double().norm() for name in LEVELS]
    assert_allclose(norms, golden["grad_feature_norms"], rtol=1e-4)


@pytest.mark.parametrize(("parts", "described"), [(("projection",), 3), (("projection", "box"), 1), (("roi",), 0)])
def test_masked_losses_match_the_paper_at_every_depth_of_caching(r18, features, golden, parts, described):
    train_only(r18, *parts)
    images, targets = golden_features(features, golden), golden_targets(golden, ~golden["present"])
    examples = [r18.head.prepare(*image) for image in zip(images, targets, strict=True)]
    assert sum(name.startswith("box_features") for name in examples[0]) == described
    assert ("p3" in examples[0]) == (described < 3)
    losses = means(r18.head.losses(examples, targets, [torch.Generator()] * 2))
    assert_allclose(per_stage(losses, "cls"), golden["loss_cls_negatives"], rtol=1e-4)
    assert_allclose(per_stage(losses, "box_reg"), golden["loss_box"], rtol=1e-4)


def test_losses_without_boxes_match_the_original(r18, features, golden):
    losses = head_losses(r18, golden_features(features, golden), [target(), target()])
    assert_allclose(per_stage(losses, "cls"), golden["loss_cls_no_gt"], rtol=1e-4)
    assert per_stage(losses, "box_reg") == [0, 0, 0]


def test_centernet_targets_match_the_original(golden):
    cells = cells_of(608, 480)
    counts = [rows * columns for rows, columns in cells.shapes]

    def by_level_then_image(first, second):
        return torch.cat([torch.cat(level) for level in zip(first.split(counts), second.split(counts), strict=True)])

    first, second = (cell_targets(one.boxes, cells) for one in golden_targets(golden))
    heatmap, positives, regressed, distances = map(by_level_then_image, first, second)
    assert_allclose(heatmap, golden["cn_heat_target"], atol=1e-5)
    assert_allclose(positives, np.bincount(golden["cn_pos_index"], minlength=len(heatmap)))
    assert regressed.nonzero()[:, 0].tolist() == golden["cn_reg_index"].tolist()
    assert_allclose(distances[regressed], golden["cn_reg_target"], atol=1e-5)


def test_centernet_losses_and_training_proposals_match_the_original(r18, features, golden):
    losses = r18.trunk.losses(
        {name: torch.cat([value] * 2) for name, value in features.items()}, golden_targets(golden)
    )
    for ours, theirs in (("agn_pos", "pos"), ("agn_neg", "neg"), ("loc", "loc")):
        assert_allclose(losses[f"loss_centernet_{ours}"].mean, golden[f"cn_loss_{theirs}"], rtol=1e-4)
    gaps = torch.cdist(features["training_proposals"][0], torch.from_numpy(golden["cn_proposal_boxes"]), p=torch.inf)
    assert gaps.shape == (2000, 2000)
    assert (gaps.amin(0) > 0.01).float().mean() <= 0.01


def test_a_masked_class_gets_exactly_no_gradient(r18):
    train_only(r18, "classifier")
    negatives = [False, True, False, False, False, False, False]
    sum(crop_losses(r18, [target([8, 8, 40, 50], [4], negatives)]).values()).backward()
    assert r18.head.classifier.vectors.grad.any(dim=1).nonzero()[:, 0].tolist() == [1, 4]


def test_the_parts_divide_the_parameters(r18):
    listed = [id(parameter) for part in r18.parts().values() for parameter in part]
    assert sorted(listed) == sorted(map(id, r18.parameters()))


def test_a_batch_without_boxes_still_trains(r18):
    losses = crop_losses(r18, [target()])
    sum(losses.values()).backward()
    assert losses["loss_centernet_agn_pos"] == losses["loss_centernet_loc"] == 0 < losses["loss_centernet_agn_neg"]
    assert all(value.grad.isfinite().all() for value in r18.parameters() if value.grad is not None)
    assert r18.trunk.backbone.conv1.weight.grad.any()


def test_an_image_without_proposals_or_boxes_has_no_loss(r18, features):
    train_only(r18, "projection", "box")
    losses = head_losses(r18, [features | {"training_proposals": torch.zeros(1, 5, 4)}], [target()])
    sum(losses.values()).backward()
    assert sum(losses.values()) == 0


def test_only_the_given_generator_decides_the_sample(r18, monkeypatch):
    monkeypatch.setattr(r18.head, "sampled_boxes", 8)
    before = torch.get_rng_state()
    first, again, other = (
        crop_losses(r18, [target([8, 8, 40, 50], [4])], seed)["loss_cls_stage0"] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(before, torch.get_rng_state())


def test_losses_stay_in_float32_under_autocast(r18, monkeypatch):
    monkeypatch.setattr(r18.head, "sampled_boxes", 4)
    with torch.autocast("cpu", torch.bfloat16):
        losses = crop_losses(r18, [target([8, 8, 40, 50], [4])])
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())


@given(st.integers(0, 30), st.integers(0, 30), st.integers(4, 40))
def test_at_most_a_quarter_of_a_full_sample_is_foreground(hits, misses, count):
    regions = torch.tensor([[0.0, 0, 10, 10]] * hits + [[20.0, 20, 30, 30]] * misses).reshape(-1, 4)
    rows = sample(regions, target([0, 0, 10, 10], [2]), count, torch.Generator().manual_seed(0)).tolist()
    foreground = sum(row < hits for row in rows)
    assert foreground == min(hits, count // 4)
    assert len(set(rows)) == len(rows) == foreground + min(misses, count - foreground)


def test_no_proposal_is_discouraged_in_the_middle_of_a_doubted_box():
    cells = cells_of(64, 64)
    heatmap = torch.zeros(1, len(cells.centres), requires_grad=True)
    ignored = replace(target(), ignore_boxes=torch.tensor([[0.0, 0, 24, 24]]), ignore_classes=torch.tensor([0]))
    centernet_losses(heatmap, torch.ones(*heatmap.shape, 4), cells, [ignored])["loss_centernet_agn_neg"].mean.backward()
    assert cells.centres[heatmap.grad[0].numpy() == 0].tolist() == [[12, 12], [8, 8], [16, 16]]


def test_no_proposal_is_discouraged_anywhere_in_a_crowd():
    cells = cells_of(64, 64)
    heatmap = torch.zeros(1, len(cells.centres), requires_grad=True)
    crowded = replace(target(), crowd_boxes=torch.tensor([[0.0, 0, 14, 14]]), crowd_classes=torch.tensor([0]))
    centernet_losses(heatmap, torch.ones(*heatmap.shape, 4), cells, [crowded])["loss_centernet_agn_neg"].mean.backward()
    assert cells.centres[heatmap.grad[0].numpy() == 0].tolist() == [[4, 4], [12, 4], [4, 12], [12, 12], [8, 8]]


def test_a_found_box_teaches_what_an_object_is_and_not_where_it_ends(r18):
    drawn = target([[10, 10, 50, 50]], [2])
    found = replace(drawn, found_confidences=torch.tensor([0.9]))
    for labels, placed in ((drawn, True), (found, False)):
        losses = crop_losses(r18, [labels])
        assert [bool(losses[name]) for name in ("loss_centernet_loc", "loss_box_reg_stage0")] == [placed] * 2
        assert losses["loss_centernet_agn_pos"] > 0
    near = torch.tensor([[10.0, 10, 50, 36]])  # an IoU of 0.65
    assert [match(near, one, stage=2).labels.item() for one in (drawn, found)] == [7, 2]
