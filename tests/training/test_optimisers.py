"""Muon, and which parameters it trains."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy.models import NetworkSpec, build_network
from fsod_deploy.training.fitting.optimisers import Muon, optimisers_of, orthogonalised
from fsod_deploy.training.fitting.state import batch_statistics, unfreeze
from fsod_deploy.training.settings import make_recipe
from tests.training.test_students import random_backbone


@given(st.integers(1, 40), st.integers(1, 40), st.floats(-6, 3))
def test_a_step_keeps_its_directions_and_evens_out_their_lengths(rows, columns, power):
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)), False)
    lengths = 10**power * torch.logspace(0, -1.3, len(right))
    evened = left.T @ orthogonalised(left * lengths @ right) @ right.T
    assert 0.6 < evened.diag().min() <= evened.diag().max() < 1.25
    torch.testing.assert_close(evened, evened.diag().diag(), atol=1e-3, rtol=0)


def test_a_kernel_is_trained_as_pytorchs_muon_trains_that_matrix():
    torch.manual_seed(0)
    start, gradients = torch.randn(16, 8, 3, 3), torch.randn(5, 16, 8, 3, 3)
    kernel, matrix = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.flatten(1).clone())
    ours = Muon([{"params": [kernel], "lr": 0.01}], 0.05)
    theirs = torch.optim.Muon([matrix], 0.01, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        kernel.grad, matrix.grad = gradient, gradient.flatten(1)
        ours.step()
        theirs.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * (kernel - start).norm()


@pytest.mark.parametrize(("model", "mobile"), [("student-mobile-c4", True), ("student-r18-c4", False)])
def test_each_trained_parameter_of_a_student_has_one_optimiser(model, mobile, tmp_path):
    network = build_network(NetworkSpec(model, 40, 64, 64, "linear"), str(random_backbone(model, tmp_path)))
    unfreeze(network, (recipe := make_recipe({"model": model})).parts)
    names = {parameter: name for name, parameter in network.named_parameters() if parameter.requires_grad}
    adamw, muon = (
        [names[one] for group in optimiser.param_groups for one in group["params"]]
        for optimiser in optimisers_of(network, recipe)
    )
    assert sorted(adamw + muon) == sorted(names.values())
    assert "head.cls_tower.0.weight" in muon and "head.cls_logits.weight" in adamw
    assert any("backbone" in name for name in muon) == mobile
    network.trunk(torch.zeros(2, 64, 64, 3), None)["p3"].sum().backward()
    assert all(one.grad is not None for one, name in names.items() if name.startswith("trunk"))
    with batch_statistics(network):
        assert network.head.cls_tower[1].training
        assert any(layer.training for layer in network.trunk.backbone.modules()) != mobile
