import numpy as np
import pytest

from fsod_deploy.evaluation.diagnosis import Recall, naming_accuracy, proposal_recall
from tests.data.support import dataset, sample

DATA = dataset([sample(1, [0, 0, 1, 1], crowd=[False, False, False, True]), sample(2, [1]), sample(3, [])])


def test_recall_counts_boxes_with_a_region_at_half_overlap():
    regions = np.array([[0, 0, 10, 5], [20, 0, 30, 4.9], [40, 0, 50, 10], [60, 0, 70, 10], [5, 5, 5, 5]])
    found = proposal_recall(DATA, [regions, np.zeros((0, 4)), regions])
    assert found == Recall(0.5, {"a": 0.5, "b": 0.5, "c": None})


def test_a_box_is_named_only_if_its_class_wins_outright():
    first = np.array([[0.9, 0.1, 0], [0.3, 0.2, 0.1], [0.2, 0.2, 0.2], [0, 1, 0]])
    found = naming_accuracy(DATA, [first, np.array([[0, 0.4, 0.5]]), np.zeros((0, 3))])
    assert found == Recall(0.5, {"a": 1, "b": 0, "c": None})
    with pytest.raises(ValueError, match="shape"):
        naming_accuracy(DATA, [first[:3], first, first])
