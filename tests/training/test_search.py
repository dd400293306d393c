"""What `accurate` chooses."""

from pathlib import Path

import pytest

from fsod_deploy.models.catalog import family_of
from fsod_deploy.models.survey import Survey
from fsod_deploy.training.fitting.trainer import Trainer
from fsod_deploy.training.planning.job import resolve_recipe
from fsod_deploy.training.selection import survey as search
from fsod_deploy.training.settings import make_recipe
from tests.support import run_cli
from tests.training.support import small_detic, stored


@pytest.mark.parametrize(
    ("model", "aspect", "size", "chosen"),
    [
        ("owlvit-b32", 1.33, 0.06, {"tiles": "2x2"}),
        ("owlvit-b32", 1.78, 0.03, {"tiles": "2x3"}),
        ("owlvit-b32", 0.56, 0.03, {"tiles": "3x2"}),
        ("owlvit-b32", 1, 0.3, {}),
        ("detic-r50", 1.78, 0.2, {"size": "480x864"}),
        ("detic-r50", 1, 0.001, {"size": "1280x1280"}),
        ("student-r18", 1.5, 0.09, {"size": "320x512"}),
        ("student-r18", 1, 0.5, {"size": "160x160"}),
        ("student-r18", 1, 0.001, {"size": "896x896"}),
    ],
)
def test_a_plan_follows_the_objects_size(model, aspect, size, chosen):
    window = (768, 768) if model.startswith("owl") else (640, 640)
    settings = family_of(model).plan(Survey(model, aspect, [size] * 9, window)).settings
    assert settings == chosen
    assert make_recipe(settings | {"model": model})


@pytest.mark.parametrize(
    ("recall", "ap", "reason"), [(0.4, 5, None), (0.4, None, None), (0.39, 20, "only 39%"), (0.9, 2, "only 2.0 AP")]
)
def test_proposals_that_cover_boxes_by_chance_are_no_sight(recall, ap, reason):
    found = search.blindness(Survey("owlvit-b32", 1, [0.05], (768, 768), ap and 0, ap), recall)
    assert reason in found if reason else found is None


def test_small_detections_ask_for_tiles_where_the_drawn_boxes_are_large():
    survey = Survey("owlvit-b32", 1, [0.3] * 9, (768, 768), 50, 60, [0.3, 0.3, 0.05])
    assert family_of("owlvit-b32").plan(survey).settings["tiles"] == "2x2"


@pytest.fixture
def sighted(monkeypatch):
    """The tiny model has random weights."""
    monkeypatch.setattr(Trainer, "proposal_recall", lambda *_: 1.0)
    monkeypatch.setattr(search, "_LOW_AP", 0)


def test_a_model_that_is_blind_in_tiles_too_is_trained_whole(train):
    run = train(search=True, shots=2, steps=2, negatives="pseudo")
    assert run.metrics["chosen"] == {"train": "all"}


def test_it_says_what_it_chose_and_what_that_costs_and_keeps_what_was_given(
    workbench, tiny_owl, tiny_dino, tmp_path, sighted
):
    flags = "--weights", tiny_owl, "--crop-encoder", tiny_dino, "--shots", 2, "--steps", 2, "--out", tmp_path / "run"
    (tmp_path / "teacher.yaml").write_text("model: owlvit-b32\nsearch: true")
    result = run_cli("finetune", workbench, "--config", tmp_path / "teacher.yaml", *flags, "--verbose")
    assert "Chose tiles: 2x2" in result.stdout
    assert "times the default's" in result.stdout
    run = type("Run", (), {"path": tmp_path / "run"})
    metrics, manifest = stored(run, "metrics"), stored(run, "run")
    assert (manifest["network"]["tile_rows"], manifest["settings"]["steps"]) == (2, 2)
    looked = metrics["second_look"]["gigaflops"] * metrics["second_look"]["kept"]
    assert metrics["gigaflops"] - looked == pytest.approx(5 * metrics["default_gigaflops"], rel=0.02)


def test_a_default_run_tells_when_it_would_gain(train, sighted):
    assert "--config accurate" in train().metrics["advice"]
    assert "advice" not in train(tiles="2x2", second_look=0).metrics


def test_it_goes_on_from_a_run_of_another_model_and_asks_a_teacher_once(train, tiny_owl, tmp_path, sighted):
    earlier = train(**small_detic(tmp_path) | {"steps": 0})
    assert resolve_recipe(Path("accurate"), {"weights": earlier.path}).model == earlier.model
    run = train(search=True, teachers=f"hf:{tiny_owl}", tiles="1x1", steps=2, shots=2)
    assert list(stored(run, "negatives")["teachers"]) == [f"hf:{tiny_owl}"]
