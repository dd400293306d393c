"""Triton's first step: encoded images to the trunk's input. Export stores this file as `model.py`."""

import json
import sys
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

# The copy of the library beside this file comes before an installed one, which may be another release.
sys.path.insert(0, str(Path(__file__).parent))

from fsod_deploy.errors import FsodError, ImageError
from fsod_deploy.runtime import (
    ADMITTED,
    FULL_QUEUE,
    LAST,
    RELAYED,
    SLOTTED,
    Admission,
    Canvas,
    Counters,
    GpuDecoder,
    Preprocessed,
    file_content,
    map_on_cores,
    parameter,
    parameters_of,
    preprocess,
    preprocess_if_ordinary,
    room_to_decode,
    stacked,
    threshold_of,
)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._canvas = Canvas(**parameter(args, "settings"))
        self._slots = parameter(args, "slots")  # set by `serve`
        self._closed = False
        self._admission = Admission(**queue) if (queue := parameter(args, "queue")) else None  # and so is this
        self._decoder = GpuDecoder(self._canvas, **place) if (place := parameter(args, "decoder")) else None  # and this
        if self._slots:
            self._refused = Counters(triton, args["model_name"], "fsod_refused_images_total", "Images refused")
            self._decoded = Counters(triton, args["model_name"], "fsod_gpu_decoded_images_total", "Decoded by DALI")

    def execute(self, requests: list[Any]) -> list[Any]:
        new = [request for request in requests if triton.get_input_tensor_by_name(request, ADMITTED) is None]
        refused = new[self._admission.admit(len(new)) :] if self._admission else []
        ready = iter(self._side_by_side([request for request in requests if request not in refused]))
        answers = [self._answer(request, None if request in refused else next(ready)) for request in requests]
        if self._decoder and self._decoder.decoded:
            self._decoded.add(self._decoder.decoded, {})
            self._decoder.decoded = 0
        return answers

    def _side_by_side(self, requests: list[Any]) -> list[list[Preprocessed | None]]:
        """The ordinary images of each, decoded on all the cores."""
        sent = [_images(request) for request in requests]
        decode = partial(preprocess_if_ordinary, canvas=self._canvas, decoder=self._decoder)
        results = iter(map_on_cores(decode, list(chain(*sent))))
        return [list(islice(results, len(images))) for images in sent]

    def _answer(self, request: Any, ready: list[Preprocessed | None] | None) -> Any:
        """A request that was not admitted has nothing `ready`."""
        slotted = [name for name in request.requested_output_names() if name.startswith(SLOTTED)]
        try:
            if self._slots and LAST in parameters_of(request) and Path(self._slots, LAST).exists():
                self._closed = True
            elif self._closed or ready is None:
                reason = "The server is stopping." if self._closed else FULL_QUEUE
                return triton.InferenceResponse(error=triton.TritonError(reason, triton.TritonError.UNAVAILABLE))
            threshold_of(request)  # checked here so that a bad one costs no trunk pass
            prepared = self._prepare(_images(request), ready or [])
        except FsodError as error:
            if isinstance(error, ImageError):
                self._count_refusal(slotted)
            return triton.InferenceResponse(error=triton.TritonError(str(error), triton.TritonError.INVALID_ARG))
        outputs = stacked(prepared)
        outputs |= dict.fromkeys(slotted, outputs["original_size"])
        if RELAYED in request.requested_output_names():
            outputs[RELAYED] = triton.get_input_tensor_by_name(request, "image").as_numpy()
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])

    def _count_refusal(self, slotted: list[str]) -> None:
        for name in slotted:
            with suppress(FileNotFoundError):  # a slot that no task has
                slot = json.loads(Path(self._slots, f"{name.removeprefix(SLOTTED)}.json").read_bytes())
                self._refused.add(1, {"task": slot["task"]})

    def _prepare(self, images: list[bytes], ready: list[Preprocessed | None]) -> list[Preprocessed]:
        prepared = []
        for position, (image, done) in enumerate(zip_longest(images, ready), 1):
            try:
                prepared.append(done or self._in_its_turn(file_content(image)))
            except Exception as error:  # whatever one image raises must not fail the requests batched with it
                # As text: a kept exception would keep this frame, with its images, until the next garbage collection.
                reason = str(error) if isinstance(error, ImageError) else f"The image cannot be decoded ({error!r})."
                raise ImageError(f"Image {position} of {len(images)}: {reason}") from None
        return prepared

    def _in_its_turn(self, content: bytes) -> Preprocessed:
        with room_to_decode(content, self._slots and Path(self._slots, "decoding")):
            return self._decoder(content) if self._decoder else preprocess(content, self._canvas)


def _images(request: Any) -> list[bytes]:
    return triton.get_input_tensor_by_name(request, "image").as_numpy().ravel().tolist()
