"""What Triton's Python steps share. Export copies this file into them. `triton` is their backend's own module.

A step that several tasks share cannot ask Triton which one is calling. So `serve` gives each task a numbered slot,
described by SLOT.json in a folder, and has it use the tensor `original_size.SLOT` in place of `original_size`.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import FsodError
from ..detections import Detections
from ..inference import finish
from ..postprocessing import Decoding, parse_threshold

SLOTTED = "original_size."
# In `all-tasks`, one first step hands a copy of the images on. The other first steps also get its sizes, as a pass.
RELAYED, ADMITTED = "relayed_image", "admitted"
# To stop, `serve` makes this file beside the slots, and sends a request with this parameter. No later one is let in.
LAST = "last"
# The parameter by which a server's front can cancel a request.
TICKET = "fsod-ticket"
# From a request and the detections of one pass over each of its images, to their answers.
Further = Callable[[Any, list[Detections]], list[Detections]]


def parameter(args: Mapping[str, str], name: str) -> Any:
    """A parameter of the step's config, from its JSON. None if there is none."""
    given = json.loads(args["model_config"])["parameters"].get(name)
    return json.loads(given["string_value"]) if given else None


def parameters_of(request: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(request.parameters()))
    except ValueError:
        raise FsodError("The request's parameters are not valid UTF-8 text.") from None


def threshold_of(request: Any) -> float | None:
    parameters = parameters_of(request)
    return parse_threshold(parameters["threshold"]) if "threshold" in parameters else None


class Counters:
    """A family of Prometheus counters. Each has the step's name as a label, as two processes must not own one."""

    def __init__(self, triton: Any, step: str, name: str, description: str) -> None:
        self._family = triton.MetricFamily(name, description, triton.MetricFamily.COUNTER)
        self._step = step
        self._counters: dict[tuple[str, ...], Any] = {}

    def add(self, amount: int, labels: Mapping[str, str]) -> None:
        key = tuple(labels.values())
        if key not in self._counters:
            self._counters[key] = self._family.Metric({"step": self._step, **labels})
        self._counters[key].increment(amount)


class Postprocessor:
    """From a head's candidates to a task's answer."""

    def __init__(self, triton: Any, step: str, *, counting: bool) -> None:
        self._triton = triton
        self._found = Counters(triton, step, "fsod_detections_total", "Detections returned") if counting else None

    def answer(
        self, request: Any, tensors: Mapping[str, Any], decoding: Decoding, task: str, further: Further | None = None
    ) -> Any:
        """`tensors` are the candidates, `size` and `original_size`."""
        triton = self._triton
        try:
            found = finish(tensors, decoding, threshold_of(request))
            found = further(request, found) if further else found
        except FsodError as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        if self._found:
            for label, count in Counter(label for detections in found for label in detections.labels).items():
                self._found.add(count, {"task": task, "class": label})
        outputs = _padded(found, decoding.most_detections)
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])


def _padded(found: list[Detections], rows: int) -> dict[str, Any]:
    shape = (len(found), rows)
    boxes = np.zeros((*shape, 4), np.float32)
    scores = np.zeros(shape, np.float32)
    classes = np.full(shape, -1, np.int32)
    labels = np.full(shape, b"", object)
    for row, detections in enumerate(found):
        used = slice(len(detections))
        boxes[row, used] = detections.boxes
        scores[row, used] = detections.scores
        classes[row, used] = detections.classes
        labels[row, used] = np.array([label.encode() for label in detections.labels], object)
    count = np.array([[len(detections)] for detections in found], np.int32)
    return {"boxes": boxes, "scores": scores, "classes": classes, "labels": labels, "count": count}
