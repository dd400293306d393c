"""A network's trunk and head as two ONNX graphs, with a fixed canvas and a free batch axis."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data import ImageSource
from ..models import PIXELS, Features, Network, Predictions, best_candidates
from ..progress import log, track
from ..runs import trunk_inputs
from ..runtime import CANDIDATE_NAMES, preprocess
from .precision.conversion import Conversion
from .precision.sensitivity import float_sets, harms
from .tracing import write_graph

_SENSITIVITY_STRIDE = 4  # among the calibration images: one costs three passes


class GraphWriter:
    """`network` must be on the CPU. INT8 takes its fixed scales from the `calibration` images."""

    def __init__(
        self,
        network: Network,
        candidates: int,
        precision: str,
        format: str = "onnx",
        calibration: Sequence[ImageSource] = (),
    ) -> None:
        self._format = format
        self._calibration = calibration
        self._network = network
        self._candidates = candidates
        self._precision = precision
        size = network.canvas.padded
        pixels = torch.randint(256, (1, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        self._image = {"pixels": pixels, "size": torch.tensor([size], dtype=torch.int32)}
        with torch.no_grad():
            self._features = network.trunk(**self._image)

    def float_sets(self) -> Iterator[frozenset[str]]:
        """For INT8: ever more layers to keep in float, by their names in the network."""
        parts = {"trunk": self._trunk, "head": self._head}
        layers = {f"{part}.{name}": pair for part, one in parts.items() for name, pair in one.integers.items()}

        def detect(pixels: Tensor, size: Tensor) -> Predictions:
            return self._head.exact(self._trunk.exact(pixels, size) | {PIXELS: pixels})

        images = self._images(self._calibration[::_SENSITIVITY_STRIDE], "Finding the layers that INT8 harms")
        return float_sets(harms(layers, (partial(detect, *inputs) for inputs in images)))

    def write_trunk(self, path: Path, floats: Collection[str] = ()) -> None:
        log.info("Exporting the trunk.")
        trunk = self._trunk.converted([name.removeprefix("trunk.") for name in floats])
        write_graph(trunk, lambda it, image: it(**image), self._image, list(self._features), path)

    def write_head(self, path: Path, floats: Collection[str] = ()) -> None:
        log.info("Exporting the head.")

        def candidates(head: nn.Module, features: Features) -> Features:
            return best_candidates(head(features), self._candidates)

        head = self._head.converted([name.removeprefix("head.") for name in floats if name.startswith("head.")])
        write_graph(head, candidates, self._features | {PIXELS: self._image[PIXELS]}, CANDIDATE_NAMES, path)

    @cached_property
    def _trunk(self) -> Conversion:
        def show(trunk: nn.Module) -> None:
            for inputs in self._images(self._calibration, "Calibrating the trunk"):
                trunk(*inputs)

        return Conversion(self._network.trunk, self._precision, self._format, show)

    @cached_property
    def _head(self) -> Conversion:
        def show(head: nn.Module) -> None:
            for pixels, size in self._images(self._calibration, "Calibrating the head"):
                head(self._network.trunk(pixels, size) | {PIXELS: pixels})

        return Conversion(self._network.head, self._precision, self._format, show)

    def _images(self, images: Sequence[ImageSource], title: str) -> Iterator[tuple[Tensor, Tensor]]:
        for image in track(images, title):
            yield trunk_inputs([preprocess(image, self._network.canvas)], torch.device("cpu"))
