"""Fuses GELU and Softmax where they are spelt out in small operators.

Exporters write GELU in many orders, so it is recognized by what it computes: the elementwise
nodes around an Erf or a Tanh are evaluated on a grid of numbers, and compared with the function.
Quantizers between them are looked through: the NPU has a Gelu for integers, but no Erf.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.editing import Writer, node_pass, replace
from qairt._graph.encodings import dequantized, dequantizer_of, quantizer_of
from qairt._graph.expressions import (
    Reduction,
    floor_of,
    is_float,
    op_of,
    operands,
    reduction_of,
    scalar_of,
    without_reshapes,
)
from qairt._graph.graphs import MICROSOFT, operator_of

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}
_GRID = np.concatenate([np.linspace(-5, 5, 40), [-30.0, 30.0]])
_GELU = {
    "Erf": _GRID / 2 * (1 + _ELEMENTWISE["Erf"](_GRID / math.sqrt(2))),
    "Tanh": _GRID / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3))),
}
# The longest spelling has five nodes before its Tanh and three after it.
_MOST_BEFORE, _MOST_AFTER = 6, 3


def _unrounded(value: ir.Value) -> ir.Value:
    """The value before a pair of QuantizeLinear and DequantizeLinear, or its stored integers."""
    if dequantizer_of(value) is None:
        return value
    stored = operands(value)[0]
    return operands(stored)[0] if op_of(stored) == "QuantizeLinear" else stored


def _number(value: ir.Value) -> float | None:
    number = scalar_of(_unrounded(value))
    contents = None if number is None else dequantized(value)
    return number if contents is None else float(contents.item())


def _on_grid(value: ir.Value, variable: ir.Value, depth: int) -> Array | None:
    """`value` as a function of `variable`; None if it depends on any other tensor."""
    if (number := _number(value)) is not None:
        return np.array(number)
    value = _unrounded(value)
    if value is _unrounded(variable):
        return _GRID
    if depth == 0 or op_of(value) not in _ELEMENTWISE:
        return None
    arguments = [_on_grid(operand, variable, depth - 1) for operand in operands(value)]
    if any(argument is None for argument in arguments):
        return None
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[op_of(value)](*arguments)


def _nearby(
    start: ir.Value, neighbours: Callable[[ir.Value], list[ir.Value]], steps: int
) -> Iterator[ir.Value]:
    level = [start]
    for _ in range(steps):
        elementwise = (value for value in map(_unrounded, level) if op_of(value) in _ELEMENTWISE)
        level = list(dict.fromkeys(other for value in elementwise for other in neighbours(value)))
        yield from level


def _results(value: ir.Value) -> list[ir.Value]:
    results: list[ir.Value] = []
    for user in value.consumers():
        rounds = operator_of(user) in traits.QUANTIZERS
        results += _results(user.outputs[0]) if rounds else user.outputs[:1]
    return results


def _gelu_around(curve: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    # Quantized constants are less exact.
    share = 1e-3 if quantizer_of(curve) else 0
    for variable in _nearby(curve, operands, _MOST_BEFORE):
        if _on_grid(curve, variable, _MOST_BEFORE) is None:
            continue
        for result in _nearby(curve, _results, _MOST_AFTER):
            values = _on_grid(result, variable, _MOST_BEFORE + _MOST_AFTER)
            is_gelu = values is not None and np.allclose(values, _GELU[op_of(curve)], share, 2e-4)
            if is_gelu and result.shape == variable.shape:
                return variable, result
    return None


def _fuse_gelu(node: ir.Node) -> str | None:
    if operator_of(node) not in _GELU or not is_float(node.outputs[0]):
        return None
    found = _gelu_around(node.outputs[0])
    if found is None:
        return None
    variable, result = found
    writer = Writer(result.producer() or node)
    if writer.opset >= 20:
        fused = writer.add(
            "Gelu", variable, approximate="none" if operator_of(node) == "Erf" else "tanh"
        )
    else:
        # The NPU has one kernel for both forms, which differ by less than 0.0005.
        fused = writer.add("Gelu", variable, domain=MICROSOFT)
    replace(result, fused)
    return "fused into one GELU"


def _statistic(value: ir.Value, op_type: str) -> Reduction | None:
    """The reduction that `value` broadcasts back over its data."""
    inner = without_reshapes(value)
    if (floor := floor_of(inner)) and floor[1] == -math.inf:
        inner = without_reshapes(floor[0])
    over = reduction_of(inner) if op_of(inner) == op_type else None
    return over if over and over.lines_up(value) else None


def _fuse_softmax(node: ir.Node) -> str | None:
    result = node.outputs[0]
    if operator_of(node) != "Div" or op_of(operands(result)[0]) != "Exp":
        return None
    powers, total = operands(result)
    over = _statistic(total, "ReduceSum")
    if over is None or over.data is not powers or len(over.axes) != 1:
        return None
    writer, logits, (axis,) = Writer(node), operands(powers)[0], over.axes
    # Before opset 13 Softmax also covers every axis after its own.
    if writer.opset < 13 and axis != len(over.sizes) - 1:
        return None
    if op_of(logits) == "Sub":
        unshifted, shift = operands(logits)
        if _statistic(shift, "ReduceMax") == Reduction(unshifted, over.axes):
            logits = unshifted
    replace(result, writer.add("Softmax", logits, axis=axis))
    return "fused into one Softmax, whose exponentials cannot overflow"


FUSE_GELU = node_pass("fuse-gelu", _fuse_gelu)
FUSE_SOFTMAX = node_pass("fuse-softmax", _fuse_softmax)
