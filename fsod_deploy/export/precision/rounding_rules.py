"""Changes to an INT8 graph that keep more of it in integers. Each function returns how many it made."""

from typing import Any

import numpy as np
import onnx_ir as ir

# These only move their first input's values. So does Concat, with all its inputs.
_MOVES = frozenset({"Reshape", "Transpose", "Gather", "Concat"})


def round_early(graph: ir.Graph) -> int:
    """A linear layer's inputs are rounded before they are moved about, so that a quarter of the bytes move."""
    products = [node for node in graph if node.op_type == "MatMulIntegerToFloat"]
    waiting, changed = list(dict.fromkeys(filter(None, (_source(node, "QuantizeLinear") for node in products)))), 0
    while waiting:
        rounding: Any = waiting.pop()
        floats, *settings = rounding.inputs
        before = floats.producer()
        if not before or len(floats.uses()) > 1 or floats.is_graph_output():
            continue
        if before.op_type in _MOVES:
            for index in range(len(before.inputs) if before.op_type == "Concat" else 1):
                waiting.append(ir.node("QuantizeLinear", [before.inputs[index], *settings]))
                graph.insert_before(before, waiting[-1])
                before.replace_input_with(index, waiting[-1].outputs[0])
            floats.dtype, integers = ir.DataType.UINT8, floats
        elif before.op_type == "Cast" and before.inputs[0].dtype == ir.DataType.UINT8 and _changes_nothing(*settings):
            integers = before.inputs[0]
        else:
            continue
        rounding.outputs[0].replace_all_uses_with(integers)
        graph.remove(rounding, safe=True)
        changed += 1
    return changed


def _changes_nothing(step: ir.Value, zero: ir.Value | None = None) -> bool:
    return zero is None and step.const_value is not None and np.asarray(step.const_value).item() == 1


def stay_in_integers(graph: ir.Graph) -> int:
    """Between integer convolutions. The range of a ReLU's output starts at zero, so rounding to it is that ReLU."""
    changed = 0
    for convolution in [node for node in graph if node.op_type == "QLinearConv"]:
        rounding = _source(convolution, "QuantizeLinear")
        relu = _source(rounding, "Relu")
        if not rounding or not relu:
            continue
        widening, integers = _source(relu, "DequantizeLinear"), rounding.outputs[0]
        before = _source(widening, "QLinearConv")
        if before and widening and all(len(node.outputs[0].uses()) == 1 for node in (before, widening, relu)):
            before.replace_input_with(6, rounding.inputs[1])  # the step and the zero point of its output
            before.replace_input_with(7, rounding.inputs[2])
            integers.replace_all_uses_with(before.outputs[0])
            changed += 1
        # A residual branch reads the rounded values too. ONNX Runtime then adds in integers.
        for user, index in [use for use in relu.outputs[0].uses() if use.node.op_type == "Add"]:
            rounded = ir.node("DequantizeLinear", [integers, *rounding.inputs[1:]])
            graph.insert_after(rounding, rounded)
            user.replace_input_with(index, rounded.outputs[0])
            changed += 1
    if changed:
        graph.sort()
    return changed


def _source(node: ir.Node | None, kind: str) -> ir.Node | None:
    """The node that gives its first input, if that is of this kind."""
    producer = node.inputs[0].producer() if node and node.inputs[0] else None
    return producer if producer and producer.op_type == kind else None
