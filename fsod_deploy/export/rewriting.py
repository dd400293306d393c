"""Changes to an exported graph that let ONNX Runtime do less between its large kernels."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern

# ONNX Runtime makes one kernel of a GELU only if it is halved last, which is not the exporter's order.
_FUSABLE_GELU = pattern.RewriteRule(
    lambda op, x, half, scaled, one: op.Mul(x, op.Mul(half, op.Add(op.Erf(scaled), one))),
    lambda op, x, half, scaled, one: op.Mul(op.Mul(x, op.Add(op.Erf(scaled), one)), half),
)
# An INT8 layer scales and shifts its input, which a norm before it can do in the same pass.
_SCALED_NORM = pattern.RewriteRule(
    lambda op, x, weight, bias, gain, shift, axis, epsilon: op.Add(
        op.Mul(op.LayerNormalization(x, weight, bias, axis=axis, epsilon=epsilon), gain), shift
    ),
    lambda op, x, weight, bias, gain, shift, axis, epsilon: op.LayerNormalization(
        x, op.Mul(weight, gain), op.Add(op.Mul(bias, gain), shift), axis=axis, epsilon=epsilon
    ),
    lambda context, weight, gain, shift, **_: all(
        each.const_value is not None and each.shape == weight.shape for each in (gain, shift)
    ),
    remove_nodes=False,  # several layers may read one norm
)


def _with_moved_weights(
    op: Any, x: ir.Value, perm: ir.Attr, flat: ir.Value, gain: ir.Value, shift: ir.Value, weight: ir.Value, **rest: Any
) -> Any:
    order = _order_of(x, perm, gain)
    gain, shift, weight = (
        op.initializer(ir.tensor(np.asarray(each.const_value)[order]), f"{each.name}.moved")
        for each in (gain, shift, weight)
    )
    return _fixed_linear(op, op.Reshape(x, flat), gain, shift, weight, **rest)


def _order_of(x: ir.Value, perm: ir.Attr, gain: ir.Value) -> Any:
    """Where `perm` puts each element of a row of `x`. None if it mixes rows, or they are not the layer's."""
    axes = np.array(perm.as_ints())
    first = int(np.argmax(axes != np.arange(len(axes))))
    sides: Any = x.shape and x.shape[first:]
    if not sides or not all(isinstance(side, int) for side in sides) or gain.shape != [math.prod(sides)]:
        return None
    return np.arange(math.prod(sides)).reshape(sides).transpose(axes[first:] - first).ravel().argsort()


def _fixed_linear(op: Any, rows: Any, gain: Any, shift: Any, weight: Any, one: Any, steps: Any, bias: Any) -> Any:
    integers = op.QuantizeLinear(op.Add(op.Mul(rows, gain), shift), one)
    return op.MatMulIntegerToFloat(integers, weight, one, steps, None, None, bias, _domain="com.microsoft")


# An INT8 layer can take a transposed input as it lies, with its weights in that order.
_UNMOVED_INPUTS = pattern.RewriteRule(
    lambda op, x, perm, flat, gain, shift, weight, one, steps, bias: _fixed_linear(
        op, op.Reshape(op.Transpose(x, perm=perm), flat), gain, shift, weight, one, steps, bias
    ),
    _with_moved_weights,
    lambda context, x, perm, gain, **_: _order_of(x, perm, gain) is not None,
)


def rewrite(model: ir.Model) -> None:
    _FUSABLE_GELU.apply_to_model(model)
    if _SCALED_NORM.apply_to_model(model) + _stay_in_integers(model.graph) + _UNMOVED_INPUTS.apply_to_model(model):
        RemoveUnusedNodesPass()(model)


def _stay_in_integers(graph: ir.Graph) -> int:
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
