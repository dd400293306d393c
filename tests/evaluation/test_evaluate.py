from pathlib import Path

import pytest

from fsod_deploy.errors import FsodError
from fsod_deploy.evaluation.evaluator import evaluate
from fsod_deploy.runtime.detector import Detector
from tests.data.support import dataset, detections, logged, sample

DATA = dataset([sample(1, [0, 1])])


class Corner(Detector):
    """Always sees its last class in the top left corner."""

    def __init__(self, *classes):
        self.classes, self.calls = classes, []

    def _detect(self, images, threshold):
        self.calls.append((images, threshold))
        return [detections((self.classes[-1], 0.01, [0, 0, 10, 10])) for _ in images]

    def close(self):
        pass


def test_classes_are_matched_by_name_and_differences_are_told():
    detector = Corner("zebra", "a")
    with logged() as messages:
        assert evaluate(detector, DATA).per_class == pytest.approx({"a": 100, "b": 0, "c": None})
    assert detector.calls == [([Path("1.jpg")], 0)]
    assert "does not know b from" in messages[0]
    assert "no class named zebra" in messages[1]


@pytest.mark.parametrize(("name", "novel", "message"), [("zebra", (), "knows zebra"), ("a", ["x"], "no class 'x'")])
def test_refusals_come_before_any_work(name, novel, message):
    detector = Corner(name)
    with pytest.raises(FsodError, match=message):
        evaluate(detector, DATA, novel=novel)
    assert not detector.calls
