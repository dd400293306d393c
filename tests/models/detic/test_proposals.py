from unittest.mock import patch

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torchvision.ops import nms

from fsod_deploy.export.tracing import write_graph
from fsod_deploy.models.boxes import exact_nms, fixed_point_nms
from fsod_deploy.models.detic.centernet import cells_of
from fsod_deploy.models.detic.proposals import Limits, Proposals, propose
from fsod_deploy.models.ranking import only_best, stable_topk
from fsod_deploy.runtime.sessions.onnx_session import OnnxSession

LIMITS = Limits(per_level=1000, candidates=1024, proposals=256, rounds=32)

crowded_boxes = st.lists(st.tuples(*[st.integers(0, 6)] * 2, *[st.integers(8, 12)] * 2), min_size=1, max_size=40)


@given(crowded_boxes, st.sampled_from([0.5, 0.7, 0.9]), st.integers(1, 8))
def test_fixed_point_equals_torchvision_up_to_its_first_change(boxes, iou, rounds):
    boxes = torch.tensor([boxes], dtype=torch.float32)
    count = boxes.shape[1]
    wanted = torch.zeros(count).index_fill(0, nms(boxes[0], -torch.arange(float(count)), iou), 1)
    everyone = torch.ones(1, count)
    assert torch.equal(exact_nms(boxes, everyone, iou)[0], wanted)

    (kept,), (changed,) = fixed_point_nms(boxes, everyone, iou, rounds)
    final = changed.cumsum(0) == 0
    assert torch.equal(kept[final], wanted[final])
    assert not fixed_point_nms(boxes, everyone, iou, count + 1)[1].any()


def in_a_graph(heatmap, distances, cells, path):
    """Export with a batch of one, and run the whole batch."""

    def call(_, named):
        return propose(**named, cells=cells, limits=LIMITS, static=True)._asdict()

    write_graph(torch.nn.Module(), call, {"heatmap": heatmap[:1], "distances": distances[:1]}, Proposals._fields, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"heatmap": heatmap.numpy(), "distances": distances.numpy()})


@pytest.mark.parametrize(("height", "width"), [(32, 64), (640, 640)])
def test_a_graph_gives_the_same_proposals(height, width, tmp_path):
    cells = cells_of(height, width)
    count, generator = len(cells.centres), torch.Generator().manual_seed(0)
    varied, flat = torch.randn(count, generator=generator), torch.zeros(count)
    sized, same = torch.rand(count, 4, generator=generator) * 3 + 10, torch.ones(count, 4)
    images = [(varied, sized), (varied.round(), sized), (flat, 14 * same), (varied, 400 * same), (flat - 20, sized)]
    heatmap, distances = map(torch.stack, zip(*images, strict=True))

    wanted = propose(heatmap, distances, cells, LIMITS)
    for found, expected in zip(in_a_graph(heatmap, distances, cells, tmp_path / "model.onnx"), wanted, strict=True):
        assert_allclose(found, expected, atol=1e-5)
    used = (wanted.scores > 0).sum(1)
    assert 0 < used[3] < used[0], "huge boxes use up the candidates"
    assert used[4] == 0 and not wanted.boxes[4].any(), "cold cells propose nothing"


def test_the_static_form_says_when_its_rounds_were_too_few():
    cells = cells_of(32, 640)
    heatmap = torch.full((1, len(cells.centres)), -20.0)
    heatmap[0, :80] = torch.linspace(2, 0, 80)  # a row of boxes, each of which overlaps only the next too much
    distances = torch.full((*heatmap.shape, 4), 14.0)

    def nms_converged(**limits):
        return propose(heatmap, distances, cells, LIMITS._replace(**limits), static=True).nms_converged.item()

    assert nms_converged() == 0
    assert nms_converged(rounds=81) == 1
    assert nms_converged(proposals=8) == 1


def test_each_level_gives_a_limited_number_of_cells_with_a_least_size():
    cells = cells_of(64, 64)
    heatmap = torch.linspace(1, 0, len(cells.centres))[None]
    boxes, scores, _ = propose(heatmap, torch.zeros(*heatmap.shape, 4), cells, LIMITS._replace(per_level=2))
    assert_allclose(scores[0], heatmap[0, [0, 1, 64, 65, 80, 81, 84, 85]].sigmoid().sqrt())
    assert_allclose(boxes[0, 1], [12, 4, 12.01, 4.01], atol=1e-6)


def latest_first(values, count, dim):
    """A TopK that breaks ties the other way round."""
    best, places = values.flip(dim).sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk((best[:, :count], values.shape[dim] - 1 - places[:, :count]))


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=30), st.integers(1, 30), st.booleans())
def test_the_earlier_of_two_equals_wins_whichever_topk_takes(numbers, count, static):
    values, count = torch.tensor([numbers], dtype=torch.float32), min(count, len(numbers))
    wanted = sorted(range(len(numbers)), key=lambda place: -numbers[place])[:count]
    with patch.object(torch.Tensor, "topk", latest_first):
        best, places = stable_topk(values, count, static=static)
        left = only_best(values, count, static=static)
    assert (places[0].tolist(), best[0].tolist()) == (wanted, [numbers[place] for place in wanted])
    assert torch.nonzero(left[0] == values[0]).flatten().tolist() == sorted(wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flat_areas_give_the_same_proposals_on_any_topk(device):
    cells = cells_of(320, 320)
    heatmap = torch.randint(-3, 0, (2, len(cells.centres)), generator=torch.Generator().manual_seed(0)).float()
    distances = torch.full((*heatmap.shape, 4), 3.0)
    with patch.object(torch.Tensor, "topk", latest_first if device == "cpu" else torch.Tensor.topk):
        found = propose(heatmap.to(device), distances.to(device), cells, LIMITS, static=True)
    assert torch.equal(found.boxes.cpu(), propose(heatmap, distances, cells, LIMITS).boxes)


def test_onnxs_own_nms_gives_the_same_proposals_in_any_batch(tmp_path):
    cells, generator, limits = cells_of(96, 128), torch.Generator().manual_seed(0), LIMITS._replace(proposals=40)
    heatmap = torch.randn(3, len(cells.centres), generator=generator)
    heatmap[1] -= 11  # few are eligible
    heatmap[2] = -20
    inputs = {"heatmap": heatmap, "distances": 30 + torch.rand(*heatmap.shape, 4, generator=generator)}

    def in_a_graph(_, named):
        return {"boxes": propose(*named.values(), cells, limits, static=True, by_operator=True).boxes}

    write_graph(torch.nn.Module(), in_a_graph, {k: v[:1] for k, v in inputs.items()}, ["boxes"], tmp_path / "nms.onnx")
    session, expected = OnnxSession(tmp_path / "nms.onnx", "cpu"), propose(*inputs.values(), cells, limits).boxes
    for rows in (slice(0, 3), slice(2, 3)):
        found = session.run({name: tensor[rows].numpy() for name, tensor in inputs.items()})["boxes"]
        torch.testing.assert_close(torch.from_numpy(found), expected[rows])
