"""What `fast` tries and chooses. Times are made up from the canvas; the manual's test takes real ones."""

from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy import FsodError
from fsod_deploy.api import finetuning as api
from fsod_deploy.export import timing
from fsod_deploy.models import Survey, family_of
from fsod_deploy.training.recipes import fast
from fsod_deploy.training.settings import make_recipe
from fsod_deploy.training.storing import figures
from tests.support import run_cli
from tests.training.support import stored
from tests.training.test_search import sighted  # noqa: F401


def test_a_machine_that_slows_down_between_candidates_leaves_their_ratio(monkeypatch):
    def trial_export(work, *_):
        return lambda _: work * slowness / 1000, "INT8 on paper"

    monkeypatch.setattr(timing, "_trial_export", trial_export)
    timer, slowness = timing.TrialTimer(), 1
    assert timer(100, None, 0, ["image"])[0] == pytest.approx(100)
    slowness = 3
    assert timer(50, None, 0, ["image"])[0] == pytest.approx(50)


@pytest.fixture
def contest(train, tiny_student, sighted, monkeypatch):  # noqa: F811
    """The teacher takes 100 ms, and a student one for each 10,000 pixels. The tiny models' APs are next to 0."""

    def latency(network, *_):
        pixels = network.canvas.height * network.canvas.width
        return 100 if network.spec.model == "owlvit-b32" else pixels / 1e4, "INT8 on paper"

    def contest(*student_aps, **settings):
        aps = cycle(student_aps)
        monkeypatch.setattr(fast, "held_out_ap", lambda *_: next(aps))
        return train(**{"cut": True, "steps": 2, "negatives": "pseudo"} | tiny_student | settings)

    monkeypatch.setattr(api, "_new_timer", lambda: latency)
    return contest


@pytest.mark.parametrize(
    ("student_ap", "limit", "model", "words"),
    [
        (100, None, "student-dinov2", "times as fast as owlvit-b32"),
        (-2, None, "owlvit-b32", "no student is faster and as accurate"),
        (-2, 200, "owlvit-b32", "it meets the limit"),
        (-1, 99, "student-dinov2", "at a held-out AP of -1.0"),
    ],
)
def test_it_takes_a_student_that_keeps_the_ap_or_the_best_that_meets_a_limit(contest, student_ap, limit, model, words):
    run = contest(student_ap, max_latency=limit)
    assert run.model == model
    assert words in run.metrics["choice"]
    assert [cut["name"].startswith(model) for cut in run.metrics["cuts"]] == [
        cut["chosen"] for cut in run.metrics["cuts"]
    ]
    assert stored(run, "run")["second_look"] is None


def test_a_near_tie_goes_to_the_student(contest, monkeypatch):
    monkeypatch.setattr(fast.Teacher, "ap_beside", lambda *_: 40)
    assert contest(39.2).model == "student-dinov2"


@pytest.mark.parametrize(("aps", "tried", "chosen"), [((36, 40), 2, 1), ((36, 37), 2, None), ((20, 40), 1, None)])
def test_a_student_that_falls_a_little_short_gets_a_larger_canvas(contest, monkeypatch, aps, tried, chosen):
    monkeypatch.setattr(fast.Teacher, "ap_beside", lambda *_: 40)
    teacher, *students = contest(*aps).metrics["cuts"]
    assert [one["chosen"] for one in students] == [row == chosen for row in range(tried)]
    assert teacher["chosen"] == (chosen is None)
    if tried == 2:
        assert students[1]["milliseconds"] / students[0]["milliseconds"] == pytest.approx(2, rel=0.2)


def test_each_student_is_compared_with_the_teacher_on_its_own_labels(contest, monkeypatch):
    aps = iter((40, 35))
    monkeypatch.setattr(fast.Teacher, "ap_beside", lambda *_: next(aps))
    assert contest(36, 30).model == "owlvit-b32"


def test_a_students_range_reaches_further_by_what_its_teacher_shows_of_the_fold(contest, monkeypatch):
    def range_with(luck):
        monkeypatch.setattr(fast.Teacher, "ap_beside", lambda own, _: own.outcome.selection.after.ap + luck)
        return contest(100).metrics["expected_ap"]

    monkeypatch.setattr(figures, "expected_ap", lambda *_: (30.0, 50.0))
    assert [range_with(luck) for luck in (12, -7, 40)] == [[18, 50], [30, 57], [0, 50]]


def test_a_limit_shrinks_the_canvas_until_it_is_met_and_one_out_of_reach_is_refused(contest, tmp_path):
    with pytest.raises(FsodError, match=r"No candidate meets --max-latency 0.001 .* fastest is .* with \d\.\d ms"):
        contest(0, out=tmp_path / "run", max_latency=0.001)
    assert not (tmp_path / "run").exists()
    canvas = stored(contest(0, max_latency=2), "run")["canvas"]
    assert 1e4 < canvas["height"] * canvas["width"] <= 2e4


def test_it_prints_and_plots_its_points(contest, workbench, tiny_owl, tiny_dino, tmp_path):
    (recipe := tmp_path / "own.yaml").write_text(f"cut: true\nstudent: student-dinov2\nstudent_weights: {tiny_dino}")
    flags = "--model", "owlvit-b32", "--weights", tiny_owl, "--negatives", "pseudo", "--shots", 4, "--steps", 2
    result = run_cli("finetune", workbench, "--config", recipe, *flags, "--out", tmp_path / "run")
    assert all(text in result.stdout for text in ("student-dinov2 at ", "chosen", "on paper", "--precision int8"))
    assert (tmp_path / "run" / "report.html").read_text().count("<circle class=other") == 1


def test_settings_and_data_that_no_student_suits_are_refused(train, contest):
    with pytest.raises(FsodError, match="go with none of search"):
        train(config="accurate", max_latency=50)
    with pytest.raises(FsodError, match="Leave out --train auto"):
        train(cut=True, train="auto")
    with pytest.raises(FsodError, match="minutes only applies to accurate and fast"):
        train(minutes=3)
    with pytest.raises(FsodError, match="Too few images"):
        contest(0, shots=1, drop=["bolt", "hex nut"])


@given(st.sampled_from(["student-r18", "detic-r50"]), st.floats(0.5, 2), st.floats(0.01, 0.5), st.floats(0.4, 1))
def test_a_canvas_has_the_images_shape_and_never_grows_for_less_time_or_larger_objects(model, aspect, size, share):
    def area(size, share):
        plan = family_of(model).fast_plan(Survey(model, aspect, [size] * 9, (640, 640)), share)
        height, width = make_recipe(plan.settings | {"model": model}).size
        assert width / height == pytest.approx(aspect, rel=0.6)
        return height * width

    rounding = 1.2  # to whole cells
    assert area(size, share) <= rounding * 640**2
    assert area(size, share / 2) <= rounding * area(size, share)
    assert area(3 * size, share) <= rounding * area(size, share)
