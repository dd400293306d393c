import math

import pytest
import torch
from torchvision.ops import box_convert

from fsod_deploy.models.catalog import build_network
from fsod_deploy.models.owl.classifier import Classifier
from fsod_deploy.models.owl.family import OwlSpec
from fsod_deploy.models.owl.matching import match
from fsod_deploy.models.owl.whitening import WhitenedLinear
from fsod_deploy.models.targets import Target

NONE = torch.zeros(3, dtype=torch.bool)


@pytest.fixture(params=["text", "linear", "cosine"])
def network(tiny_owl, request):
    network = build_network(OwlSpec("owlvit-b32", 3, classifier=request.param), tiny_owl)
    network.set_class_vectors(network.encode_text(["a", "b", "c"]))
    network.head.calibrate([features()])
    for name in ("classifier", "box"):
        for parameter in network.parts()[name]:
            torch.nn.init.normal_(parameter, std=0.1).requires_grad_()
    return network


def features():
    return {"patches": torch.randn(1, 36, 16, generator=torch.Generator().manual_seed(0))}


def backward(network, target):
    losses = network.head.losses([network.head.prepare(features(), target)], [target], [torch.Generator()])
    losses = {name: loss.mean for name, loss in losses.items()}
    sum(losses.values()).backward()
    return losses


def test_a_masked_class_gets_exactly_zero_gradient(network):
    box = network.head(features()).boxes[0, 14:15].detach()
    backward(network, Target(box, torch.tensor([0]), torch.tensor([False, True, False]), NONE))
    gradients = torch.cat([p.grad.reshape(3, -1) for p in network.parts()["classifier"] if p.grad is not None], dim=1)
    assert gradients.any(dim=1).tolist() == [True, True, False]


def test_an_image_without_boxes_or_negatives_costs_nothing(network):
    losses = backward(network, Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), NONE, NONE))
    assert {name: loss.item() for name, loss in losses.items()} == {"loss_cls": 0, "loss_box_reg": 0}


def test_each_box_gets_one_patch_per_view_and_its_duplicates_are_left_out():
    boxes = torch.tensor(
        [[0, 0, 10, 8], [0, 0, 10, 6], [50, 50, 60, 60], [0, 0, 10, 10], [0, 0, 10, 9], [80, 0, 90, 9.0]]
    )
    target = Target(torch.tensor([[0, 0, 10, 10.0], [30, 30, 35, 35]]), torch.tensor([1, 2]), NONE, NONE)
    usable, probs = torch.tensor([True, True, True, False, True, True]), torch.zeros(6, 3)
    matched = match(boxes, probs, usable, 3, target)
    assert matched["labels"].tolist() == [1, 3, 3, 3, 1, 3]
    assert matched["ious"].tolist() == pytest.approx([0.8, 0, 0, 0, 0.9, 0])
    assert matched["duplicates"].tolist() == [[1, 1]]
    assert matched["box_weights"].tolist() == pytest.approx([1 / 3, 1 / 3, 0, 0, 1 / 3, 0])
    probs[1, 1] = 0.9
    assert match(boxes, probs, usable, 3, target)["labels"].tolist() == [3, 1, 3, 3, 1, 3]


def test_whitened_features_have_unit_length_and_constant_ones_stay_finite():
    data = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 9) + 5
    layer = WhitenedLinear(8, 8)
    layer.fit(data)
    layer.weight.data = torch.eye(8)
    assert layer(data).square().sum(dim=1).mean().item() == pytest.approx(1, abs=1e-3)
    layer.fit(torch.ones(10, 8))
    assert layer(data).isfinite().all()


@pytest.fixture
def head(tiny_owl):
    """Every logit is 0 and no box is corrected."""
    network = build_network(OwlSpec("owlvit-b32", 3), tiny_owl)
    network.head.classifier.forward = lambda patches: torch.zeros(*patches["patches"].shape[:-1], 3)
    return network.head


def test_the_losses_by_hand(head):
    """A match at IoU 0.8, its duplicate, and background that stands for eight patches. Only class 0 counts."""
    boxes, gt_box = torch.tensor([[0, 0, 10, 8], [0, 0, 10, 6], [50, 50, 60, 60.0]]), torch.tensor([[0, 0, 10, 10.0]])
    target = Target(gt_box, torch.tensor([0]), NONE, NONE)
    example = match(boxes, torch.zeros(3, 3), torch.ones(3, dtype=torch.bool), 3, target)
    example |= {"boxes": boxes, "weights": torch.tensor([1, 1, 8]), "patches": boxes, "hidden": torch.zeros(3, 16)}
    logit = torch.tensor(1.0)
    head.classifier.forward = lambda _: logit.expand(6, 3)
    losses = head.losses([example] * 2, [target] * 2, [torch.Generator()] * 2)
    hit, miss = math.log(1 + math.exp(-1)), math.log(1 + math.e)
    assert losses["loss_cls"].mean.item() == pytest.approx(0.8 * hit + 0.2 * miss + 8 * miss)
    squares = (1 / 8) ** 2 + math.log(10 / 8) ** 2 + (2 / 6) ** 2 + math.log(10 / 6) ** 2
    assert losses["loss_box_reg"].mean.item() == pytest.approx(squares / 2 / 2)


def test_a_correction_moves_a_box_by_shares_of_its_sides_and_scales_them(head):
    before = head(features()).boxes[0]
    head.box_offset.copy_(torch.tensor([1, -2, math.log(3), 0]) / 0.3)
    x, y, width, height = box_convert(before, "xyxy", "cxcywh").T
    expected = torch.stack([x + width, y - 2 * height, 3 * width, height], dim=1)
    torch.testing.assert_close(box_convert(head(features()).boxes[0], "xyxy", "cxcywh"), expected, atol=1e-3, rtol=0)


def test_thinned_background_weighs_as_much_as_all_of_it(head):
    example = head.prepare(features(), Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), NONE, NONE))
    assert sorted(example["weights"].tolist()) == [1] * 7 + [8] * 4  # a fifth of 36, and every eighth of the other 29


@pytest.mark.parametrize(("height", "label"), [(3.9, 3), (4.1, 1)])
def test_a_match_needs_an_iou_above_0_4(height, label):
    target = Target(torch.tensor([[0, 0, 10, 10.0]]), torch.tensor([1]), NONE, NONE)
    matched = match(torch.tensor([[0, 0, 10, height]]), torch.zeros(1, 3), torch.tensor([True]), 1, target)
    assert matched["labels"].tolist() == [label]


def test_the_classifiers_slope_turns_about_a_typical_logit_and_rivalry_lowers_the_loser():
    classifier = Classifier("text", 2, 2, 4).requires_grad_(False)
    classifier.queries.copy_(torch.eye(2))
    patch = {
        "embeddings": torch.tensor([[-3.0, 0]]),
        "shifts": 0,
        "scales": 1,
        "patches": torch.zeros(1, 4),
        "tiled": 0,
    }
    classifier.slope.fill_(5)
    assert classifier(patch)[0].tolist() == pytest.approx([-3, 3])
    classifier.rivalry.fill_(1 / 0.3)
    probs = torch.tensor([-3.0, 3]).sigmoid()  # which add up to 1
    assert classifier(patch)[0].tolist() == pytest.approx((torch.tensor([-3, 3]) + probs.log()).tolist())
    patch["embeddings"] = torch.tensor([[-3.0, -3]])
    assert classifier(patch)[0].tolist() == pytest.approx([-3 + math.log(0.5)] * 2)
