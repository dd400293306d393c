import json
import pickle
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data.formats.coco_writer import write_coco
from fsod_deploy.data.loading import read_dataset
from fsod_deploy.data.splits import draw_split, keep_classes
from fsod_deploy.evaluation.evaluator import evaluate
from fsod_deploy.models import HubDetector
from fsod_deploy.models.catalog import build_network
from fsod_deploy.models.detic.head import DeticHead
from fsod_deploy.models.owl.family import OwlSpec
from fsod_deploy.models.owl.trunk import OwlTrunk
from fsod_deploy.training import stages as preparation
from fsod_deploy.training.fitting import checkpoints, losses, trainer
from fsod_deploy.training.fitting.trainer import Trainer
from fsod_deploy.training.selection import cross_validation as selection
from tests.data.support import logged
from tests.models.owl.tiny import real_owl
from tests.training.support import same_tensors, small_detic, stored, tensors, weights_in_use

WHITENING = {
    f"head.{layer}.{name}" for layer in ("refiner", "classifier.correction") for name in ("centre", "whitening")
}


def changed_parts(train, /, **settings):
    """The parts that differ from zero-shot in a run as it loads. Anything else that differs is listed by name."""
    before = weights_in_use(train(**settings | {"steps": 0}))
    with fsod_deploy.load(train(**settings), device="cpu") as detector:
        network = detector.network
        part_of = {id(parameter): part for part, some in network.parts().items() for parameter in some}
        after = network.state_dict(keep_vars=True)
        differing = {name for name in after if not torch.equal(after[name], before[name])} - WHITENING
        return {part_of.get(id(after[name]), name) for name in differing}


@pytest.mark.parametrize("parts", [None, ["box"], ["projection", "last-blocks"], ["all"]])
def test_owls_frozen_weights_stay_bit_identical(train, parts):
    everything = ["backbone", "last-blocks", "box", "projection", "classifier"]
    expected = everything if parts == ["all"] else parts or ["classifier", "box"]
    assert changed_parts(train, train=parts, steps=12) == set(expected)


@pytest.mark.parametrize("parts", [None, ["rpn", "roi"], ["backbone", "classifier"]])
def test_detics_frozen_weights_stay_bit_identical(train, tmp_path, parts):
    assert changed_parts(train, **small_detic(tmp_path), train=parts) == set(parts or ["projection", "box"])


def test_real_owlvit_learns_the_drawn_parts(train, workbench):
    real_owl()
    test = read_dataset(workbench.with_name("test.json"))
    aps = []
    for steps in (0, 100):
        with fsod_deploy.load(train(weights=None, shots=8, steps=steps, hflip=False)) as detector:
            aps.append(evaluate(detector, test).ap)
            assert len(detector.predict(np.full((480, 640, 3), 128, np.uint8))) == 0
    assert aps[1] > aps[0] + 15


def test_a_seed_repeats_its_result_with_a_cold_cache_or_none(train, tiny_run, tmp_path, monkeypatch):
    assert same_tensors(tensors(train()), tensors(tiny_run))
    assert not same_tensors(tensors(train(seed=1)), tensors(tiny_run))
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path))
    monkeypatch.setenv("FSOD_DEPLOY_CACHE_GB", "0")
    monkeypatch.setattr(losses, "_MEMORY_BYTES", 0)
    assert same_tensors(tensors(train()), tensors(tiny_run))


def test_the_trunk_runs_once_per_view_for_teacher_student_and_folds(train, tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path))
    passes, forward = [], OwlTrunk.forward
    monkeypatch.setattr(OwlTrunk, "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    run = train(folds=3, teachers=["zero-shot", "naive"])
    assert len(passes) == 2 * len(stored(run, "split")["images"]) + 1  # and once to count its arithmetic
    assert list(stored(run, "negatives")["teachers"]) == ["zero-shot", "naive"]


def test_labels_that_were_not_drawn_have_no_effect(train, tiny_run, workbench, tmp_path):
    write_coco(draw_split(read_dataset(workbench), 4, 0), tmp_path / "split.json")
    assert same_tensors(tensors(train(data=tmp_path / "split.json", shots=None)), tensors(tiny_run))


def test_every_kind_of_negatives_trains_differently(train, workbench, tmp_path):
    split = draw_split(read_dataset(workbench), 2, 0)
    skewed = tuple(replace(each, image_count=100**index) for index, each in enumerate(split.categories))
    write_coco(replace(split, categories=skewed), tmp_path / "split.json")
    methods = ("pseudo", "naive", "fed", "inverse-fed", "declared")
    runs = [train(data=tmp_path / "split.json", shots=None, negatives=method, steps=20) for method in methods]
    assert len({tensors(run)["head.classifier.correction.weight"].numpy().tobytes() for run in runs}) == len(methods)


def test_a_run_and_a_results_file_can_teach(train, tiny_run, workbench, tmp_path):
    washer = {"category_id": 2, "bbox": [0, 0, 9, 9], "score": 0.9}
    (tmp_path / "seen.json").write_text(json.dumps([washer | {"image_id": number} for number in range(10)]))
    record = stored(train(teachers=[tmp_path / "seen.json"], mask="image"), "negatives")
    for image in record["images"]:
        assert set(image["negatives"]) == {"hex nut", "bolt"} - set(image["labelled"])
    assert list(stored(train(teachers=[tiny_run]), "negatives")["teachers"]) == [str(tiny_run.path)]


def test_a_transformers_detector_can_teach(train, tiny_owl):
    record = stored(train(teachers=f"hf:{tiny_owl}"), "negatives")
    assert any(image["regions"] for image in record["images"])


def test_a_killed_command_asks_its_teacher_again_only_if_that_has_changed(train, tiny_owl, tmp_path, monkeypatch):
    teacher, asked, real = shutil.copytree(tiny_owl, tmp_path / "teacher"), [], HubDetector.predict
    monkeypatch.setattr(HubDetector, "predict", lambda *given: asked.append(given) or real(*given))

    def killed():
        asked.clear()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "fit", Mock(side_effect=KeyboardInterrupt))
            train(tmp_path / "run", teachers=f"hf:{teacher}")
        return len(asked)

    assert (first := killed()) > killed() == 0
    (teacher / "config.json").touch()
    assert killed() == first
    resumed, whole = train(tmp_path / "run", teachers=f"hf:{teacher}"), train(teachers=f"hf:{teacher}")
    assert stored(resumed, "negatives") == stored(whole, "negatives")


