import pytest
import torch

from fsod_deploy.models.targets import Target

REGIONS = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60.0]])
LABELS = torch.tensor([0, 3, 3])


def loss_mask(negatives=(), partial=(), **ignore):
    flags = [torch.isin(torch.arange(3), torch.tensor(some, dtype=torch.int64)) for some in (negatives, partial)]
    return Target(REGIONS[:1], LABELS[:1], *flags, **ignore).loss_mask(REGIONS, LABELS).int().tolist()


def test_labelled_classes_and_negatives_count_everywhere():
    assert loss_mask(negatives=[2]) == [[1, 0, 1]] * 3


def test_a_partly_labelled_class_only_counts_on_its_boxes():
    assert loss_mask(negatives=[0, 1, 2], partial=[0, 1]) == [[1, 0, 1], [0, 0, 1], [0, 0, 1]]


def test_an_ignore_box_spares_nearby_background_but_no_labelled_box():
    ignore = {"ignore_boxes": REGIONS[:1], "ignore_classes": torch.tensor([1])}
    assert loss_mask(negatives=[1, 2], **ignore) == [[1, 1, 1], [1, 0, 1], [1, 1, 1]]


def test_a_region_inside_a_crowd_is_no_negative_for_its_class():
    crowd = {"crowd_boxes": torch.tensor([[7, 0, 400, 200.0]]), "crowd_classes": torch.tensor([1])}
    assert loss_mask(negatives=[1], **crowd) == [[1, 1, 0], [1, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(("height", "counts"), [(2.9, 1), (3.1, 0)])
def test_an_ignore_box_reaches_regions_above_iou_0_3(height, counts):
    ignore = {"ignore_boxes": torch.tensor([[50, 50, 60, 50 + height]]), "ignore_classes": torch.tensor([1])}
    assert loss_mask(negatives=[1], **ignore)[2] == [1, counts, 0]
