import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy.evaluation.metrics import Metrics
from fsod_deploy.evaluation.thresholds import choose_thresholds
from fsod_deploy.training.fitting.loop import Trained
from fsod_deploy.training.fitting.optimisers import schedule
from fsod_deploy.training.folds import deal_folds, held_out_labels, outside
from fsod_deploy.training.selection.cross_validation import AS_TRAINED, ZERO_SHOT, Candidate, choose, train_and_select
from fsod_deploy.training.settings import make_recipe
from tests.data.support import dataset, datasets, detections, sample

HALF = Candidate(1, 0.5)
BOX, ELSEWHERE = [0, 0, 10, 10], [100, 100, 120, 120]


def chosen(zero_shot, half, trained, trusted=False):
    return choose(
        {
            candidate: Metrics(sum(aps) / 3, 0, 0, dict(zip("abc", aps, strict=True)), {}, {}, {}, "coco", True, 1)
            for candidate, aps in {AS_TRAINED: trained, HALF: half, ZERO_SHOT: zero_shot}.items()
        },
        trusted,
    )


def test_the_recipes_setting_stays_unless_another_is_better():
    assert chosen([0, 0, 0], [0, 0, 0], [0, 0, 0]) == AS_TRAINED
    assert chosen([5, 5, 5], [10.3, 10, 10], [10, 10, 10]) == AS_TRAINED
    assert chosen([5, 5, 5], [25, 5, 5], [10, 10, 10]) == HALF
    assert chosen([5, 5, 5], [12, 13, 12], [10, 10, 10]) == HALF


def test_zero_shot_wins_beyond_the_noise_and_on_trusted_labels_by_any_margin():
    assert chosen([25, 5, 5], [10, 10, 10], [10, 10, 10]) == AS_TRAINED
    assert chosen([25, 5, 5], [10, 10, 10], [10, 10, 10], trusted=True) == ZERO_SHOT
    assert chosen([30, 5, 5], [10, 10, 10], [10, 10, 10]) == ZERO_SHOT


@given(datasets(), st.integers(2, 5))
def test_every_image_is_held_out_exactly_once(data, count):
    folds = deal_folds(data, range(len(data.samples)), count)
    assert all(folds)
    assert sorted(image for fold in folds for image in fold) == (list(range(len(data))) if len(data) > 1 else [])


def test_every_fold_gets_a_share_of_each_class():
    data = dataset(sample(number, [number % 3]) for number in range(9))
    assert all({image % 3 for image in fold} == {0, 1, 2} for fold in deal_folds(data, range(9), 3))


def test_a_threshold_falls_between_hits_and_false_alarms():
    data = dataset([sample(number, [0], [BOX]) for number in range(4)], "ab", federated=True)
    found = [detections(("b", 0.99, BOX), ("a", 0.8, BOX), ("a", 0.2, ELSEWHERE))] * 4
    assert choose_thresholds(data, found, 0.1) == pytest.approx({"a": 0.4, "b": 0.4}, abs=0.15)
    assert choose_thresholds(data, [detections(("a", 0.8, ELSEWHERE))] * 4, 0.1) == {"a": 0.1, "b": 0.1}


def test_the_rate_warms_up_and_falls_along_a_cosine():
    assert [schedule(step, 7, 3) for step in range(7)] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 0.854, 0.5, 0.146], abs=1e-3
    )
    assert schedule(0, 1, 50) == 1


def test_a_class_that_lies_in_one_fold_is_not_scored():
    data = dataset([sample(0, [0, 1, 1]), sample(1, [0]), sample(2, [2])])
    held_out = held_out_labels(data, [[0], [1, 2]])
    assert held_out.box_counts() == [2, 0, 0]
    assert held_out.fully_labelled


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.3, 1.3, 2.3], ZERO_SHOT), ([0.1, 1.1, 2.1], AS_TRAINED), ([0.3] * 3, ZERO_SHOT), ([0.1] * 3, AS_TRAINED)],
)
def test_zero_shot_must_gain_two_standard_errors_and_0_2_ap(gains, expected):
    """Gains that lie 1 apart have a standard error of 0.577."""
    assert chosen([10 + gain for gain in gains], [0, 0, 0], [10, 10, 10]) == expected


def test_no_fold_is_scored_by_a_training_that_saw_it_and_the_last_training_sees_all():
    data, trained = dataset([sample(number, [0], [BOX]) for number in range(6)], "a"), []

    def fit(held_out, *, steps, stops, title):
        trained.append((images := outside(data, held_out), steps))
        return Trained(
            {stop: {"seen": torch.isin(torch.arange(6), torch.tensor(images)).float()} for stop in stops}, {}
        )

    def detect(state, samples):
        assert not any(state["seen"][one.id] for one in samples)
        return [detections(("a", 0.9, BOX))] * len(samples)

    recipe = make_recipe({"folds": 3, "steps": 30})
    selection = train_and_select(fit, detect, {"seen": torch.zeros(6)}, data, None, recipe, True)
    assert trained == [([1, 2, 4, 5], 20), ([0, 2, 3, 5], 20), ([0, 1, 3, 4], 20), ([0, 1, 2, 3, 4, 5], 30)]
    assert selection.state["seen"].all()


def test_a_threshold_takes_a_false_alarm_to_gain_two_hits():
    boxes = [[20 * row, 0, 20 * row + 10, 10] for row in range(3)]
    found = detections(("a", 0.9, boxes[0]), ("a", 0.8, ELSEWHERE), ("a", 0.5, boxes[1]), ("a", 0.4, boxes[2]))
    assert choose_thresholds(dataset([sample(0, [0] * 3, boxes)], "a"), [found], 0.5)["a"] < 0.4


def test_a_class_with_few_hits_leans_on_the_threshold_of_all():
    def threshold(hits):
        """Alone, a would lie between 0.3 and 0.8, and b under 0.15."""
        data = dataset([sample(number, [number >= hits], [BOX]) for number in range(hits + 20)], "abc")
        found = [detections(("a", 0.8, BOX), *[("a", 0.3, ELSEWHERE)] * 2)] * hits + [detections(("b", 0.15, BOX))] * 20
        return choose_thresholds(data, found, 0.5, 0.001)

    few, many = threshold(1), threshold(50)
    assert few["a"] < 0.15 < 0.3 < many["a"] < 0.8
    assert max(few["b"], few["c"]) < 0.15


def test_false_alarms_on_other_classes_boxes_decide_between_candidates():
    """Scored only where it is labelled, each class would be perfect under both."""
    data = dataset([sample(number, [number % 2], [BOX]) for number in range(12)], "ab", federated=True)

    def detect(state, samples):
        wrong = 0.9 if state["way"] == 1 else 0.1
        return [
            detections(*sorted([("ab"[one.id % 2], 0.5, BOX), ("ba"[one.id % 2], wrong, BOX)], key=lambda row: -row[1]))
            for one in samples
        ]

    def fit(held_out, *, steps, stops, title):
        return Trained({stop: {"way": torch.tensor(1.0)} for stop in stops}, {})

    selection = train_and_select(fit, detect, {"way": torch.tensor(0.0)}, data, None, make_recipe({}), True)
    assert (selection.chosen, selection.metrics[AS_TRAINED].ap) == (HALF, pytest.approx(50))
