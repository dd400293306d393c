from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsod_deploy.data.splits import draw_split, keep_classes, merge_splits
from fsod_deploy.errors import FsodError
from tests.data.support import content, dataset, datasets, sample

SHOTS, SEEDS = st.integers(1, 8), st.integers(0, 1000)


@given(datasets(), SHOTS, SEEDS)
def test_each_class_gets_the_most_whole_images_that_fit(data, shots, seed):
    split = draw_split(data, shots, seed)
    for index, drawn in enumerate(split.box_counts()):
        counts = [int((image.classes == index).sum()) for image in data.samples]
        totals = {sum(some) for size in range(len(counts) + 1) for some in combinations(counts, size)}
        assert drawn == max(total for total in totals if total <= shots)
        assert (f"{data.names[index]} has {drawn}" in "".join(split.warnings)) == (drawn < shots)
        assert all((image.classes == index).sum() in (0, counts[image.id]) for image in split.samples)
    assert split.federated
    assert all(len(image.boxes) and not image.absent for image in split.samples)
    assert [category.box_count for category in split.categories] == data.box_counts()


@given(datasets(), SHOTS, SEEDS)
def test_the_order_of_the_lists_does_not_matter(data, shots, seed):
    backwards = [image.with_rows(np.arange(len(image.boxes))[::-1]) for image in data.samples[::-1]]
    assert content(draw_split(dataset(backwards), shots, seed)) == content(draw_split(data, shots, seed))


@given(datasets(), SHOTS, SEEDS)
def test_the_kinds_of_labels_share_their_images(data, shots, seed):
    kinds = [draw_split(data, shots, seed, kind).samples for kind in ("federated", "true-negatives", "exhaustive")]
    for federated, oracle, exhaustive in zip(*kinds, strict=True):
        source = data.samples[federated.id]
        assert federated.id == oracle.id == exhaustive.id
        assert oracle.boxes.tolist() == federated.boxes.tolist()
        assert sorted(exhaustive.boxes.tolist()) == source.boxes.tolist()
        assert oracle.absent == exhaustive.absent == {0, 1, 2} - set(source.classes)


def test_a_seed_always_gives_this_split():
    data = dataset([sample(number, [0]) for number in range(50)], "a")
    assert [[image.id for image in draw_split(data, 3, seed).samples] for seed in (0, 1)] == [
        [10, 24, 45],
        [11, 29, 43],
    ]


def test_flags_and_crowds_survive_without_leaking_other_classes():
    image = sample(1, [0, 0, 1, 1, 1], crowd=[False, True, False, False, True], absent={2}, partial={0, 1})
    data = dataset([image], "abcd", federated=True)
    for labels in ("federated", "true-negatives"):
        (drawn,) = draw_split(data, 1, 0, labels).samples
        assert (drawn.classes.tolist(), drawn.crowd.tolist()) == ([0, 0], [False, True])
        assert (drawn.absent, drawn.partial) == ({2}, {0})


def test_a_class_whose_box_was_left_out_is_no_true_negative():
    assert draw_split(dataset([sample(1, [0], partial={1})]), 1, 0, "true-negatives").samples[0].absent == {2}


def test_a_split_of_a_split_keeps_the_full_counts():
    data = dataset([sample(number, [0, 0]) for number in range(9)], "a")
    (category,) = draw_split(draw_split(data, 4, 0), 2, 0).categories
    assert (category.image_count, category.box_count) == (9, 18)


def test_nothing_to_draw_is_an_error():
    with pytest.raises(FsodError, match="Raise --shots"):
        draw_split(dataset([sample(1, [0, 0])]), 1, 0)


@given(datasets(), SHOTS)
def test_merging_takes_each_class_from_its_own_split(data, shots):
    def shots_of(split, index):
        return [(s.id, box) for s in split.samples for box in s.boxes[s.classes == index].tolist()]

    splits = [draw_split(data, shots, seed) for seed in range(3)]
    merged = merge_splits(splits)
    assert all(shots_of(merged, index) == shots_of(split, index) for index, split in enumerate(splits))
    assert content(merge_splits([splits[0]] * 3)) == content(splits[0])


def test_merging_needs_splits_of_one_dataset():
    split = draw_split(dataset([sample(1, [0, 1])], "ab"), 1, 0)
    with pytest.raises(FsodError, match="one split per class"):
        merge_splits([split])
    with pytest.raises(FsodError, match="different classes"):
        merge_splits([split, replace(split, categories=split.categories[::-1])])


def test_keeping_classes_renumbers_them_and_keeps_ids_and_images():
    data = dataset([sample(1, [0, 2], absent={1, 3}, partial={0, 2}), sample(2, [0])], ["ant", "bee", "cow", "doe"])
    kept = keep_classes(data, ["doe", "cow"])
    assert [(category.id, category.name) for category in kept.categories] == [(14, "cow"), (16, "doe")]
    assert [(s.classes.tolist(), s.absent, s.partial) for s in kept.samples] == [([0], {1}, {0}), ([], set(), set())]
    with pytest.raises(FsodError, match=r"no class 'Cow'\. Did you mean 'cow'"):
        keep_classes(data, ["Cow"])
