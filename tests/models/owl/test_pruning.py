"""A pruned OWL, as a stored run has it, and a canvas that is a corner of its own."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy import FsodError
from fsod_deploy.models.adapters import adapter_parameters, fold_adapters
from fsod_deploy.models.catalog import build_network
from fsod_deploy.models.identity import trunk_key
from fsod_deploy.models.owl.spec import OwlSpec
from fsod_deploy.models.owl.sublayers import from_text, sublayers_of
from tests.data.support import logged
from tests.training.support import stored, tensors

SPEC = OwlSpec("owlvit-b32", 3)
# Each of the three blocks has 2 heads and 16 neurons.
PRUNED = replace(SPEC, kept_units=("2", "f0f3", "3", "1ffe", "1", "8421"))
MERGING = replace(PRUNED, unmerged_share=0.3, merging_scheme=2)


def images(count, seed):
    generator, size = torch.Generator().manual_seed(seed), torch.tensor([[192, 192]])
    return [(torch.randint(256, (1, 192, 192, 3), dtype=torch.uint8, generator=generator), size) for _ in range(count)]


def lively(spec, weights):
    """With sublayers that change the tokens much, and adapters and a probe that do something."""
    network, generator = build_network(spec, weights), torch.Generator().manual_seed(0)
    network.set_class_vectors(network.encode_text(list("abcdef"[: spec.num_classes])))
    for sublayer in sublayers_of(network.trunk.vision):
        sublayer.output.weight.normal_(std=0.3, generator=generator)
    for parameter in adapter_parameters(network).values():
        parameter.normal_(std=0.1, generator=generator)
    if network.trunk.merger:
        network.trunk.merger.probe.normal_(generator=generator)
    return network


def distance(network, other, image):
    return (network.trunk(*image)["patches"] - other.trunk(*image)["patches"]).norm()


@given(st.sets(st.integers(0, 3071), min_size=1, max_size=50))
def test_a_set_of_units_comes_back_from_its_text(units):
    assert from_text(f"{sum(1 << unit for unit in units):x}").tolist() == sorted(units)


@pytest.mark.parametrize("adapter_rank", [0, 2])
def test_a_pruned_encoder_answers_as_the_whole_one_with_the_other_units_silenced(tiny_owl, adapter_rank):
    whole, (image,) = lively(replace(SPEC, adapter_rank=adapter_rank), tiny_owl), images(1, 0)
    pruned = copy.deepcopy(whole)
    pruned.spec = replace(whole.spec, kept_units=PRUNED.kept_units)
    pruned.prune()
    assert [sublayer.units for sublayer in sublayers_of(pruned.trunk.vision)] == [1, 10, 2, 12, 1, 4]
    assert distance(whole, pruned, image) > 1
    fold_adapters(whole)
    for sublayer, text in zip(sublayers_of(whole.trunk.vision), PRUNED.kept_units, strict=True):
        stays = torch.tensor([int(text, 16) >> unit & 1 for unit in range(sublayer.units)])
        sublayer.output.weight.mul_(stays.repeat_interleave(16 // sublayer.units))
    assert distance(whole, pruned, image) < 1e-3


@pytest.mark.parametrize("spec", [replace(PRUNED, adapter_rank=2), MERGING], ids=["adapted", "merging"])
def test_it_is_built_again_from_its_spec_and_stored_tensors(tiny_owl, spec):
    network, again, (image,) = lively(spec, tiny_owl), build_network(spec, tiny_owl), images(1, 0)
    assert distance(network, again, image) > 0
    names = network.task_tensors() | adapter_parameters(network).keys()
    again.load_state_dict({name: network.state_dict()[name] for name in names}, strict=False)
    assert distance(network, again, image) == 0


def test_a_run_that_goes_on_from_it_stays_pruned_and_merges_only_on_the_same_trunk(train, monkeypatch):
    def merging(spec, weights, seed):
        return lively(replace(MERGING, num_classes=spec.num_classes), weights)

    with monkeypatch.context() as patch:  # no setting makes such a run
        patch.setattr("fsod_deploy.training.fitting.initialisation._base_network", merging)
        earlier = train(steps=1, shots=1, drop="washer")
    with logged() as messages:
        changes = {}, {"size": "128x160"}, {"train": "last-blocks"}
        runs = [train(weights=earlier, steps=1, shots=1, **change) for change in changes]
    specs = [stored(run, "run")["network"] for run in runs]
    assert [spec["unmerged_share"] for spec in specs] == [0.3, 1, 1]
    assert {tuple(spec["kept_units"]) for spec in specs} == {PRUNED.kept_units}
    for name in ("trunk.merger.probe", "trunk.vision.encoder.layers.0.mlp.fc2.weight"):
        assert torch.equal(tensors(runs[0])[name], tensors(earlier)[name])
    assert sum("merges patches for speed" in message for message in messages) == 2
    assert any("may see less of" in message and "washer" in message for message in messages)


@pytest.mark.parametrize("kept", [("1",), ("1", "0", "1", "1", "1", "1"), ("4", "1", "1", "1", "1", "1")])
def test_units_that_the_model_lacks_are_refused(tiny_owl, kept):
    with pytest.raises(FsodError, match="kept_units do not fit"):
        build_network(replace(SPEC, kept_units=kept), tiny_owl)


def test_a_cropped_canvas_has_the_positions_and_boxes_of_that_corner(tiny_owl):
    smaller = replace(SPEC, height=64, width=128)
    own, cropped, resampled = (
        build_network(spec, tiny_owl) for spec in (SPEC, replace(smaller, positions="cropped"), smaller)
    )
    rows, patches = [0, 1, 2, 3, 6, 7, 8, 9], torch.randn(1, 36, 16)
    assert torch.equal(cropped.trunk.positions[:, 1:], own.trunk.positions[:, 1:][:, rows])
    torch.testing.assert_close(
        cropped.head({"patches": patches[:, rows]}).boxes, own.head({"patches": patches}).boxes[:, rows]
    )
    assert trunk_key(cropped) != trunk_key(resampled)
    with pytest.raises(FsodError, match="reach 224 pixels"):
        build_network(replace(SPEC, height=256, width=64, positions="cropped"), tiny_owl)


@pytest.mark.parametrize(("height", "width"), [(64, 224), (224, 96)])
def test_on_a_stretched_side_a_box_still_begins_at_its_own_patch(tiny_owl, height, width):
    own, stretched = (
        build_network(spec, tiny_owl) for spec in (SPEC, replace(SPEC, height=height, width=width, positions="cropped"))
    )
    stretched.head.box_head.dense2.weight.zero_()
    stretched.head.box_head.dense2.bias.zero_()
    corners = 32.0 * torch.cartesian_prod(torch.arange(height // 32), torch.arange(width // 32)).flip(1)
    boxes = stretched.head({"patches": torch.randn(1, len(corners), 16)}).boxes[0]
    torch.testing.assert_close(boxes, torch.cat([corners + 16, corners + 48], dim=1), atol=0.1, rtol=0)
    last = 1 + 6 + 5 if width > height else 1 + 5 * 6 + 2
    assert torch.equal(stretched.trunk.positions[0, [1, -1]], own.trunk.positions[0, [1, last]])
