"""Longer formulas, for nodes whose kernels are too coarse for what the samples ask of them.

The NPU's curves are right to a fixed absolute error, which a small result may not bear. Each
formula is right for any input, and leaves the magnitudes to operators that can be rescaled.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric.extents import BY_SIGN, Extent, Measurements
from qairt._compiler.legalize.operators.angles import reduce_angle
from qairt._compiler.legalize.operators.elementwise import spell_out_prelu
from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX
from qairt._graph.builder import Tensor
from qairt._graph.expressions import find_centred_axes, get_scalar
from qairt._graph.graphs import get_constant, get_inputs, get_op, get_shape
from qairt._graph.passes import PassContext
from qairt._graph.site import Site

# A kernel's error may be up to this many bits under what is needed of its result.
_MIN_BITS = 7
# Up to this magnitude, the first two terms of each series here are right to 11 bits.
_NEAR_ZERO = 2.0**-5
# As powers of two: the angle from which Sin and Cos fall under 50 dB, and the largest weight that
# InstanceNormalization can divide by a small deviation.
_LARGEST_ANGLE, _LARGEST_WEIGHT = 3, 7
# From here on, every fp16 number is whole.
_WHOLE_FROM = 1024

_Formula = Callable[..., Tensor]


def _bypass_near_zero(op: Site, x: Tensor) -> Tensor:
    return op.where(abs(x) < _NEAR_ZERO, x, op.again(x))


def _exponential_unit(op: Site, x: Tensor) -> Tensor:
    is_scaled = op.op_type == "Selu"
    alpha = op.attribute("alpha", 1.6732632 if is_scaled else 1.0)
    gain = op.attribute("gamma", 1.050701) if is_scaled else 1.0
    near = x.clip(-_NEAR_ZERO, 0)
    series = op("Relu", x) + near * (alpha + near * (alpha / 2))
    return op.where(x > -_NEAR_ZERO, series * gain, op.again(x.at_most(0)))


def _sigmoid(op: Site, x: Tensor) -> Tensor:
    return op("Exp", x.at_most(0)) * op("Sigmoid", abs(x))


def _gelu(op: Site, x: Tensor) -> Tensor:
    near = x.clip(-8, 8)
    s = near * near / 16
    if op.attribute("approximate", "none") == "tanh":
        return x * _sigmoid(op, near * (1.5957691 + s * 1.141677))
    # A least-squares fit of the normal distribution's logit. The tail is within 1% down to -6.
    return x * _sigmoid(op, near * (1.594716 + s * (1.202124 + s * (s * 0.032168 - 0.238647))))


def _hard_swish(op: Site, x: Tensor) -> Tensor:
    # The compiler would know the usual formula, and fuse it again.
    near = abs(x).at_most(3)
    return op("Relu", x) - near * ((3 - near) / 6)


def _round_any_size(op: Site, x: Tensor) -> Tensor:
    rounded = op.again(x)
    # A comparison works in any units, while the node itself takes a tiny number for zero.
    if op.op_type == "Floor":
        rounded = op.where(x < 0, rounded.at_most(-1), rounded)
    elif op.op_type == "Ceil":
        rounded = op.where(x > 0, rounded.at_least(1), rounded)
    return op.where(abs(x) < _WHOLE_FROM, rounded, x)


def _softmax(op: Site, x: Tensor) -> Tensor:
    axes = [op.attribute("axis", -1)]
    powers = op("Exp", x - x.reduce("Max", axes))
    return powers / powers.reduce("Sum", axes)


def _subtract_largest(op: Site, x: Tensor) -> Tensor:
    return op.again(x - x.reduce("Max", [op.attribute("axis", -1)]))


def _centre_first(formula: _Formula) -> _Formula:
    def centre_and_apply(op: Site, x: Tensor, *weights: Tensor) -> Tensor:
        return formula(op, x - x.reduce("Mean", find_centred_axes(op.node)), *weights)

    return centre_and_apply


def _find_step_from_one(value: ir.Value) -> tuple[ir.Value, int] | None:
    """Find the tensor and the sign of `1 + u` or `1 - u`."""
    terms = get_inputs(value) if get_op(value) in ("Add", "Sub") else []
    if terms and get_scalar(terms[0]) == 1:
        return terms[1], 1 if get_op(value) == "Add" else -1
    return (terms[0], 1) if get_op(value) == "Add" and get_scalar(terms[1]) == 1 else None


def _expand_log(op: Site, x: Tensor) -> Tensor:
    found = _find_step_from_one(x.value)
    assert found is not None
    step = Tensor(op, found[0]) * found[1]
    near = step.clip(-_NEAR_ZERO, _NEAR_ZERO)
    return op.where(abs(step) < _NEAR_ZERO, near * (1 - near / 2), op.again(x))


def _align_channels(weights: Tensor, x: Tensor) -> Tensor:
    return weights.reshape(-1, *[1] * (x.rank - 2))


def _norm(op: Site, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    unit = op.again(x, x.like(np.ones(gain.shape)), bias and x.like(np.zeros(bias.shape)))
    if op.op_type == "InstanceNormalization":
        gain, bias = _align_channels(gain, x), bias and _align_channels(bias, x)
    return unit * gain + (bias or 0)


def _batch_norm(op: Site, x: Tensor, *weights: Tensor) -> Tensor:
    gain, bias, mean, variance = (op.known(_align_channels(each, x)) for each in weights)
    factor = x.like(gain / np.sqrt(variance + op.attribute("epsilon", 1e-5)))
    return (x + x.like(-mean)) * factor + x.like(bias)


class _Kernel(NamedTuple):
    """One of the NPU's curves, with the formula that does better."""

    error: float
    """The absolute error of a small result, as a power of two."""
    formula: _Formula


