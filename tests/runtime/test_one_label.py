from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsod_deploy
from fsod_deploy.data.images import Size
from fsod_deploy.runtime.postprocessing import CANDIDATE_NAMES, Decoding, one_label_each, postprocess
from tests.training.support import stored

DECODING = Decoding(("a", "b", "c"), (0.3, 0.3, 0.7), 0.0, 0.5, 100, one_label=True)
BOX, APART = [0, 0, 10, 10], [20, 0, 30, 10]


def answer(rows, decoding=DECODING, threshold=None):
    classes, scores, boxes = zip(*sorted(rows, key=lambda row: -row[1]), strict=True)
    arrays = np.array(boxes, np.float32), np.array(scores, np.float32), np.array(classes, np.int32), np.ones(1)
    return postprocess(dict(zip(CANDIDATE_NAMES, arrays, strict=True)), Size(50, 50), Size(50, 50), decoding, threshold)


@pytest.mark.parametrize(
    ("changes", "threshold", "labels"),
    [
        ({}, None, "ab"),
        ({}, 0.1, "ab"),
        ({}, 0, "abb"),
        ({"one_label": False}, None, "abb"),
        ({"overlapping": [[0, 1]]}, None, "abb"),
    ],
)
def test_an_object_gets_its_best_label(changes, threshold, labels):
    rows = [(0, 0.9, BOX), (1, 0.8, BOX), (1, 0.5, APART)]
    assert "".join(answer(rows, replace(DECODING, **changes), threshold).labels) == labels


def test_the_second_best_label_does_not_stand_in_for_one_under_its_threshold():
    assert not answer([(2, 0.6, BOX), (0, 0.5, BOX)])


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 99), st.integers(0, 20)), min_size=1, unique_by=lambda row: row[1]
    )
)
def test_thresholds_that_were_chosen_on_all_detections_give_just_those_answers(rows):
    rows = [(index, score / 100, [left, 0, left + 10, 10]) for index, score, left in rows]
    every = one_label_each(answer(rows, threshold=0), DECODING)
    assert list(answer(rows)) == list(every[every.scores >= np.float32(DECODING.thresholds)[every.classes]])


def test_classes_that_are_labelled_on_one_object_may_share_it_in_later_runs_too(train, workbench):
    image = workbench.parent / "images" / "test-00.jpg"
    data = fsod_deploy.Dataset.from_records([{"image": image, "boxes": [APART, BOX, BOX], "labels": list("abc")}])
    run = train(data=data, steps=0)
    assert stored(run, "run")["decoding"]["overlapping"] == [[1, 2]]
    fewer = fsod_deploy.Dataset.from_records([{"image": image, "boxes": [BOX], "labels": ["b"]}], ["b", "c"])
    assert stored(train(data=fewer, weights=run.path, steps=0), "run")["decoding"]["overlapping"] == [[0, 1]]
