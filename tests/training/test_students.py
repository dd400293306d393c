"""A student alone, and as `accurate` teaches it, on coloured squares."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch.optim.swa_utils import update_bn

import fsod_deploy
from fsod_deploy.data import FoundBoxes, Slicer, write_coco
from fsod_deploy.export.backends.plan_builder import build_plan
from fsod_deploy.export.graphs import GraphWriter
from fsod_deploy.export.precision.arithmetic import FP32
from fsod_deploy.export.precision.conversion import Conversion
from fsod_deploy.models import NetworkSpec, build_network
from fsod_deploy.models.student.assignment import assign
from fsod_deploy.models.student.variants import VARIANTS
from fsod_deploy.training import finetuning, stages, students
from fsod_deploy.training.fitting.state import state_of
from fsod_deploy.training.fitting.trainer import Trainer
from fsod_deploy.training.folds import unlabelled_outside
from fsod_deploy.training.labels import Labels
from fsod_deploy.training.recipes import accurate
from fsod_deploy.training.selection import staged
from fsod_deploy.training.storing import figures
from fsod_deploy.training.symmetry import TURNS, mirrored, swapped_classes
from tests.data.support import logged
from tests.serving.support import free_server
from tests.toy_family import Grid, GridHead
from tests.training.support import same_tensors, stored, tensors
from tests.training.test_self_training import draw

SMALL = {"size": "64x64", "hflip": False}
HOPELESS = students._HOPELESS


def random_backbone(model, folder):
    torch.manual_seed(0)
    name = VARIANTS[model].hub.name.removeprefix("timm/").partition(".")[0]
    backbone, squares = timm.create_model(name), torch.randn(8, 3, 4, 4)
    update_bn([torch.nn.functional.interpolate(squares, scale_factor=16)], backbone)  # some students keep these
    save_file(backbone.state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    draw(folder / "more", 6, 2)
    return draw(folder / "train", 24, 0), draw(folder / "test", 6, 1), folder


@pytest.fixture(scope="module")
def student(squares):
    weights = random_backbone("student-mobile-c4", squares[2])
    settings = {"model": "student-mobile-c4", "weights": weights, "negatives": "naive", "steps": 90, "drop": "blue"}
    return fsod_deploy.finetune(squares[0], squares[2] / "run", **settings | SMALL)


@given(
    st.lists(st.tuples(st.floats(0, 50), st.floats(0, 50), st.floats(1, 40), st.floats(1, 40)), min_size=1, max_size=4)
)
def test_a_cell_gets_one_object_near_it_and_a_lone_object_always_gets_a_cell(rows):
    gt_boxes = torch.tensor([[x, y, min(x + width, 64), min(y + height, 64)] for x, y, width, height in rows])
    centres = torch.cartesian_prod(*[torch.arange(4.0, 64, 8)] * 2)
    boxes, scores = torch.cat([centres - 16, centres + 16], dim=1), torch.full((64, 1), 0.01)
    cells, objects, qualities = assign(centres, boxes, scores, gt_boxes, torch.zeros(len(rows), dtype=torch.int64))
    assert len(cells) == len(cells.unique()) > 0
    assert ((centres[cells] > gt_boxes[objects, :2] - 5) & (centres[cells] < gt_boxes[objects, 2:] + 5)).all()
    assert 0 < qualities.max() <= 1 and torch.bincount(objects).max() <= 10


@pytest.mark.parametrize("model", ["student-mobile", "student-r18", "student-r18-c4", "student-r50"])
def test_folding_the_batch_norms_changes_no_answer(model, tmp_path):
    network = build_network(NetworkSpec(model, 2, 64, 96, "linear"), str(random_backbone(model, tmp_path)))
    for name, buffer in network.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    pixels = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    before = network.head(network.trunk(pixels, None))
    network.trunk, network.head = (Conversion(part, FP32, print).exact for part in (network.trunk, network.head))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    torch.testing.assert_close(network.head(network.trunk(pixels, None)), before, rtol=1e-3, atol=1e-4)


def test_a_dinov2_students_graph_has_its_positions(tiny_dino, tmp_path):
    network = build_network(NetworkSpec("student-dinov2", 2, 224, 320, "linear"), str(tiny_dino))
    GraphWriter(network, 16, FP32).write_trunk(tmp_path / "trunk.onnx")
    pixels = torch.randint(256, (1, 224, 320, 3), dtype=torch.uint8)
    session = onnxruntime.InferenceSession(tmp_path / "trunk.onnx", providers=["CPUExecutionProvider"])
    (exported,) = session.run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(exported, network.trunk(pixels, None)["p3"], atol=1e-4)


def test_it_learns_and_is_served_at_its_own_ap(student, squares, tmp_path):
    ap = fsod_deploy.evaluate(student, squares[1]).per_class
    assert min(ap["red"], ap["green"]) > 50
    with free_server(fsod_deploy.export(student, tmp_path / "repo", device="cpu").parent) as server:
        assert fsod_deploy.evaluate(server.grpc_url, squares[1]).per_class == pytest.approx(ap, abs=0.1)
    for graph in (tmp_path / "repo").glob("*/1/model.onnx") if find_spec("tensorrt_rtx") else ():
        build_plan(graph, tmp_path / "model.plan", 2, trt=import_module("tensorrt_rtx"))


def test_it_exports_to_one_file_in_int8(student, squares, tmp_path):
    file = fsod_deploy.export(student, tmp_path / "one.onnx", format="standalone", precision="int8", device="cpu")
    assert fsod_deploy.evaluate(file, squares[1]).ap == pytest.approx(
        fsod_deploy.evaluate(student, squares[1]).ap, abs=4
    )


def test_it_gains_a_class_and_keeps_its_own(student, squares, tmp_path):
    settings = {"weights": student, "keep_classes": True, "drop": ["red", "green"], "complete_images": "*"}
    grown = fsod_deploy.finetune(squares[0], tmp_path / "run", steps=30, folds=0, **settings)
    before, after = (fsod_deploy.evaluate(run, squares[1]).per_class for run in (student, grown))
    assert after["red"] == pytest.approx(before["red"], abs=0.1)
    assert after["blue"] > 20


@pytest.fixture
def teach(grid_family, squares, tiny_dino, tiny_student, tmp_path, monkeypatch):
    """The toy family is the teacher. It counts as pretrained, and proposes every square."""
    monkeypatch.setattr(stages, "blindness", lambda *_: None)
    monkeypatch.setattr(students, "_HOPELESS", 0)  # which most students of so few steps would be

    def teach(name="run", **settings):
        quick = {"model": "grid", "cells": 4, "search": True, "shots": 8, "steps": 40, "crop_encoder": tiny_dino}
        quick |= {"unlabelled": squares[2] / "more", "second_look": 0, "strengths": []}
        return fsod_deploy.finetune(squares[0], tmp_path / name, **quick | tiny_student | SMALL | settings)

    return teach


def test_a_better_teacher_is_kept_and_the_run_says_what_more_images_would_do(teach):
    run = teach(steps=30)
    assert run.model == "grid"
    assert run.metrics["student"]["ap"] < run.metrics["student"]["teacher_ap"]
    assert run.metrics["choice"].startswith("Kept the teacher")
    assert "--unlabelled" in run.metrics["advice"]


@pytest.mark.parametrize(("teacher_ap", "trainings"), [(31, 1), (29, 3)])
def test_a_student_that_is_far_behind_after_a_stage_gets_no_more(teach, squares, monkeypatch, teacher_ap, trainings):
    """What counts is the teacher's AP on the student's fold, and not its far higher one on all the folds."""
    titles = []

    def fitting(self, *given, real=Trainer.fit_masks, **named):
        titles.extend([named["title"]] * (self.recipe.model != "grid"))
        return real(self, *given, **named)

    def scoring(*given, real=staged.held_out_score):
        return replace(real(*given), ap=10)

    monkeypatch.setattr(students, "_HOPELESS", HOPELESS)
    monkeypatch.setattr(Trainer, "fit_masks", fitting)
    monkeypatch.setattr(staged, "held_out_score", scoring)
    monkeypatch.setattr(students.Teacher, "ap_on", lambda *_: teacher_ap)
    run = teach(steps=30)
    assert (run.model, len(titles), "ended early" in run.metrics["choice"]) == ("grid", trainings, trainings == 1)
    assert (run.metrics["student"]["steps"], run.metrics["student"]["teacher_ap"]) == (30, teacher_ap)
    assert fsod_deploy.evaluate(run, squares[1]).ap > 50


def test_a_student_learns_from_the_found_boxes_and_beats_a_teacher_that_places_them_badly(teach, squares, monkeypatch):
    def loose(network, spec, weights, real=Grid.__init__):
        real(network, spec, weights)
        assert isinstance(network.head, GridHead)
        network.head.boxes += torch.tensor([-3.0, -3, 3, 3])

    monkeypatch.setattr(Grid, "__init__", loose)
    run = teach(
        steps=100, student="student-mobile-c4", student_weights=random_backbone("student-mobile-c4", squares[2])
    )
    assert run.model == "student-mobile-c4"
    assert any("more" in image["image"] for image in stored(run, "found")["images"])
    assert fsod_deploy.evaluate(run, squares[1]).ap > run.metrics["student"]["teacher_ap"]


def test_with_enough_steps_each_image_is_searched_and_scored_by_a_student_that_never_saw_it(teach, monkeypatch):
    learned, searched, steps = {}, [], []

    def fitting(self, masks, images, real=Trainer.fit_masks, **named):
        if self.recipe.model != "grid":
            learned.setdefault(named["title"][-6:], set()).update(images)
            steps.append(named["steps"])
        return real(self, masks, images, **named)

    def searching(trainer, state, images, real=staged.search):
        searched.append(set(images))
        return real(trainer, state, images)

    monkeypatch.setattr(Trainer, "fit_masks", fitting)
    monkeypatch.setattr(staged, "search", searching)
    monkeypatch.setattr(staged, "_STEPS_OF_A_FOLD", 4)
    monkeypatch.setattr(staged, "_NOISE", 100)
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: 0)
    run = teach(steps=33)
    shots = len(stored(run, "split")["images"])
    folds = len(searched) // 2
    assert folds > 1 and (steps, run.metrics["after"]["images"]) == ([12 // folds] * 2 * folds + [9], shots)
    assert sorted(image for some in searched[:folds] for image in some) == list(range(shots + 6))
    assert not any(learned[f"fold {number}"] & some for number, some in enumerate(searched[:folds], 1))
    assert all(max(some) >= shots for some in learned.values())


def test_a_teacher_that_trains_its_trunk_is_compared_on_the_one_fold_that_it_held_out(teach, monkeypatch):
    monkeypatch.setattr(staged, "_STEPS_OF_A_FOLD", 1)
    run = teach(steps=30, train="all", part_rates={"gain": 1e-5})
    assert run.metrics["student"]["teacher_ap"] > run.metrics["student"]["ap"]
    assert run.metrics["after"]["images"] < len(stored(run, "split")["images"])


@pytest.mark.parametrize(("teacher_ap", "kept"), [(64, "student-dinov2"), (64.1, "grid")])
def test_a_student_is_credited_with_its_last_stage(teach, monkeypatch, teacher_ap, kept):
    def scoring(*given, real=staged.held_out_score):
        return replace(real(*given), ap=60)

    monkeypatch.setattr(staged, "held_out_score", scoring)
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: teacher_ap)
    assert teach(steps=4, negatives="pseudo", unlabelled=None).model == kept


@pytest.mark.parametrize(("teacher_ap", "low"), [(59, 47), (40, 30)])
def test_a_student_is_not_credited_with_what_a_fold_gains_by_its_own_help(teach, monkeypatch, teacher_ap, low):
    def scoring(*given, real=staged.held_out_score):
        return replace(real(*given), ap=60)

    monkeypatch.setattr(staged, "held_out_score", scoring)
    monkeypatch.setattr(Labels, "share_in_unlabelled", lambda _: 0.5)
    monkeypatch.setattr(figures, "expected_ap", lambda *_: (50.0, 70.0))
    monkeypatch.setattr(staged, "_STEPS_OF_A_FOLD", 1)
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: teacher_ap)
    metrics = teach(steps=30).metrics
    assert (metrics["student"]["ap"], metrics["expected_ap"]) == (57, [low, 70])


@pytest.mark.parametrize("hflip", [False, True])
def test_the_teacher_also_searches_the_mirror_images_if_that_is_safe(teach, monkeypatch, hflip):
    mirrored = set()

    def detecting(self, samples, real=Trainer.detect_live, **named):
        if self.recipe.model == "grid" and named.get("hflip"):
            mirrored.update(sample.path for sample in samples)
        return real(self, samples, **named)

    monkeypatch.setattr(Trainer, "detect_live", detecting)
    teach(steps=30, hflip=hflip)
    assert [path.parent.name for path in mirrored] == ["more"] * 6 * hflip


def test_with_validation_data_the_teacher_labels_again_and_stays_as_it_was(teach, squares, monkeypatch):
    seen, real = [], accurate.with_own_labels

    def watched(context, teacher):
        before = state_of(teacher.outcome.trainer.network)
        labelled = real(context, teacher)
        seen.append(same_tensors(before, state_of(teacher.outcome.trainer.network)))
        return labelled

    def searching(trainer, *rest, real=students.detect_by_folds, **named):
        seen.append(same_tensors(state_of(trainer.network), starts[0]))
        return real(trainer, *rest, **named)

    starts = []
    monkeypatch.setattr(students, "state_of", lambda network: starts.append(state_of(network)) or starts[0])
    monkeypatch.setattr(students, "detect_by_folds", searching)
    monkeypatch.setattr(accurate, "with_own_labels", watched)
    write_coco(squares[1], squares[2] / "val.json")
    assert teach(steps=30, val=squares[2] / "val.json").model == "grid"
    assert seen == [True, True]


def test_a_student_that_diverges_leaves_the_teacher(teach, monkeypatch):
    monkeypatch.setitem(VARIANTS, "student-dinov2", VARIANTS["student-dinov2"]._replace(backbone_rate=1e30))
    with logged() as messages:
        run = teach(steps=12)
    assert (run.model, "the student diverged" in run.metrics["choice"]) == ("grid", True)
    assert any("student-dinov2 is given up" in message for message in messages)
    assert not any("learning_rate" in message for message in messages)  # which is the teacher's
    assert "--unlabelled" in run.metrics["advice"]


@pytest.mark.parametrize("rot90", [None, False])
def test_where_the_teacher_is_blind_the_student_learns_from_the_drawn_boxes(teach, squares, monkeypatch, caplog, rot90):
    caplog.set_level("INFO", "fsod_deploy")
    monkeypatch.setattr(stages, "blindness", lambda *_: "it sees nothing")
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: 0)
    student = {"student": "student-mobile-c4", "student_weights": random_backbone("student-mobile-c4", squares[2])}
    with logged() as messages:
        run = teach(steps=6, rot90=rot90, **student)
    assert run.model == "student-mobile-c4"
    assert any("grid cannot teach, because it sees nothing" in message for message in messages)
    assert "teacher" not in [one["use"] for one in run.metrics["weights"]]
    assert stored(run, "run")["settings"]["rot90"] == any("turned" in one for one in messages) == (rot90 is None)


def test_it_trains_on_slices_in_two_processes(squares, tmp_path):
    settings = {"model": "student-mobile-c4", "weights": random_backbone("student-mobile-c4", squares[2])}
    settings |= SMALL | {"negatives": "naive", "steps": 60, "batch_size": 8, "slice": 96, "devices": 2}
    run = fsod_deploy.finetune(squares[0], tmp_path / "run", device="cpu", **settings)
    assert run.metrics["slice"] == 96
    assert fsod_deploy.evaluate(run, squares[1]).ap50 > 50


def test_the_steps_follow_the_time_and_a_killed_command_goes_on_with_the_same(teach, monkeypatch):
    """On this clock, a step takes a second, and then two."""
    clock, real = [0.0, 1], Trainer.fit_masks

    def timed(self, *arguments, **named):
        clock[0] += clock[1] * named["steps"] * (self.recipe.model != "grid")
        return real(self, *arguments, **named)

    monkeypatch.setattr(Trainer, "fit_masks", timed)
    monkeypatch.setattr(students, "monotonic", lambda: clock[0])
    monkeypatch.setattr(students, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(finetuning, "Context", lambda *given, real=finetuning.Context: real(*given, clock[0]))
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: 0)
    quick = {"negatives": "pseudo", "unlabelled": None, "folds": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(finetuning, "write_outcome", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        teach(steps=None, minutes=0.9, **quick)
    clock[1] = 2
    run = teach(steps=None, minutes=0.9, **quick)
    assert stored(run, "run")["settings"]["steps"] == run.metrics["student"]["steps"] == 20
    assert same_tensors(tensors(teach("again", steps=20, **quick)), tensors(run))


def test_an_unlabelled_frame_of_a_held_out_scene_is_not_learned_from(tmp_path):
    data = draw(tmp_path / "scenes", 3, 0, texture=60)
    frames = [
        replace(one.with_rows(one.crowd), found=FoundBoxes(one.boxes, one.classes, np.full(3, 0.9)))
        for one in data.samples
    ]
    pool = replace(data, samples=(*data.samples[:2], *frames))
    assert [unlabelled_outside(pool, 2, fold, None) for fold in ([0], [1], [])] == [[3, 4], [2, 4], [2, 3, 4]]
    assert unlabelled_outside(pool, 2, [0], validation=data.take([2])) == [3]


def test_nor_is_a_slice_of_it_that_shows_a_held_out_box(tmp_path):
    data = draw(tmp_path / "scenes", 2, 0, texture=60)
    slicer = Slicer(3 * data.samples[0].width // 4, tmp_path)
    shots, grid = slicer.slices(data.take([0]), "train"), slicer.slices(data, "score")
    frames = [
        replace(
            one.with_rows(one.crowd & False), found=FoundBoxes(one.boxes, one.classes, np.full(len(one.boxes), 0.9))
        )
        for one in grid.samples
    ]
    pool = replace(data, samples=(*shots.samples, *frames))
    kept = [grid.samples[image - len(shots)] for image in unlabelled_outside(pool, len(shots), range(len(shots)), None)]
    assert [sum(one.whole is whole and (~one.crowd).sum() for one in kept) for whole in data.samples] == [0, 3]


def arrows(folder, turns):
    """Each class is one shape, turned that many quarters."""
    random, records = np.random.default_rng(0), []
    for number in range(12):
        shape = np.zeros((24, 24), np.uint8)
        shape[10:14], shape[4:20, 16:20] = 200, 200
        pixels = np.rot90(shape, turns[number % 2]) + random.integers(0, 50, shape.shape, np.uint8)
        Image.fromarray(np.pad(pixels, ((number, 20), (9, 20)))).save(path := folder / f"{number}.png")
        records.append({"image": path, "boxes": [[9, number, 33, number + 24]], "labels": ["ab"[number % 2]]})
    return fsod_deploy.Dataset.from_records(records)


@pytest.mark.parametrize(("turns", "swapped"), [((0, 2), True), ((1, 3), False)])
def test_mirroring_stops_where_it_swaps_two_classes(grid_family, tmp_path, turns, swapped):
    data = arrows(tmp_path, turns)
    assert swapped_classes(data, None, [mirrored]) == (("a", "b") if swapped else None)
    assert swapped_classes(data, None, TURNS) == ("a", "b")
    for given_flip, used in ((None, not swapped), (True, True)):
        run = fsod_deploy.finetune(data, tmp_path / "run", model="grid", steps=1, hflip=given_flip, overwrite=True)
        assert stored(run, "run")["settings"]["hflip"] == used


@pytest.mark.parametrize(
    ("turns", "gone", "hflip"), [((0, 2), False, False), ((1, 3), False, True), ((1, 3), True, False)]
)
def test_a_new_class_is_not_mirrored_into_a_kept_one(train, tmp_path, turns, gone, hflip):
    records = arrows(tmp_path, turns).to_records()
    old, new = (
        fsod_deploy.Dataset.from_records([one | {"labels": [name]} for one in records[first::2]])
        for first, name in enumerate("ab")
    )
    earlier = train(data=old, shots=None, steps=1)
    if gone:
        old.samples[0].path.unlink()
    grown = train(data=new, shots=None, steps=1, weights=earlier, keep_classes=True)
    assert stored(grown, "run")["settings"]["hflip"] == hflip


def test_a_students_card_names_its_teacher(teach, monkeypatch):
    monkeypatch.setattr(students.Teacher, "ap_beside", lambda *_: 0)
    assert [(one["use"], one["name"]) for one in teach(steps=8).metrics["weights"]][:2] == [
        ("base", "facebook/dinov2-small"),
        ("teacher", None),  # the toy has no published weights
    ]