def test_a_class_without_boxes_stays_zero_shot(train, workbench, tmp_path):
    data = read_dataset(workbench)
    write_coco(replace(data, samples=tuple(s.with_rows(s.classes != 1) for s in data.samples)), tmp_path / "two.json")
    with logged() as messages:
        run = train(data=tmp_path / "two.json", negatives="naive")
    assert any("no boxes of" in message and "washer" in message for message in messages)
    for name in ("correction.weight", "offset", "rivalry"):
        assert tensors(run)[f"head.classifier.{name}"].reshape(3, -1).any(dim=1).tolist() == [True, False, True]


@pytest.mark.parametrize("source", ["cross-validation", "validation"])
def test_the_figures_are_those_of_the_chosen_candidate(train, workbench, source):
    run = train(**{"folds": 3} if source == "cross-validation" else {"val": workbench.with_name("test.json")})
    metrics = stored(run, "metrics")
    assert metrics["measured_on"] == source
    assert {candidate["strength"] for candidate in metrics["candidates"]} == {0, 0.5, 0.75, 1}
    aps = {(candidate["steps"], candidate["strength"]): candidate["ap"] for candidate in metrics["candidates"]}
    assert len(set(aps.values())) >= 3
    assert (metrics["before"]["ap"], metrics["after"]["ap"]) == (aps[6, 0], aps[6, metrics["strength"]])
    if source == "validation":
        assert metrics["after"]["ap"] >= metrics["before"]["ap"]
        with fsod_deploy.load(run, device="cpu") as detector:
            assert evaluate(detector, read_dataset(workbench.with_name("test.json"))).ap == metrics["after"]["ap"]


@pytest.mark.parametrize(("least", "part"), [(1.01, "backbone"), (0, "classifier")])
def test_auto_goes_deeper_when_recall_is_low(train, monkeypatch, least, part):
    monkeypatch.setattr(preparation, "LOW_RECALL", least)
    assert train(train="auto").metrics["trained"][0] == part
    with logged() as messages:
        train()
    assert any("--train auto" in message for message in messages) == (part == "backbone")


def test_going_on_from_a_run_keeps_its_classes_by_name(train, workbench, tmp_path):
    write_coco(keep_classes(read_dataset(workbench), ["washer", "bolt"]), tmp_path / "base.json")
    base = train(data=tmp_path / "base.json", train="last-blocks,classifier", threshold=0.4)
    run = fsod_deploy.finetune(workbench, tmp_path / "wider", weights=base, steps=0)
    assert run.metrics["thresholds"] == {"hex nut": 0.1, "washer": 0.4, "bolt": 0.4}
    with logged() as messages:
        fsod_deploy.finetune(tmp_path / "base.json", tmp_path / "narrower", weights=run, steps=0)
    assert any("will not know" in message and "hex nut" in message for message in messages)
    wider, earlier = tensors(run), tensors(base)
    assert torch.equal(wider["head.classifier.offset"], torch.cat([torch.zeros(1), earlier["head.classifier.offset"]]))
    assert torch.equal(wider["trunk.merge_norm.bias"], earlier["trunk.merge_norm.bias"])
    with pytest.raises(FsodError, match="is a run of owlvit-b32"):
        train(weights=base, model="detic-r18")


@pytest.mark.parametrize("classifier", ["linear", "cosine"])
def test_tfa_trains_a_new_classifier_and_the_boxes(train, tmp_path, classifier):
    settings = small_detic(tmp_path) | {"class_vectors": None}
    assert changed_parts(train, **settings, classifier=classifier) == {"classifier", "box"}


