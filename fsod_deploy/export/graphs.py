"""A network's trunk and head as two ONNX graphs, with a fixed canvas and a free batch axis."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from ..data import ImageSource
from ..models import Features, Network, best_candidates, cpu_graph
from ..progress import log, track
from ..runs import trunk_inputs
from ..runtime import CANDIDATE_NAMES, preprocess
from .precision.conversion import at_precision

OPSET = 18


class _Positional(nn.Module):
    """The exporter wants tuples where the networks have named tensors."""

    def __init__(self, module: nn.Module, inputs: list[str], call: Callable[[nn.Module, Features], Features]) -> None:
        super().__init__()
        self.module = module
        self._inputs = inputs
        self._call = call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._call(self.module, dict(zip(self._inputs, tensors, strict=True))).values())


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
        self._cpu_only = (precision, format) == ("int8", "onnx")
        self._calibration = calibration
        self._network = network
        self._candidates = candidates
        self._precision = precision
        size = network.canvas.padded
        pixels = torch.randint(256, (1, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        self._image = {"pixels": pixels, "size": torch.tensor([size], dtype=torch.int32)}
        with torch.no_grad():
            self._features = network.trunk(**self._image)

    def write_trunk(self, path: Path) -> None:
        log.info("Exporting the trunk.")

        def show(trunk: nn.Module) -> None:
            for inputs in self._images():
                trunk(*inputs)

        twin = at_precision(self._network.trunk, self._precision, self._format, show)
        trunk = _Positional(twin, list(self._image), lambda it, named: it(**named))
        with cpu_graph(self._cpu_only):
            _write(trunk, self._image, self._features, path)

    def write_head(self, path: Path) -> None:
        log.info("Exporting the head.")

        def call(head: nn.Module, features: Features) -> Features:
            return best_candidates(head(features), self._candidates)

        def show(head: nn.Module) -> None:
            for inputs in self._images():
                head(self._network.trunk(*inputs))

        with torch.no_grad():
            outputs = call(self._network.head, self._features)
        twin = at_precision(self._network.head, self._precision, self._format, show)
        head = _Positional(twin, list(self._features), call)
        with cpu_graph(self._cpu_only):
            _write(head, self._features, {name: outputs[name] for name in CANDIDATE_NAMES}, path)

    def _images(self) -> Iterator[tuple[Tensor, Tensor]]:
        for image in track(self._calibration, "Calibrating"):
            yield trunk_inputs([preprocess(image, self._network.canvas)], torch.device("cpu"))


def _write(module: nn.Module, inputs: Features, outputs: Features, path: Path) -> None:
    buffer = io.BytesIO()
    # The tracer warns of every size that becomes a constant. All but the batch axis are meant to, and the parity
    # gate runs the graphs at other batch sizes.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    buffer.close()
    # The exporter's shape inference leaves some sizes open, and Triton's configs need them.
    for output in model.graph.output:
        example = outputs[output.name]
        shape = ["batch", *example.shape[1:]]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    onnx.save(model, path)
