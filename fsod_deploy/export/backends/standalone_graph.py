"""One ONNX model from an image to its detections: resizing, the trunk, the head and postprocessing, joined."""

import json
from base64 import b64encode
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ...runtime import Canvas, Decoding, StandaloneDetector
from ...version import __version__
from ..tracing import OPSET
from . import standalone_postprocessing as postprocessing
from . import standalone_preprocessing as preprocessing

Values = dict[str, ir.Value]

_IR_VERSION = 10
_OUTPUTS: dict[str, list[int | str]] = {"boxes": ["detections", 4], "scores": ["detections"], "classes": ["detections"]}


def join(trunk: ir.Model, head: ir.Model, canvas: Canvas, decoding: Decoding, about: Mapping[str, Any]) -> ir.Model:
    """The two models are used up. `about` has the other fields of the file's record."""
    image = ir.val("image", ir.DataType.UINT8, ["height", "width", 3])
    graph = ir.Graph([image], [], nodes=[], opset_imports={"": OPSET}, name="detector")
    values = _preprocess(graph, image, canvas)
    features = _splice(graph, "trunk", trunk, values)
    candidates = _splice(graph, "head", head, values | features)
    for name, value in _postprocess(graph, values | candidates, decoding).items():
        value.name, value.shape = name, ir.Shape(_OUTPUTS[name])
        graph.outputs.append(value)
    inner = {"pixels": values["pixels"]} | candidates
    for name, value in inner.items():
        value.name = name
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="fsod-deploy", producer_version=__version__)
    controls = _declared([graph.initializers[name] for name in postprocessing.controls(decoding)], inner.values())
    record = {
        "format_version": StandaloneDetector.FORMAT_VERSION,
        **about,
        "canvas": asdict(canvas),
        "decoding": asdict(decoding),
        "controls": b64encode(controls).decode(),
    }
    model.metadata_props["names"] = json.dumps(decoding.classes)
    if decoding.slice:
        model.metadata_props["slice"] = str(decoding.slice)
    model.metadata_props[StandaloneDetector.RECORD_KEY] = json.dumps(record)
    return model


def _preprocess(graph: ir.Graph, image: ir.Value, canvas: Canvas) -> Values:
    values = {"image": image}
    values |= _splice(graph, "sizes", _parsed(preprocessing.SIZES), values | preprocessing.size_constants(canvas))
    branches = {
        "then_branch": _resize(values, canvas, ("height", "width")),
        "else_branch": _resize(values, canvas, ("width", "height")),
    }
    resized = ir.val("resized")
    graph.append(ir.node("If", [values["height_first"]], branches, outputs=[resized], name="resize"))
    given = {"resized": resized} | {"shape": np.array([1, *canvas.padded, 3], np.int64)}
    return values | _splice(graph, "canvas", _parsed(preprocessing.CANVAS), given)


def _resize(values: Values, canvas: Canvas, sides: tuple[str, str]) -> ir.Graph:
    graph, image = ir.Graph([], [], nodes=[], name=f"{sides[0]}_first"), values["image"]
    for side in sides:
        given = {"image": image, "length": values[side]}
        constants = preprocessing.filter_constants(canvas, getattr(canvas.padded, side))
        steps = preprocessing.TO_LINES[side], preprocessing.WEIGHTS, preprocessing.RESAMPLE
        for number, text in enumerate([*steps, preprocessing.FROM_LINES[side]]):
            given |= _splice(graph, f"{graph.name}/{side}/{number}", _parsed(text), given | constants)
        image = given["resized"]
    graph.outputs.append(image)
    return graph


def _postprocess(graph: ir.Graph, values: Values, decoding: Decoding) -> Values:
    def step(prefix: str, text: str, **own: ir.Value | NDArray[Any]) -> Values:
        return _splice(graph, prefix, _parsed(text), values | postprocessing.constants(decoding) | own)

    values = values | {name: _constant(graph, name, array) for name, array in postprocessing.controls(decoding).items()}
    values |= step("threshold", postprocessing.THRESHOLD)
    values |= step("nms", postprocessing.NMS, rivals=np.eye(len(decoding.classes), dtype=bool))
    values |= step("rescale", postprocessing.RESCALE)
    values["boxes"] = values["placed"]
    if decoding.one_label:
        values |= step("spare", postprocessing.SPARE, pairs=postprocessing.rival_pairs(decoding))
        values["kept"] = step("one_label", postprocessing.NMS)["survivors"]
    found = step("select", postprocessing.SELECT)
    return {name: found[f"final_{name}"] for name in _OUTPUTS}


def _declared(inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> bytes:
    """A model of declarations alone. Protobuf merges it into the file's when their bytes are joined."""
    graph = onnx.GraphProto(input=map(ir.serde.serialize_value, inputs), output=map(ir.serde.serialize_value, outputs))
    return onnx.ModelProto(graph=graph).SerializeToString()


def _parsed(text: str) -> ir.Model:
    return ir.from_onnx_text(f'<ir_version: {_IR_VERSION}, opset_import: ["": {OPSET}]>{text}')


def _constant(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _splice(graph: ir.Graph, prefix: str, part: ir.Model, given: Mapping[str, ir.Value | NDArray[Any]]) -> Values:
    """Move `part` to the end of `graph`, with its inputs taken from `given` by name, and return its outputs."""
    outputs = {str(value.name): value for value in part.graph.outputs}
    inputs, weights = list(part.graph.inputs), list(part.graph.initializers.values())
    for collection in (part.graph.inputs, part.graph.outputs, part.graph.initializers):
        collection.clear()
    for number, node in enumerate(part.graph.all_nodes()):
        node.name = f"{prefix}/{node.name or number}"
        for value in node.outputs:
            _rename(value, prefix)
    for body in part.graph.subgraphs():
        for value in body.inputs:
            _rename(value, prefix)
    for value in weights:
        _rename(value, prefix)
        graph.register_initializer(value)
    for value in inputs:
        source = given[str(value.name)]
        if not isinstance(source, ir.Value):
            source = _constant(graph, f"{prefix}/{value.name}", source)
        value.replace_all_uses_with(source)
    nodes = list(part.graph)
    part.graph.remove(nodes)
    graph.extend(nodes)
    graph.opset_imports.update(part.opset_imports)
    return outputs


def _rename(value: ir.Value, prefix: str) -> None:
    """Its free axes too, as ONNX Runtime takes two of one name to be of one length."""
    if value.name:
        value.name = f"{prefix}/{value.name}"
    if value.shape is not None:
        value.shape = ir.Shape(
            [f"{prefix}/{side}" if isinstance(side, ir.SymbolicDim) and side.value else side for side in value.shape]
        )
