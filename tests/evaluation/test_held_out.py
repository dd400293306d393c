"""The held-out measure on partial labels, against the AP that the full labels give."""

from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsod_deploy.data import FoundBoxes
from fsod_deploy.evaluation import expected_ap, expected_ap_text, held_out_score, score
from tests.data.support import dataset, detections, sample
from tests.evaluation.simulation import simulate

BOX, ELSEWHERE = [0, 0, 10, 10], [100, 100, 120, 120]


def alternating(count=20):
    return dataset([sample(number, [number % 2], [BOX]) for number in range(count)], "ab", federated=True)


def test_a_box_that_is_drawn_as_one_class_is_a_negative_of_the_others():
    data = alternating()
    found = [detections(("ba"[number % 2], 0.9, BOX), ("ab"[number % 2], 0.8, BOX)) for number in range(20)]
    assert (score(data, found).ap, held_out_score(data, found).ap) == pytest.approx((100, 50))


def test_classes_that_are_drawn_on_one_object_are_no_negatives_of_each_other():
    data = replace(alternating(), samples=(*alternating().samples, sample(20, [0, 1], [BOX, BOX])))
    assert held_out_score(data, [detections(("a", 0.9, BOX), ("b", 0.9, BOX))] * 21).ap == pytest.approx(100)


def test_false_alarms_on_a_background_count():
    empty = tuple(replace(sample(number, [], []), absent=frozenset({0, 1})) for number in range(20, 30))
    data = replace(alternating(), samples=alternating().samples + empty)
    found = [detections(("ab"[number % 2], 0.8, BOX)) for number in range(20)] + [detections(("a", 0.9, BOX))] * 10
    assert held_out_score(data, found).per_class == pytest.approx({"a": 50, "b": 100})


@pytest.mark.parametrize(("confidence", "ap"), [(0.99, 99.5), (0.5, 75), (0.02, 51)])
def test_found_boxes_say_how_many_open_detections_are_right(confidence, ap):
    """Every image of b has a detection of a, with the score of a's hits."""
    boxes = FoundBoxes(np.array([ELSEWHERE], float), np.array([0]), np.array([confidence]))
    data = alternating(200).with_found([FoundBoxes(), boxes] * 100)
    found = [detections(("a", 0.8, BOX)), detections(("a", 0.9, ELSEWHERE), ("b", 0.8, BOX))] * 100
    assert held_out_score(data, found).per_class["a"] == pytest.approx(ap, abs=0.5)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_labels_that_lack_next_to_nothing_give_the_plain_ap(seed):
    data, found = simulate(seed, 12, [1])
    unknown = replace(data.samples[0], id=99, partial=frozenset({0})).with_rows(np.zeros(0, int))
    partial = replace(data, samples=(*data.samples, unknown))
    assert held_out_score(partial, [*found, found[0][:0]]).per_class == pytest.approx(score(data, found).per_class)


def test_the_range_holds_the_ap_of_many_further_images_and_narrows_with_more():
    real = score(*simulate(0, 600, [1])).ap
    ranges = np.array([expected_ap(*(pair := simulate(seed, 15, [1])), pair[0].names) for seed in range(1, 21)])
    assert np.mean((ranges[:, 0] <= real) & (real <= ranges[:, 1])) >= 0.85
    low, high = expected_ap(*(pair := simulate(1, 150, [1])), pair[0].names)
    assert low < real < high < low + np.ptp(ranges, axis=1).mean() < low + 30


def test_the_low_end_allows_for_classes_that_are_scored_in_few_images():
    """In both datasets, each of 24 images has one box, which is found."""

    def low(names):
        data = dataset([sample(number, [number % len(names)], [BOX]) for number in range(24)], names)
        found = [detections((names[number % len(names)], 0.8, BOX), names=names) for number in range(24)]
        return expected_ap(data, found, names)[0]

    assert (low("ab"), low(ascii_lowercase[:24])) == (99, 96)


def test_it_says_when_the_labels_are_too_few():
    for images, words in ((1, "is unknown"), (2, "too few to tell"), (40, "Expect an AP of")):
        data, found = simulate(3, images, [1])
        assert words in expected_ap_text(expected_ap(data, found, data.names))


def test_a_class_that_could_not_be_scored_may_have_any_ap():
    data, found = alternating(), [detections(("ab"[number % 2], 0.8, BOX)) for number in range(20)]
    assert expected_ap(data, found, "ab")[0] > 95
    assert expected_ap(data, found, "abcd") == (49, 100)


def test_without_found_boxes_the_range_allows_for_false_alarms_where_a_class_is_not_labelled():
    data = alternating(40)
    found = [detections(("ba"[number % 2], 0.9, ELSEWHERE), ("ab"[number % 2], 0.8, BOX)) for number in range(40)]
    low, high = expected_ap(data, found, "ab")
    assert low < score(replace(data, federated=False), found).ap == pytest.approx(50)
    assert high == 100
