"""Scales before a sum or a square instead of after it, where the pattern alone shows the need."""

import functools
import math

import onnx_ir as ir

from qairt._compiler.legalize.numeric.masks import applies_mask
from qairt._compiler.legalize.numeric.spreads import Spread, root_power, spread_under
from qairt._graph.editing import Writer, node_pass, replace
from qairt._graph.expressions import (
    as_multiple,
    base_of_square,
    can_reshape_to,
    is_float,
    op_of,
    operands,
    reduction_of,
    scalar_of,
    without_reshapes,
)

# Data is scaled so that its largest element is this: squares stay under 256, and the mean of a
# million of them stays a normal number.
_SCALED_PEAK = 16.0
# The NPU divides rightly by numbers from 2**-13 to 2**13, and the unit is the peak over 16.
_SMALLEST_PEAK = 2.0**-9


def _unit(writer: Writer, peak: ir.Value, epsilon: float) -> ir.Value:
    least = max(_SMALLEST_PEAK, math.sqrt(epsilon))
    return writer.times(writer.add("Max", peak, least), 1 / _SCALED_PEAK)


def _square_in_units(writer: Writer, value: ir.Value | float, unit: ir.Value) -> ir.Value:
    shape = value.shape if isinstance(value, ir.Value) else unit.shape
    scaled = writer.add("Div", value, unit, shape=shape)
    return writer.add("Mul", scaled, scaled)


def _root(writer: Writer, total: ir.Value, unit: ir.Value, epsilon: float, gain: float) -> ir.Value:
    if epsilon:
        total = writer.add("Add", total, _square_in_units(writer, math.sqrt(epsilon), unit))
    return writer.add("Mul", writer.times(writer.add("Sqrt", total), math.sqrt(gain)), unit)


def _root_of_spread(writer: Writer, spread: Spread) -> ir.Value:
    data, axes = spread.over
    if spread.centred:
        data = writer.add("Sub", data, writer.reduce("ReduceMean", data, axes))
    unit = _unit(writer, writer.reduce("ReduceMax", writer.add("Abs", data), axes), spread.epsilon)
    mean = writer.reduce("ReduceMean", _square_in_units(writer, data, unit), axes)
    return _root(writer, mean, unit, spread.epsilon, spread.gain)


def _sides_under(root: ir.Value) -> tuple[list[ir.Value], float] | None:
    """The tensors and the constant of `sqrt(a² + b² + ... + constant)`, such as a magnitude."""
    sides, epsilon, terms = [], 0.0, operands(root)[:1]
    while terms:
        term = terms.pop()
        if op_of(term) in ("Add", "Sum"):
            terms += operands(term)
        elif (base := base_of_square(term)) is not None and base.shape == root.shape:
            sides.append(base)
        elif (number := scalar_of(term)) is not None and number >= 0:
            epsilon += number
        else:
            return None
    return (sides, epsilon) if len(sides) > 1 else None


def _root_of_sides(writer: Writer, sides: list[ir.Value], epsilon: float) -> ir.Value:
    sizes = [writer.add("Abs", side) for side in sides]
    unit = _unit(writer, functools.reduce(functools.partial(writer.add, "Max"), sizes), epsilon)
    squares = [_square_in_units(writer, side, unit) for side in sides]
    total = functools.reduce(functools.partial(writer.add, "Add"), squares)
    return _root(writer, total, unit, epsilon, 1.0)


def _scale_root(node: ir.Node) -> str | None:
    root = node.outputs[0]
    power = root_power(root)
    if power is None or not is_float(root) or not can_reshape_to(root):
        return None
    writer = Writer(node)
    if spread := spread_under(root):
        scaled = writer.reshape(_root_of_spread(writer, spread), list(root.shape or ()))
    elif node.op_type != "ReduceL2" and (sides := _sides_under(root)):
        scaled = _root_of_sides(writer, *sides)
    else:
        return None
    replace(root, scaled if power == 1 else writer.add("Reciprocal", scaled))
    return "squares are taken relative to the largest element, so that they fit in fp16"


def _scale_sum(node: ir.Node) -> str | None:
    result = node.outputs[0]
    multiple = as_multiple(result)
    if multiple is None or abs(multiple[1]) >= 1 or not can_reshape_to(result):
        return None
    total = without_reshapes(multiple[0])
    if op_of(total) not in ("ReduceSum", "ReduceSumSquare") or not (over := reduction_of(total)):
        return None
    writer, terms = Writer(node), over.data
    if op_of(total) == "ReduceSumSquare":
        terms = writer.add("Mul", terms, terms)
    mean = writer.reshape(writer.reduce("ReduceMean", terms, over.axes), list(result.shape or ()))
    replace(result, writer.times(mean, multiple[1] * over.length))
    return "a sum that is scaled down afterwards is taken as a mean, which cannot overflow"


def _split_factor(node: ir.Node) -> str | None:
    result = node.outputs[0]
    multiple = as_multiple(result)
    if multiple is None or result.dtype != ir.DataType.FLOAT or multiple[0].shape != result.shape:
        return None
    # Beyond 2**40 no fp16 number has a product that fp16 can hold.
    if not 15 < abs(math.log2(abs(multiple[1]))) < 40 or applies_mask(result):
        return None
    replace(result, Writer(node).times(*multiple))
    return "a constant factor that fp16 cannot hold is applied in steps"


SCALE_ROOTS = node_pass("scale-roots", _scale_root)
SCALE_SUMS = node_pass("scale-sums", _scale_sum)
SPLIT_FACTORS = node_pass("split-factors", _split_factor)
