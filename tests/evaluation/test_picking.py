"""Each of the three grounds decides where the other two are equal."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy.evaluation.picking import Candidate, pick_images
from fsod_deploy.runtime.detections import Detections

CLASSES = ("bolt", "nut")
SURE = 0.95


def candidate(scene, *objects):
    """An object is its score for each class, whose thresholds are 0.2. A scene is a seed for the pixels."""
    rows = sorted(((score, n, c) for n, scores in enumerate(objects) for c, score in enumerate(scores)), reverse=True)
    boxes = np.array([[20 * n, 0, 20 * n + 10, 10] for _, n, _ in rows], np.float32).reshape(-1, 4)
    classes = np.array([row[2] for row in rows], np.int32)
    found = Detections(
        boxes, np.array([row[0] for row in rows], np.float32), classes, tuple(CLASSES[c] for c in classes)
    )
    return Candidate.of(np.random.default_rng(scene).integers(256, size=(16, 16, 3), dtype=np.uint8), found, [0.2, 0.2])


def order(candidates, count, **labelled):
    return [pick.position for pick in pick_images(candidates, count, CLASSES, labelled)]


def test_doubt_between_classes_or_near_the_threshold_comes_first():
    sure = candidate(0, (SURE, 0))
    assert order([sure, candidate(1, (0.6, 0.6))], 1) == order([sure, candidate(1, (0.3, 0))], 1) == [1]
    assert order([candidate(1, (0.06, 0)), sure], 1) == [1]
    picks = pick_images([sure, candidate(1, (0.6, 0.6))], 2, CLASSES, {})
    assert [pick.reason.split(";")[0] for pick in picks] == [
        "about 1 object, 1 in doubt",
        "about 1 object, none in doubt",
    ]


def test_a_rare_class_beats_more_of_a_common_one():
    candidates = [*(candidate(scene, *[(SURE, 0)] * 4) for scene in range(20)), candidate(20, *[(0, SURE)] * 2)]
    reasons = dict(pick_images(candidates, 5, CLASSES, {}))
    assert [position for position, reason in reasons.items() if "rare: nut" in reason] == [20]


def test_a_few_of_each_class_beat_a_crowd_of_one():
    assert order([candidate(0, *[(SURE, 0)] * 25), candidate(1, *[(SURE, 0), (0, SURE)] * 4)], 1) == [1]


def test_the_class_with_fewer_labels_comes_first():
    candidates = [candidate(0, (SURE, 0)), candidate(1, (0, SURE))]
    assert order(candidates, 1, bolt=0, nut=40) == [0]
    assert order(candidates, 1, bolt=40) == [1]


def test_a_new_scene_beats_a_fuller_repeat():
    full = [(SURE, 0)] * 4
    candidates = [candidate(0, *full), candidate(0, *full), candidate(1, (SURE, 0))]
    picks = pick_images(candidates, 3, CLASSES, {})
    assert [(pick.position, "unlike" in pick.reason) for pick in picks] == [(0, False), (2, True), (1, False)]
    assert order([candidate(0), candidate(0), candidate(1)], 2) == [0, 2]


OBJECTS = st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), max_size=4)


@given(st.lists(st.tuples(st.integers(0, 3), OBJECTS), max_size=6), st.integers(1, 8))
def test_picks_are_distinct_and_fewer_are_the_first_of_more(images, count):
    candidates = [candidate(scene, *objects) for scene, objects in images]
    assert sorted(order(candidates, 8)) == list(range(len(images)))
    assert order(candidates, count) == order(candidates, 8)[:count]
