"""Fine-tuning with completed labels, on coloured squares, with the toy family and a tiny crop encoder."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image

import fsod_deploy
from fsod_deploy import FsodError
from fsod_deploy.data import write_coco
from fsod_deploy.training import finetuning
from fsod_deploy.training.fitting.loop import Diverged
from fsod_deploy.training.fitting.trainer import Trainer
from fsod_deploy.training.second_stage.trainer import SecondStageTrainer
from fsod_deploy.training.storing import figures
from tests.data.support import logged
from tests.support import run_cli
from tests.training.support import same_tensors, stored, tensors

NAMES = ("red", "green", "blue")


def draw(folder, count, seed, kinds=lambda number: range(3), texture=0):
    folder.mkdir()
    random, records = np.random.default_rng(seed), []
    for number in range(count):
        pixels = random.integers(0, 40, (128, 128, 3), np.uint8)
        if texture:  # which tells apart images whose only squares are in like places
            pixels += random.integers(0, texture, (16, 16, 1), np.uint8).repeat(8, 0).repeat(8, 1)
        corners = 32 * np.stack(np.divmod(random.permutation(16)[: len(kinds(number))], 4), axis=1)
        for (left, top), kind in zip(corners, kinds(number), strict=True):
            pixels[top : top + 32, left : left + 32, kind] = random.integers(200, 256)
        Image.fromarray(pixels).save(path := folder / f"{number}.png")
        records.append({"image": path, "boxes": np.hstack([corners, corners + 32]), "labels": list(kinds(number))})
    return fsod_deploy.Dataset.from_records(records, NAMES)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    return draw(folder / "train", 60, 0), draw(folder / "test", 12, 1), folder


@pytest.fixture
def fit(grid_family, squares, tiny_dino, tmp_path):
    def fit(name="run", data=squares[0], **settings):
        quick = {
            "model": "grid",
            "cells": 4,
            "shots": 8,
            "negatives": "completed",
            "crop_encoder": tiny_dino,
            "steps": 60,
            "second_look": 0,
        }
        return fsod_deploy.finetune(data, tmp_path / name, **quick | {"hflip": False, "strengths": []} | settings)

    return fit


def found_boxes(run):
    images = stored(run, "found")["images"]
    return {
        (str(Path(image["image"]).resolve()), one["label"], *one["box"]) for image in images for one in image["boxes"]
    }


def true_boxes(dataset):
    pairs = ((one, zip(one["labels"], one["boxes"].tolist(), strict=True)) for one in dataset.to_records())
    return {(str(one["image"]), label, *box) for one, boxes in pairs for label, box in boxes}


def mean_score(run, dataset):
    with fsod_deploy.load(run) as detector:
        return np.mean([detector.predict(one["image"], 0).scores[:3] for one in dataset.to_records()])


def test_it_finds_the_missing_boxes_trains_on_them_and_shows_them(fit, squares):
    train, test, _ = squares
    run, plain = fit(), fit("plain", negatives="pseudo")
    missing = 3 * len(stored(run, "negatives")["images"]) - 24
    assert found_boxes(run) <= true_boxes(train)
    assert run.metrics["found_boxes"] == len(found_boxes(run)) >= 0.9 * missing > 20
    assert mean_score(run, test) > mean_score(plain, test) + 0.25  # which took two of three for background
    assert sum(fsod_deploy.load_dataset(run.path / "split.json").box_counts()) == 24
    assert (run.path / "report.html").read_text().count('<rect class="found"') > run.metrics["found_boxes"]
    assert not (plain.path / "found.json").exists()

    ranges = [ends for one in run.metrics["expected"].values() for ends in one.values()]
    assert all(low > 0.5 and high > 0.95 for low, high in ranges)
    low, high = run.metrics["expected_ap"]
    assert 70 < low <= fsod_deploy.evaluate(run, test).ap <= high
    assert plain.metrics["expected"]["red"]["precision"][0] < 0.5
    assert "look complete" not in run.metrics["expected_advice"]
    assert stored(fsod_deploy.calibrate(run, test, out=run.path.with_name("again")), "found") == stored(run, "found")
    assert not (fit(negatives="pseudo", overwrite=True).path / "found.json").exists()


def test_labels_that_look_complete_are_noticed(fit, tmp_path):
    data = draw(tmp_path / "one-each", 24, 2, lambda number: [number % 3], texture=60)
    run = fit(data=data, shots=None, steps=200)
    assert run.metrics["found_boxes"] == 0
    assert "look complete" in run.metrics["expected_advice"]
    assert "--complete-image '*'" in run.metrics["expected_advice"]


def test_unlabelled_images_are_learned_from_but_not_unreadable_ones_or_copies(fit, squares, tmp_path, caplog):
    caplog.set_level("INFO", "fsod_deploy")
    _, test, folder = squares
    more = draw(tmp_path / "more", 9, 3)
    (tmp_path / "more" / "broken.jpg").write_bytes(b"no image")
    (tmp_path / "more" / "0.txt").write_text("0 0.5 0.5 0.9 0.9")
    shutil.copy(folder / "test" / "0.png", tmp_path / "more" / "leak.png")
    with logged() as messages:
        run = fit(unlabelled=tmp_path / "more", val=test, max_unlabelled=6)
    theirs = {box for box in found_boxes(run) if "more" in box[0]}
    assert theirs <= true_boxes(more)
    assert len(theirs) == 18
    assert any("broken.jpg" in message and "skipped" in message for message in messages)
    assert any("copies of validation images" in message and "leak.png" in message for message in messages)
    assert any("6 of the 9 new images" in message for message in messages)
    with logged() as messages:
        fsod_deploy.evaluate(run, more)
    assert any(message.startswith("6 of the 9 images") and "too hopeful" in message for message in messages)
    assert "in 3 images" in fsod_deploy.calibrate(run, more, out=tmp_path / "other").metrics["expected_basis"]


def test_a_fold_is_scored_by_networks_that_learned_from_no_box_found_with_its_help(fit, tmp_path, monkeypatch):
    draw(tmp_path / "more", 12, 3)
    heads, stages, named = [], [], []

    def fitting(self, masks, images, real=Trainer.fit_masks, **rest):
        heads.append((set(range(len(self.shots))).difference(images), {i for i in images if i >= len(self.shots)}))
        return real(self, masks, images, **rest)

    def training(self, start, sampler, crop, images, *rest, real=SecondStageTrainer._train):
        stages.append({image for image in images if image >= len(self.shots)})
        return real(self, start, sampler, crop, images, *rest)

    def predicting(self, samples, images, boxes, canvas, folds, real=SecondStageTrainer.predict):
        named.append([({*some} & {*range(len(self.shots))}, {*some} - {*range(len(self.shots))}) for some in folds])
        return real(self, samples, images, boxes, canvas, folds)

    monkeypatch.setattr(Trainer, "fit_masks", fitting)
    monkeypatch.setattr(SecondStageTrainer, "_train", training)
    monkeypatch.setattr(SecondStageTrainer, "predict", predicting)
    fit(unlabelled=tmp_path / "more", second_look=8, folds=3)
    *_, first, second, third, (left_out, everything) = heads
    for (held_out, learned), (fold, share) in zip((first, second, third), named[0], strict=True):
        assert held_out == fold and set() < learned <= share and len(share) == 4
    assert all(set() < learned <= share for learned, (_, share) in zip(stages, named[0] * 2, strict=True))
    assert (left_out, len(everything)) == (set(), 12)


def test_of_a_large_set_only_the_surveyed_images_are_completed(fit, squares, monkeypatch):
    for module in ("context", "fitting.trainer"):
        monkeypatch.setattr(f"fsod_deploy.training.{module}.held_out_images", lambda *_: list(range(3, 18)))
    run = fit()
    surveyed = {one["id"] for one in fsod_deploy.split(squares[0], 8).to_records()[3:18]}
    assert found_boxes(run) <= true_boxes(squares[0])
    assert surveyed >= {image["id"] for image in stored(run, "found")["images"]} != set()


def test_a_trained_trunk_goes_in_stages_and_is_scored_on_images_that_it_had_not_seen(fit, squares, monkeypatch):
    trained, real = [], Trainer.fit_masks

    def spy(self, masks, images, **rest):
        trained.append((self.recipe.trains_trunk, len(images)))
        return real(self, masks, images, **rest)

    monkeypatch.setattr(Trainer, "fit_masks", spy)
    run = fit(train="all", part_rates={"gain": 1e-5})
    first, last = (images for whole, images in trained if whole)
    assert run.metrics["measured_on"] == "held-out"
    assert last - first == run.metrics["after"]["images"] > 0
    assert found_boxes(run) <= true_boxes(squares[0])
    assert fsod_deploy.evaluate(run, squares[1]).ap > 95


def test_after_a_kill_the_second_stage_is_not_trained_again_and_the_run_is_the_same(fit, monkeypatch):
    whole = fit("whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finetuning, "write_outcome", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        fit()
    for work in ("_start", "_train"):
        monkeypatch.setattr(SecondStageTrainer, work, lambda *_: pytest.fail("it is trained again"))
    assert same_tensors(tensors(fit()), tensors(whole))


def test_without_the_hub_the_message_names_the_flag_to_do_without(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FsodError, match=r"dinov2-small.*--crop-encoder FOLDER.*--negatives pseudo"):
        fit(crop_encoder=None)
    for train in ("classifier", "all"):  # nothing is missing
        run = fit(train, crop_encoder=None, shots=None, complete_images="*", train=train, part_rates={"gain": 1e-5})
        assert run.metrics["after"]["ap"] > 90
    with logged() as messages:
        fit("unasked", crop_encoder=None, shots=None, complete_images="*", second_look=None, steps=2)
    assert any(message.startswith("No second stage is tried") and "--crop-encoder" in message for message in messages)


@pytest.mark.parametrize(("flag", "message"), [("--unlabelled", "not a folder"), ("--crop-encoder", "dinov2-small")])
def test_a_wrong_folder_is_refused_before_any_work(workbench, tmp_path, flag, message):
    result = run_cli("finetune", workbench, flag, tmp_path / "typo", "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert message in result.stderr
    assert "Loading" not in result.stderr


def test_a_study_compares_it_with_the_papers_method(grid_family, squares, tiny_dino, tmp_path):
    settings = {"model": "grid", "cells": 4, "crop_encoder": tiny_dino, "steps": 30, "folds": 0}
    fsod_deploy.study(*squares[:2], tmp_path, shots=8, seeds=1, negatives=["pseudo", "completed"], **settings)
    assert [path.parent.name for path in tmp_path.glob("runs/*/found.json")] == ["completed-8shots-seed0"]
    assert "completed" in json.dumps(json.loads((tmp_path / "results.json").read_text())["summary"])


def test_another_network_learns_from_the_stored_labels_without_finding_them_again(fit, squares, tmp_path, monkeypatch):
    draw(tmp_path / "more", 4, 3)
    first = fsod_deploy.calibrate(fit(unlabelled=tmp_path / "more"), squares[1], out=tmp_path / "calibrated")
    stored_labels = fsod_deploy.load_dataset(first.path / "completed.json")
    assert sum(stored_labels.box_counts()) == 24  # no found box passes for a drawn one
    monkeypatch.setattr(SecondStageTrainer, "fit", None)
    deep = {"train": "all", "part_rates": {"gain": 1e-5}, "negatives": None, "shots": None}
    monkeypatch.setattr(figures, "expected_ap", lambda *_: (60.0, 80.0))
    second = fit("second", first.path / "completed.json", drop="red", **deep)
    boxes = [(image["id"], box) for image in stored(second, "found")["images"] for box in image["boxes"]]
    share = sum(image is None for image, _ in boxes) / (len(boxes) + 16)
    assert share > 0.1 and second.metrics["expected_ap"] == [round(60 * (1 - share / 2)), 80]
    assert "flatters" in second.metrics["expected_basis"]
    alone = fit("alone", first.path / "completed.json", max_unlabelled=0, steps=2, **deep).metrics
    assert alone["expected_ap"] == [60, 80] and "flatters" not in alone["expected_basis"]
    assert found_boxes(second) == {box for box in found_boxes(first) if box[1] != "red"} != set()
    assert not any("more" in image["file_name"].split("/") for image in stored(second, "split")["images"])
    naive = fit("naive", first.path / "completed.json", negatives="naive", shots=None, steps=2)
    assert stored(naive, "split")["annotations"] == stored(first, "split")["annotations"]
    assert len(stored(naive, "split")["images"]) == len(stored(first, "split")["images"]) == len(stored_labels) - 4


def test_fully_labelled_images_get_no_word_about_missing_labels(grid_family, squares, tmp_path):
    write_coco(squares[0].take(range(12)), tmp_path / "labels.json")
    (tmp_path / "grid.yaml").write_text("model: grid\ncells: 4\nsteps: 40\n")
    flags = "--config", tmp_path / "grid.yaml", "--complete-image", "*", "--out", tmp_path / "run"
    result = run_cli("finetune", tmp_path / "labels.json", *flags)
    assert result.stdout.startswith("Expect an AP of ")
    page = (tmp_path / "run" / "report.html").read_text()
    for words in ("unlabelled object", "not labelled", "where it is labelled", "--complete-image", "masked"):
        assert words not in result.stdout + result.stderr + page.partition("</style>")[2]


@pytest.fixture
def fit_trunk(fit, monkeypatch):
    """With the classifier multiplied by `factor` after the training with the `ruined` title, or diverging there."""

    def fit_trunk(ruined, factor, **settings):
        found = {}

        def ruining(self, masks, *arguments, real=Trainer.fit_masks, **named):
            found[named["title"]] = sum(len(mask.found) for mask in masks)
            if named["title"] == ruined and factor is None:
                raise Diverged(ruined, 1, 0, {}, 1)
            trained = real(self, masks, *arguments, **named)
            for state in trained.states.values() if named["title"] == ruined else ():
                state["head.classifier.weight"] *= factor
            return trained

        monkeypatch.setattr(Trainer, "fit_masks", ruining)
        return fit(train="all", part_rates={"gain": 1e-5}, completion_rounds=2, steps=90, **settings), found

    return fit_trunk


@pytest.mark.parametrize(
    ("ruined", "factor", "validates"),
    [("stage 2 of 3", -1, False), ("stage 2 of 3", None, False), ("last stage", -1, True), ("last stage", None, False)],
)
def test_a_stage_that_loses_held_out_ap_or_diverges_is_undone(fit_trunk, squares, caplog, ruined, factor, validates):
    caplog.set_level("INFO", "fsod_deploy")
    with logged() as messages:
        run, found = fit_trunk(f"Training, {ruined}", factor, val=squares[1] if validates else None)
    assert list(found)[-2:] == ["Training, stage 2 of 3", "Training, last stage"]
    assert sum("is undone" in message for message in messages) == 1
    assert min(run.metrics["after"]["ap"], fsod_deploy.evaluate(run, squares[1]).ap) > 80


@pytest.mark.parametrize(("ruined", "harmful"), [("", True), (", without found boxes", False)])
def test_a_trunk_from_imagenet_keeps_its_found_boxes_only_if_it_does_no_better_without(fit_trunk, ruined, harmful):
    _, found = fit_trunk(f"Training, stage 2 of 3{ruined}", -1, weights="imagenet")
    assert found["Training, stage 2 of 3"] > found["Training, stage 2 of 3, without found boxes"] == 0
    assert (found["Training, last stage"] == 0) == harmful
