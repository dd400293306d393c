"""Rewrite rules that spare an INT8 linear layer the passes that scale and arrange its input."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from .int8 import GROUP_ENDS


def _product(op: Any, integers: Any, weight: Any, one: Any, steps: Any, bias: Any) -> Any:
    return op.MatMulIntegerToFloat(integers, weight, one, steps, None, None, bias, _domain="com.microsoft")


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


def _with_scaled_values(op: Any, gain: ir.Value, shift: ir.Value, steps: ir.Value, bias: ir.Value, **rest: Any) -> Any:
    scaled = op.Mul(steps, gain), op.Add(op.Mul(bias, gain), shift)
    return _attended(op, *scaled, **rest)


def _attended(
    op: Any, steps: Any, bias: Any, x: Any, weight: Any, one: Any, q: Any, k: Any, rows: Any, flat: Any, **rest: Any
) -> Any:
    values = op.Reshape(_product(op, x, weight, one, steps, bias), rows)
    further = () if rest["sizes"] is None else (None, None, rest["sizes"])
    mixed = op.MultiHeadAttention(q, k, values, *further, num_heads=rest["heads"], _domain="com.microsoft")
    return op.Reshape(mixed, flat)


def _scaled_attention(
    op: Any, gain: Any, shift: Any, steps: Any, bias: Any, x: Any, weight: Any, one: Any, q: Any, k: Any, rows: Any
) -> Any:
    sizes, heads = pattern.Var("sizes", can_match_none=True), pattern.AttrVar("heads")
    mixed = _attended(op, steps, bias, x, weight, one, q, k, rows, pattern.Var("flat"), sizes=sizes, heads=heads)
    return op.Add(op.Mul(mixed, gain), shift)


# Attention takes means of its values, so the layer that makes those can do the next one's scaling.
_SCALED_VALUES = pattern.RewriteRule(
    _scaled_attention,
    _with_scaled_values,
    lambda context, gain, shift, steps, **_: all(
        each.const_value is not None and each.shape == steps.shape for each in (gain, shift)
    ),
)


def _with_moved_weights(op: Any, x: ir.Value, perm: ir.Attr, flat: ir.Value, weight: ir.Value, **rest: Any) -> Any:
    order = _order_of(x, perm, weight)

    def moved(each: ir.Value) -> Any:
        return op.initializer(ir.tensor(np.asarray(each.const_value)[order]), f"{each.name}.moved")

    rest |= {name: moved(rest[name]) for name in ("gain", "shift") if name in rest}
    layer: Any = _fixed_linear if "gain" in rest else _one_range_linear
    return layer(op, op.Reshape(x, flat), weight=moved(weight), **rest)


def _order_of(x: ir.Value, perm: ir.Attr, weight: Any) -> Any:
    """Where `perm` puts each element of a row of `x`. None if it mixes rows, or they are not the layer's."""
    axes = np.array(perm.as_ints())
    first = int(np.argmax(axes != np.arange(len(axes))))
    sides: Any = x.shape and x.shape[first:]
    if not sides or not all(isinstance(side, int) for side in sides) or weight.shape[0] != math.prod(sides):
        return None
    return np.arange(math.prod(sides)).reshape(sides).transpose(axes[first:] - first).ravel().argsort()


def _fixed_linear(op: Any, rows: Any, gain: Any, shift: Any, weight: Any, one: Any, steps: Any, bias: Any) -> Any:
    return _product(op, op.QuantizeLinear(op.Add(op.Mul(rows, gain), shift), one), weight, one, steps, bias)


def _one_range_linear(op: Any, rows: Any, step: Any, zero: Any, weight: Any, one: Any, steps: Any, bias: Any) -> Any:
    return _product(op, op.QuantizeLinear(rows, step, zero), weight, one, steps, bias)


# An INT8 layer can take a transposed input as it lies, with its weights in that order.
_UNMOVED_INPUTS = pattern.RewriteRuleSet(
    [
        pattern.RewriteRule(
            layer, _with_moved_weights, lambda context, x, perm, weight, **_: _order_of(x, perm, weight) is not None
        )
        for layer in (
            lambda op, x, perm, flat, gain, shift, weight, one, steps, bias: _fixed_linear(
                op, op.Reshape(op.Transpose(x, perm=perm), flat), gain, shift, weight, one, steps, bias
            ),
            lambda op, x, perm, flat, step, zero, weight, one, steps, bias: _one_range_linear(
                op, op.Reshape(op.Transpose(x, perm=perm), flat), step, zero, weight, one, steps, bias
            ),
        )
    ]
)


def _silu(op: Any, values: Any) -> Any:
    return op.Mul(values, op.Sigmoid(values))


def _groups(gain: ir.Value, shift: ir.Value) -> list[Any]:
    """The channels that share each range, if there are a few ranges and their shifts are zero points. Else none."""
    if gain.const_value is None or shift.const_value is None or gain.shape != shift.shape:
        return []
    ranges, owners = np.unique(
        [np.asarray(gain.const_value), np.asarray(shift.const_value)], axis=1, return_inverse=True
    )
    if len(ranges.T) > len(GROUP_ENDS) or not np.isin(ranges[1], range(256)).all():
        return []
    return [np.flatnonzero(owners == index) for index in range(len(ranges.T))]


def _mlp_by_groups(
    op: Any, x: Any, unit: Any, up: Any, up_steps: Any, up_bias: Any, gain: Any, shift: Any, down: Any, **rest: Any
) -> Any:
    groups, parts = _groups(gain, shift), []

    def constant(name: str, values: Any) -> Any:
        return op.initializer(ir.tensor(np.array(values, order="C")), f"{down.name}.{name}")

    for number, group in enumerate(groups):
        weight, steps, bias = (
            constant(f"{name}{number}", np.asarray(each.const_value)[..., group])
            for name, each in (("weight", up), ("steps", up_steps), ("bias", up_bias))
        )
        step = constant(f"step{number}", np.reciprocal(np.asarray(gain.const_value)[group[0]]))
        zero = constant(f"zero{number}", np.asarray(shift.const_value)[group[0]].astype(np.uint8))
        parts.append(op.QuantizeLinear(_silu(op, _product(op, x, weight, unit, steps, bias)), step, zero))
    moved = constant("grouped", np.asarray(down.const_value)[np.concatenate(groups)])
    return _product(op, op.Concat(*parts, axis=-1), moved, **rest)


# An MLP's neurons are computed a group at a time. Each is rounded as it is, while it is in the processor's cache.
_GROUPED_NEURONS = pattern.RewriteRule(
    lambda op, x, unit, up, up_steps, up_bias, gain, shift, down, one, steps, bias: _fixed_linear(
        op, _silu(op, _product(op, x, up, unit, up_steps, up_bias)), gain, shift, down, one, steps, bias
    ),
    _mlp_by_groups,
    lambda context, gain, shift, **_: bool(_groups(gain, shift)),
)


def spare_scaling(model: ir.Model) -> int:
    """How many changes it made."""
    every = _SCALED_NORM, _SCALED_VALUES, _UNMOVED_INPUTS, _GROUPED_NEURONS
    return sum(rules.apply_to_model(model) for rules in every)
