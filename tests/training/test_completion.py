"""One round of label completion, on planted objects with a second stage whose answers are made up."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy.data import FoundBoxes
from fsod_deploy.models import CropPredictions
from fsod_deploy.runtime import Decoding
from fsod_deploy.training.labels import Labels, Round, Tally
from fsod_deploy.training.teaching.confidence import confidences
from fsod_deploy.training.teaching.merging import merged
from fsod_deploy.training.teaching.mirroring import with_mirror
from fsod_deploy.training.teaching.negatives import class_masks
from fsod_deploy.training.teaching.round import complete
from fsod_deploy.training.teaching.teachers import with_others
from tests.data.support import dataset, detections, sample

NAMES, IMAGES = "abc", 30
HELD_OUT = range(IMAGES)
# Class k stands at place k, and the detector also fires on a smaller thing that is none of them.
PLACES = [[0, 0, 20, 20], [30, 0, 50, 20], [60, 0, 80, 20]]
CLUTTER = [100, 0, 108, 8]


def shots(label_of=lambda image: image % 3):
    samples = [sample(image, [label_of(image)], [PLACES[image % 3]]) for image in range(IMAGES)]
    return dataset(samples, NAMES, federated=True)


def answers(present):
    """The detector sees every object, and cannot name any."""
    return [
        detections(
            *((name, 0.1 + 0.001 * image, PLACES[place]) for place in present(image) for name in NAMES),
            *((name, 0.08, CLUTTER) for name in NAMES),
            names=NAMES,
        )
        for image in range(IMAGES)
    ]


def named(boxes, sureness=6, outwards=0.0):
    places = (boxes.boxes[:, 0] // 30).long()
    noise = torch.randn(len(places), 3, generator=torch.Generator().manual_seed(len(places)))
    return CropPredictions(
        sureness * (torch.eye(4)[places, :3] - 0.5) + 0.3 * noise, torch.full((len(places), 4), outwards)
    )


def confident(found):
    some = found[found.confidences >= 0.5]
    return sorted(zip(some.classes.tolist(), some.boxes.tolist(), strict=True))


def test_it_finds_and_names_what_is_unlabelled_and_neither_clutter_nor_a_labelled_class():
    result = complete(shots(), answers(lambda image: range(3)), HELD_OUT, named)
    for image, found in enumerate(result.found):
        assert confident(found) == [(place, PLACES[place]) for place in range(3) if place != image % 3]
        assert image % 3 not in found.classes
        assert found.confidences.max() < 1
    assert [(one.hidden, one.found, one.false) for one in result.tallies] == [(10, 10, 0)] * 3


def test_nothing_is_added_to_labels_that_are_complete():
    result = complete(shots(), answers(lambda image: [image % 3]), HELD_OUT, named)
    assert not any(map(confident, result.found))


def test_a_declared_absence_holds():
    data = shots()
    data = replace(data, samples=tuple(replace(one, absent=frozenset({2} - {*one.classes})) for one in data.samples))
    assert all(2 not in found.classes for found in complete(data, answers(lambda _: range(3)), HELD_OUT, named).found)


def test_a_detector_that_misses_the_drawn_boxes_is_not_believed_and_costs_no_crop():
    assert complete(shots(), answers(lambda image: []), HELD_OUT, second_stage=None) is None


def test_classes_that_cannot_be_told_apart_are_not_trained_on():
    data = shots()
    labels = Labels(data, IMAGES, class_masks(data, "pseudo")).after(
        complete(data, answers(lambda _: range(3)), HELD_OUT, partial(named, sureness=0))
    )
    assert sum(len(mask.found) for mask in labels.masks()) < 6  # of the 60 that are there


@pytest.mark.parametrize(("cut", "outwards"), [(2, 0.125), (0, 0.125)])
def test_found_boxes_are_refined_as_far_as_that_helps_the_drawn_ones(cut, outwards):
    small = [replace(one, boxes=one.boxes + np.float32([cut, cut, -cut, -cut])) for one in answers(lambda _: range(3))]
    result = complete(shots(), small, HELD_OUT, partial(named, outwards=outwards))
    assert confident(result.found[0]) == [(1, PLACES[1]), (2, PLACES[2])]


def test_another_teachers_boxes_join_at_the_level_of_the_own_scores():
    own, other = detections(("a", 0.1, PLACES[0]), names=NAMES), detections(("z", 0.8, CLUTTER), ("b", 0.4, PLACES[1]))
    (joined,) = with_others([own], [[other]], Decoding(tuple(NAMES), (0.1,) * 3, 0, 0.5, 9))
    assert list(joined) == [("a", pytest.approx(0.1), (0, 0, 20, 20)), ("b", pytest.approx(0.05), (30, 0, 50, 20))]


def test_a_doubtful_box_is_masked_and_not_trained_on():
    data = dataset([sample(0, [0], [PLACES[0]])], NAMES, federated=True)
    found = FoundBoxes(np.array([*PLACES[1:], CLUTTER], float), np.array([1, 2, 1]), np.array([0.9, 0.3, 0.05]))
    (mask,) = Labels(data.with_found([found]), 1, class_masks(data, "pseudo")).masks()
    assert (mask.found.boxes.tolist(), mask.found.confidences.tolist()) == ([PLACES[1]], [0.9])
    assert (mask.boxes.tolist(), mask.classes.tolist()) == ([PLACES[2]], [2])


def test_an_unlabelled_image_is_no_negative_for_a_class_that_is_found_nowhere():
    data = dataset([sample(0, [0], [PLACES[0]]), sample(1, [], [])], NAMES, federated=True)
    found = [FoundBoxes(), FoundBoxes(np.array(PLACES[1:], float), np.array([1, 2]), np.array([0.9, 0.3]))]
    pseudo = [replace(mask, negatives=np.ones(3, bool)) for mask in class_masks(data, "pseudo")]
    shot, unlabelled = Labels(data.with_found(found), 1, pseudo).masks()
    assert (shot.negatives.tolist(), unlabelled.negatives.tolist()) == ([True] * 3, [False, True, False])


@pytest.mark.parametrize(("images_with_one", "low", "high"), [(40, 0.7, 0.8), (2, 0.02, 0.3)])
def test_the_same_odds_count_for_less_where_objects_seldom_turn_up(images_with_one, low, high):
    odds = torch.full((images_with_one,), 4.0)
    assert low < confidences(odds, torch.arange(images_with_one), 40, usual=1)[0] < high


def test_the_detector_names_what_the_second_stage_cannot():
    knowing = [
        detections(*((NAMES[place], 0.3, PLACES[place]) for place in range(3)), ("a", 0.2, CLUTTER), names=NAMES)
    ] * IMAGES
    result = complete(shots(), knowing, HELD_OUT, partial(named, sureness=0))
    assert confident(result.found[0]) == [(1, PLACES[1]), (2, PLACES[2])]


def test_unlabelled_images_get_their_boxes_though_each_holds_one_class_and_the_shots_no_more():
    """A twin of each object is a false alarm that only its score tells apart, so that no box is sure."""
    data = shots()
    data = replace(data, samples=(*data.samples, *(sample(IMAGES + image, [], []) for image in range(IMAGES))))
    found = []
    for image in range(2 * IMAGES):
        name, box = NAMES[image % 3], np.array(PLACES[image % 3])
        found.append(
            detections((name, 0.3, box), (name, 0.3 if image % 5 == 0 else 0.2, box + [0, 30] * 2), names=NAMES)
        )
    result = complete(data, found, HELD_OUT, named)
    assert not any(map(confident, result.found[:IMAGES]))
    assert all((image % 3, PLACES[image % 3]) in confident(one) for image, one in enumerate(result.found[IMAGES:]))


@pytest.mark.parametrize(("found", "needed"), [(9, 0.5), (4, 0.6), (1, 0.75)])
def test_a_head_that_misses_most_objects_needs_surer_boxes(found, needed):
    data, boxes = shots(), FoundBoxes(np.array(PLACES, float), np.array([1, 1, 1]), np.array([0.55, 0.7, 0.8]))
    result = Round([boxes] * IMAGES, [Tally(10, 9, found, 0)] * 3)
    labels = Labels(data, IMAGES, class_masks(data, "pseudo")).after(result, result.cautious_confidence)
    assert labels.masks()[0].found.confidences.tolist() == [one for one in (0.55, 0.7, 0.8) if one >= needed]


def round_of(rows, found):
    """In one image. Its F1 is a tenth of `found`."""
    classes, sure, lefts = np.reshape(rows, (-1, 3)).T
    boxes = lefts[:, None] * [1, 0, 1, 0] + [0, 0, 20, 20]
    return Round([FoundBoxes(boxes, classes.astype(int), sure)], [Tally(10, found, found, 10 - found)])


def test_two_rounds_agree_on_a_box_of_one_class_and_doubt_the_rest():
    earlier, later = round_of([(0, 0.9, 0), (1, 0.9, 50)], 8), round_of([(2, 0.9, 50), (0, 0.6, 4)], 8)
    (found,) = merged(earlier, later).found
    assert found.classes.tolist() == [0, 1, 2]
    assert found.confidences == pytest.approx([0.72, 0.36, 0.54])
    assert found.boxes[:, 0] == pytest.approx([2, 50, 50])


def test_a_round_that_finds_none_of_the_drawn_boxes_counts_for_nothing():
    good, poor = round_of([(0, 0.9, 0)], 8), round_of([(1, 0.9, 50), (0, 0.5, 4)], 0)
    for result in (merged(good, poor), merged(poor, good)):
        (found,) = result.found
        assert (found.boxes.tolist(), found.confidences.tolist(), result.f1) == ([[0, 0, 20, 20]], [0.9], 0.8)


@given(*[st.lists(st.tuples(st.integers(0, 1), st.floats(0.02, 0.99), st.integers(0, 40)), max_size=5)] * 2)
def test_merging_keeps_the_expected_number_of_objects_and_makes_none_certain(first, second):
    (found,) = merged(round_of(first, 6), round_of(second, 6)).found
    counts = [sum(row[1] for row in rows) for rows in (first, second)]
    assert found.confidences.sum() == pytest.approx(0.4 * counts[0] + 0.6 * counts[1])
    assert (found.confidences < 1).all() and len(found) >= max(len(first), len(second))


def test_a_box_is_averaged_with_its_twin_of_the_same_class_in_the_mirror_image():
    found = detections(("a", 0.8, [60, 0, 80, 20]), ("b", 0.6, [10, 0, 30, 20]), names=NAMES)
    mirrored = detections(("c", 0.9, [20, 0, 40, 20]), ("b", 0.4, [68, 2, 88, 22]), names=NAMES)
    assert list(with_mirror(found, mirrored, 100)) == [
        ("b", pytest.approx(0.5), (11, 1, 31, 21)),
        ("a", pytest.approx(0.4), (60, 0, 80, 20)),
    ]
    assert with_mirror(found, mirrored[:0], 100).scores.tolist() == pytest.approx([0.4, 0.3])
