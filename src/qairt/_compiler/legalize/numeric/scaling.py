"""Scales before a sum or a square instead of after it, where the pattern alone shows the need."""

import functools
import math

import onnx_ir as ir

from qairt._compiler.legalize.numeric.masks import applies_mask
from qairt._compiler.legalize.numeric.moments import ROOTS, get_root_power, match_root
from qairt._core.metrics import FP16_SMALLEST_NORMAL
from qairt._graph.expressions import (
    get_scalar,
    is_float,
    match_multiple,
    match_reduction,
    match_square,
    skip_reshapes,
)
from qairt._graph.graphs import get_inputs, get_op
from qairt._graph.rules import RuleSet, Site, Tensor

SCALE_ROOTS = RuleSet("scale-roots")
SCALE_SUMS = RuleSet("scale-sums")
SPLIT_FACTORS = RuleSet("split-factors")

# Data is scaled so that its largest element is this: squares stay under 256, and the mean of a
# million of them stays a normal number.
_SCALED_PEAK = 16.0
# The NPU divides rightly by numbers from 2**-13 to 2**13, and the unit is the peak over 16.
_SMALLEST_PEAK = 2.0**-9


def multiply_in_steps(x: Tensor, factor: float) -> Tensor:
    """Multiply by a factor, in as many steps as keep each constant a normal fp16 number."""
    if math.isclose(factor, 1, rel_tol=1e-6):
        return x
    while factor and not FP16_SMALLEST_NORMAL <= abs(factor) <= 2.0**15:
        step = 2.0**12 if abs(factor) > 1 else 2.0**-12
        x, factor = x * step, factor / step
    return x * factor


def _choose_unit(peak: Tensor, epsilon: float) -> Tensor:
    return peak.at_least(max(_SMALLEST_PEAK, math.sqrt(epsilon))) / _SCALED_PEAK


def _square(x: Tensor) -> Tensor:
    return x * x


def _take_root(total: Tensor, unit: Tensor, epsilon: float, gain: float = 1.0) -> Tensor:
    if epsilon:
        total += _square(math.sqrt(epsilon) / unit)
    return multiply_in_steps(total.builder("Sqrt", total), math.sqrt(gain)) * unit


def _match_hypot(root: ir.Value) -> tuple[list[ir.Value], float] | None:
    """Find the tensors and the constant of `sqrt(a² + b² + ... + constant)`, as in a magnitude."""
    sides, epsilon, terms = [], 0.0, get_inputs(root)[:1]
    while terms:
        term = terms.pop()
        if get_op(term) in ("Add", "Sum"):
            terms += get_inputs(term)
        elif (base := match_square(term)) is not None and base.shape == root.shape:
            sides.append(base)
        elif (number := get_scalar(term)) is not None and number >= 0:
            epsilon += number
        else:
            return None
    return (sides, epsilon) if len(sides) > 1 else None


@SCALE_ROOTS.rule(
    " ".join(ROOTS), "squares are taken relative to the largest element, so that they fit in fp16"
)
def _scale_root(op: Site, *_: Tensor | None) -> Tensor | None:
    root = op.node.outputs[0]
    power = get_root_power(root)
    if power is None or not is_float(root) or op.was_added_by(SCALE_ROOTS.name):
        return None
    if moment := match_root(root):
        x, axes = Tensor(op, moment.over.data), moment.over.axes
        x = x - x.reduce("Mean", axes) if moment.centred else x
        unit = _choose_unit(abs(x).reduce("Max", axes), moment.epsilon)
        mean = _square(x / unit).reduce("Mean", axes)
        y = _take_root(mean, unit, moment.epsilon, moment.gain).reshape(*op.outputs[0].shape)
    elif op.op_type != "ReduceL2" and (found := _match_hypot(root)):
        sides, epsilon = [Tensor(op, side) for side in found[0]], found[1]
        unit = _choose_unit(functools.reduce(Tensor.at_least, map(abs, sides)), epsilon)
        first, *others = (_square(side / unit) for side in sides)
        y = _take_root(sum(others, first), unit, epsilon)
    else:
        return None
    return y if power == 1 else op("Reciprocal", y)


@SCALE_SUMS.rule(
    "Div Mul", "a sum that is scaled down afterwards is taken as a mean, which cannot overflow"
)
def _scale_sum(op: Site, *_: Tensor) -> Tensor | None:
    multiple = match_multiple(op.node.outputs[0])
    if multiple is None or abs(multiple[1]) >= 1:
        return None
    total = skip_reshapes(multiple[0])
    over = match_reduction(total) if get_op(total) in ("ReduceSum", "ReduceSumSquare") else None
    if over is None:
        return None
    x = Tensor(op, over.data)
    mean = (x * x if get_op(total) == "ReduceSumSquare" else x).reduce("Mean", over.axes)
    return multiply_in_steps(mean.reshape(*op.outputs[0].shape), multiple[1] * over.length)


@SPLIT_FACTORS.rule("Div Mul", "a constant factor that fp16 cannot hold is applied in steps")
def _split_factor(op: Site, *_: Tensor) -> Tensor | None:
    result = op.node.outputs[0]
    multiple = match_multiple(result)
    if multiple is None or result.dtype != ir.DataType.FLOAT or multiple[0].shape != result.shape:
        return None
    # Beyond 2**40 no fp16 number has a product that fp16 can hold.
    if not 15 < abs(math.log2(abs(multiple[1]))) < 40 or applies_mask(result):
        return None
    return multiply_in_steps(Tensor(op, multiple[0]), multiple[1])