@pytest.mark.parametrize("strength", [0, 0.5, 1.5])
def test_the_run_is_the_chosen_share_of_the_way_from_zero_shot(train, tiny_run, monkeypatch, strength):
    monkeypatch.setattr(selection, "choose", lambda *_, **__: selection.Candidate(1, strength))
    name = "head.classifier.offset"  # zero at the start
    assert tensors(tiny_run)[name].all()
    torch.testing.assert_close(tensors(train(folds=2, strengths=[0.5, 1.5]))[name], strength * tensors(tiny_run)[name])


@pytest.mark.parametrize(
    ("aps", "chosen"),
    [([10, 11.9, 0, 0], "ring + disc + washer"), ([10, 0, 12.1, 0], "disc"), ([10, 13, 0, 14], "washer")],
)
def test_the_mean_of_the_prompts_stays_unless_one_is_2_ap_better(train, tiny_owl, monkeypatch, aps, chosen):
    answers = iter(aps)
    monkeypatch.setattr(trainer, "held_out_score", lambda *_: SimpleNamespace(per_class={"washer": next(answers)}))
    run = train(prompts={"washer": ["ring", "disc"]})
    assert run.metrics["prompts"] == {"washer": chosen}
    network = build_network(OwlSpec("owlvit-b32", 3), tiny_owl)
    each = normalize(torch.from_numpy(network.encode_text(chosen.split(" + "))))
    torch.testing.assert_close(tensors(run)["head.classifier.queries"][1], normalize(each.mean(dim=0), dim=0))


def test_a_killed_training_goes_on_to_the_same_result(train, tmp_path, monkeypatch, caplog):
    settings = {"steps": 9, "folds": 2, "negatives": "pseudo"}
    expected = tensors(train(**settings))
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
    calls, compute = [], losses.CachedLossComputer.__call__

    def counting(*arguments):
        calls.append(1)
        if len(calls) == 14:
            raise KeyboardInterrupt
        return compute(*arguments)

    monkeypatch.setattr(losses.CachedLossComputer, "__call__", counting)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
    with caplog.at_level("INFO", "fsod_deploy"), logged() as messages:
        assert same_tensors(tensors(train(tmp_path / "run", **settings)), expected)
    assert sum("interrupted training" in message for message in messages) == 1  # not of those that had ended
    assert len(calls) <= 20  # nine steps, nine or ten in the folds, and the one that was cut off
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_state(train, tmp_path):
    with pytest.raises(FsodError, match=r"not finite at step \d+\. Lower learning_rate.*run-last-good-1"):
        train(tmp_path / "run", learning_rate=1e30, negatives="pseudo")
    assert not (tmp_path / "run").exists()
    assert all(tensor.isfinite().all() for tensor in weights_in_use(tmp_path / "run-last-good-1").values())


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        ({}, "Completing the labels, round 1, fold 1 of 3"),
        ({"folds": 2, "negatives": "pseudo"}, "Cross-validation, fold 1 of 2"),
        ({"teachers": "naive"}, "Training the teacher"),
        ({"classifier": "etf", "self_distillation": True}, "Training the teacher"),
    ],
)
def test_a_fold_or_teacher_that_diverges_is_named_and_is_no_run(train, tmp_path, settings, title):
    with pytest.raises(FsodError) as caught:
        train(tmp_path / "run", learning_rate=1e30, **settings)
    assert list(tmp_path.iterdir()) == []
    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(f"{title}: the loss is not finite")


def test_views_that_outgrow_the_memory_are_still_prepared_once(train, tmp_path, monkeypatch):
    settings = small_detic(tmp_path) | {"negatives": "naive", "steps": 4, "strengths": []}
    expected, calls, prepare = tensors(train(**settings)), [], DeticHead.prepare
    monkeypatch.setattr(DeticHead, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments))
    monkeypatch.setattr(losses, "_MEMORY_BYTES", 0)
    run = train(**settings)
    assert len(calls) == 2 * len(stored(run, "split")["images"])
    assert same_tensors(tensors(run), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "absent.pth"}, "absent.pth does not exist"),
        ({"teachers": "zeroshot"}, "The teacher 'zeroshot' is not"),
        ({"prompts": {"washr": "ring"}}, "washr"),
        ({"class_vectors": __file__}, "cannot be read"),
        ({"shot": 3}, "Did you mean 'shots'"),
        ({"classifier": "linear", "train": "box"}, "Add classifier to --train"),
        ({"device": "gpu"}, "cpu, cuda or cuda:N"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(train, tmp_path, settings, message):
    with pytest.raises(FsodError, match=message):
        train(tmp_path / "run", **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.gpu
def test_a_gpu_trains_in_mixed_precision_and_repeats_its_result(train, tmp_path):
    for settings in ({}, small_detic(tmp_path)):
        first, second = (tensors(train(**settings, device="cuda")) for _ in range(2))
        assert same_tensors(first, second)
        assert "box" in changed_parts(train, **settings, device="cuda")


def test_validation_data_may_lack_a_described_class(train, workbench, tmp_path):
    write_coco(keep_classes(read_dataset(workbench.with_name("test.json")), ["washer"]), tmp_path / "val.json")
    assert train(prompts={"bolt": "screw"}, val=tmp_path / "val.json").metrics["prompts"] == {"bolt": "screw + bolt"}
