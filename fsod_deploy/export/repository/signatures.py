"""The tensors that each of a task's steps takes and gives."""

from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from tritonclient.grpc.model_config_pb2 import TYPE_FP32, TYPE_INT32, TYPE_STRING, TYPE_UINT8, DataType, ModelConfig

from ...errors import FsodError
from ...runtime import CANDIDATE_NAMES, Canvas, Decoding

_TYPES: dict[int, int] = {
    onnx.TensorProto.FLOAT: TYPE_FP32,
    onnx.TensorProto.INT32: TYPE_INT32,
    onnx.TensorProto.UINT8: TYPE_UINT8,
}


class Tensor(NamedTuple):
    data_type: int  # Triton's
    dims: tuple[int, ...]  # without the batch axis

    def __str__(self) -> str:
        return f"{DataType.Name(self.data_type).removeprefix('TYPE_')} {list(self.dims)}"


Tensors = dict[str, Tensor]


class Signature(NamedTuple):
    inputs: Tensors
    outputs: Tensors


_IMAGE = {"image": Tensor(TYPE_STRING, (1,))}
_SIZES = {"size": Tensor(TYPE_INT32, (2,)), "original_size": Tensor(TYPE_INT32, (2,))}


def preprocess_signature(canvas: Canvas) -> Signature:
    pixels = Tensor(TYPE_UINT8, (*canvas.padded, 3))
    return Signature(dict(_IMAGE), {"pixels": pixels, **_SIZES})


def postprocess_signature(head: Signature, decoding: Decoding) -> Signature:
    scores = head.outputs.get("candidate_scores")
    k, n = scores.dims[0] if scores else 0, decoding.most_detections
    candidates = [Tensor(TYPE_FP32, (k, 4)), Tensor(TYPE_FP32, (k,)), Tensor(TYPE_INT32, (k,)), Tensor(TYPE_FP32, (1,))]
    outputs = {
        "boxes": Tensor(TYPE_FP32, (n, 4)),
        "scores": Tensor(TYPE_FP32, (n,)),
        "classes": Tensor(TYPE_INT32, (n,)),
        "labels": Tensor(TYPE_STRING, (n,)),
        "count": Tensor(TYPE_INT32, (1,)),
    }
    inputs = dict(zip(CANDIDATE_NAMES, candidates, strict=True)) | _SIZES
    return Signature(inputs | _IMAGE if decoding.slice else inputs, outputs)


def config_signature(config: ModelConfig) -> Signature:
    sides = (config.input, config.output)
    return Signature(*({each.name: Tensor(each.data_type, tuple(each.dims)) for each in side} for side in sides))


def graph_signature(path: Path, step: str) -> Signature:
    """Read an ONNX file's tensors, and refuse any that Triton could not batch."""
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except (OSError, DecodeError) as error:
        raise unservable(f"the {step} is not an ONNX graph ({error})") from None
    if any(weight.data_location == onnx.TensorProto.EXTERNAL for weight in graph.initializer):
        raise unservable(f"the {step} keeps weights outside its ONNX file")
    weights = {weight.name for weight in graph.initializer}
    sides = (graph.input, graph.output)
    return Signature(*({each.name: _tensor(each, step) for each in side if each.name not in weights} for side in sides))


def _tensor(value: onnx.ValueInfoProto, step: str) -> Tensor:
    kind = value.type.tensor_type
    dims = [dim.dim_value for dim in kind.shape.dim]  # 0 where an axis is free
    if kind.elem_type not in _TYPES or len(dims) < 2 or dims[0] > 0 or min(dims[1:]) < 1:
        raise unservable(
            f"the {step} has {onnx.helper.printable_value_info(value)}, and each tensor must be float32, int32 "
            "or uint8, with a free batch axis and then one or more fixed axes"
        )
    return Tensor(_TYPES[kind.elem_type], tuple(dims[1:]))


def unservable(reason: str) -> FsodError:
    return FsodError(f"This model cannot be served: {reason}. Please report it, with the run's settings.")