_KERNELS = {
    "Atan": _Kernel(-13, _bypass_near_zero),
    "Elu": _Kernel(-12, _exponential_unit),
    "Gelu": _Kernel(-10, _gelu),
    "HardSwish": _Kernel(-13, _hard_swish),
    "Log": _Kernel(-11, _expand_log),
    "Selu": _Kernel(-12, _exponential_unit),
    "Sigmoid": _Kernel(-11, _sigmoid),
    "Sin": _Kernel(-13, _bypass_near_zero),
    "Softmax": _Kernel(-20, _softmax),
    "Tanh": _Kernel(-22, _bypass_near_zero),
}
# These follow a large input, but cannot take it in other units.
_UNBOUNDED: dict[str, _Formula] = {
    **dict.fromkeys(traits.ROUNDING, _round_any_size),
    **{operator: _KERNELS[operator].formula for operator in ("Elu", "Gelu", "HardSwish", "Selu")},
}
_WITH_WEIGHTS: dict[str, _Formula] = {
    "BatchNormalization": _batch_norm,
    "PRelu": spell_out_prelu,
    **dict.fromkeys(traits.NORMS, _norm),
}


def refine(model: ir.Model, context: PassContext, measured: Measurements) -> bool:
    """Rewrite the nodes that need it. Returns whether any did, which voids the measurements."""
    chosen = [(node, choice) for node in model.graph if (choice := _choose(node, measured))]
    for node, (formula, description) in chosen:
        site = Site(model, node)
        result = formula(site, *site.inputs)
        context.report(node, description)
        site.replace([result])
    return bool(chosen)


def _choose(node: ir.Node, measured: Measurements) -> tuple[_Formula, str] | None:
    extents = measured.extents
    operator, inputs = get_op(node), get_inputs(node)
    is_known = (v in extents and get_shape(v) is not None for v in (*inputs, *node.outputs))
    if len(node.outputs) > 1 or not all(is_known):
        return None
    if operator in ("Cos", "Sin") and extents[inputs[0]].high > _LARGEST_ANGLE:
        return reduce_angle, "whole turns are taken from its angle, which the samples make large"
    if operator == "Softmax" and _overflows(inputs[0], measured):
        return _subtract_largest, "its largest score is subtracted first, to fit in fp16"
    if operator in _UNBOUNDED and Extent(high=extents[node.outputs[0]].high).find_shift():
        return _UNBOUNDED[operator], "its large results are passed around it, to be rescaled"
    if operator in ("Ceil", "Floor") and extents[inputs[0]].find_shift() < 0:
        return _round_any_size, "the sign of its input is taken apart, to be rescaled"
    if operator in _KERNELS and _is_too_coarse(node, extents[node.outputs[0]]):
        return _KERNELS[operator].formula, "computed more finely, since its result is small"
    is_off_centre = node in measured.off_centre
    if operator in _WITH_WEIGHTS and _has_unfit_weights(node, extents):
        formula = _WITH_WEIGHTS[operator]
        description = "its weights are applied apart, so that they can be rescaled"
        return _centre_first(formula) if is_off_centre else formula, description
    if is_off_centre:
        return _centre_first(Site.again), "its mean is subtracted first, since it dwarfs the rest"
    return None


def _overflows(value: ir.Value, measured: Measurements) -> bool:
    return value not in measured.masked and measured.extents[value].high > math.log2(FP16_MAX)


def _is_too_coarse(node: ir.Node, result: Extent) -> bool:
    if node.op_type == "Log" and not _find_step_from_one(get_inputs(node)[0]):
        return False
    # These miss zero by a little, which turns a sign.
    readers = map(get_op, node.outputs[0].consumers())
    if node.op_type in ("Atan", "Elu", "Selu") and not BY_SIGN.isdisjoint(readers):
        return True
    # A result of zeros shows any error.
    return result == Extent() or result.low < _KERNELS[node.op_type].error + _MIN_BITS


def _has_unfit_weights(node: ir.Node, extents: Mapping[ir.Value, Extent]) -> bool:
    data, gain, *others = get_inputs(node)
    if node.op_type == "InstanceNormalization" and extents[gain].high > _LARGEST_WEIGHT:
        return True
    involved = [gain] if node.op_type == "PRelu" else [gain, node.outputs[0]]
    if node.op_type == "BatchNormalization":
        if any(get_constant(value) is None for value in (gain, *others)):
            return False
        involved += [data, *others]
    return any(extents[value].find_shift() for value in involved)
