"""Changes to an exported graph that let ONNX Runtime do less between its large kernels."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern

from .precision.rounding_rules import round_early, stay_in_integers
from .precision.scaling_rules import spare_scaling

# ONNX Runtime makes one kernel of a GELU only if it is halved last, which is not the exporter's order.
_FUSABLE_GELU = pattern.RewriteRule(
    lambda op, x, half, scaled, one: op.Mul(x, op.Mul(half, op.Add(op.Erf(scaled), one))),
    lambda op, x, half, scaled, one: op.Mul(op.Mul(x, op.Add(op.Erf(scaled), one)), half),
)


def rewrite(model: ir.Model) -> None:
    _FUSABLE_GELU.apply_to_model(model)
    if spare_scaling(model) + stay_in_integers(model.graph) + round_early(model.graph):
        RemoveUnusedNodesPass()(model)
