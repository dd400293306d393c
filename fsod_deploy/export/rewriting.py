"""Changes to an exported graph that let ONNX Runtime do less between its large kernels."""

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


def rewrite(model: ir.Model) -> None:
    _FUSABLE_GELU.apply_to_model(model)
    if _SCALED_NORM.apply_to_model(model) + _stay_in_integers(model.graph):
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
