import pytest
import torch

from fsod_deploy.models.catalog import build_network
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
