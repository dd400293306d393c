import math

import pytest
import torch

import fsod_deploy
from fsod_deploy.models.digeo import Margins, simplex_etf
from tests.training.support import small_detic, stored, tensors


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_the_class_vectors_are_equally_and_most_widely_apart(classes):
    vectors = simplex_etf(classes)
    assert torch.allclose(vectors @ vectors.T, (torch.eye(classes) * classes - 1) / (classes - 1), atol=1e-6)


def test_a_rare_class_gets_a_margin_and_a_student_meets_its_teacher_halfway():
    margins, logits, targets = Margins(2), torch.zeros(1, 2), torch.tensor([[1.0, 0]])
    margins.set_counts([90, 10])
    margins.learned.data += 1
    assert margins(logits, targets)[0][0].tolist() == pytest.approx([0, -math.log(9)])
    margins.teacher = lambda: logits
    adjusted, soft = margins(logits, targets)
    assert adjusted[0].tolist() == pytest.approx([1, 1 - math.log(9)])
    assert soft[0].tolist() == pytest.approx([0.75, 0.05])


@pytest.mark.parametrize("family", ["owl", "detic"])
def test_a_study_trains_it_on_all_base_boxes_and_the_novel_shots(family, tiny_owl, workbench, tmp_path):
    data = fsod_deploy.load_dataset(workbench)
    settings = small_detic(tmp_path) if family == "detic" else {"model": "owlvit-b32", "weights": tiny_owl, "steps": 2}
    settings = {key: value for key, value in settings.items() if key not in ("shots", "negatives")} | {"hflip": False}
    test, novel = workbench.with_name("test.json"), data.classes[-1]
    fsod_deploy.study(data, test, tmp_path / "study", shots=1, seeds=1, negatives="digeo", novel=novel, **settings)
    run = type("Run", (), {"path": tmp_path / "study" / "runs" / "digeo-1shots-seed0"})
    counts = fsod_deploy.load_dataset(run.path / "split.json").box_counts()
    assert counts == [*data.box_counts()[:-1], 1]
    stored_tensors = tensors(run)
    assert stored_tensors["head.classifier.margins.prior"][-1] == pytest.approx(-math.log(max(counts)))
    assert stored_tensors["head.classifier.margins.learned"].any()
    assert stored(run, "metrics")["measured_on"] == "training"
    if family == "detic":
        vectors = stored_tensors["head.classifier.vectors"]
        assert torch.allclose(vectors @ vectors.T, 1.5 * torch.eye(3) - 0.5, atol=1e-5)
