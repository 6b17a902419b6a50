"""Fuses GELU and Softmax where they are spelt out in small operators.

Exporters write GELU in many orders, so it is recognized by what it computes: the elementwise
nodes around an Erf or a Tanh are evaluated on a grid of numbers, and compared with the function.
Quantizers between them are looked through: the NPU has a Gelu for integers, but no Erf.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.encodings import dequantized, dequantizer_of, quantizer_of
from qairt._graph.expressions import (
    Reduction,
    find_readers,
    floor_of,
    is_float,
    reduction_of,
    scalar_of,
    without_reshapes,
)
from qairt._graph.graphs import find_nodes, operands, operator_of
from qairt._graph.passes import Pass, PassContext
from qairt._graph.site import Site, find_site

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
    return operands(stored)[0] if operator_of(stored) == "QuantizeLinear" else stored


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
    if depth == 0 or operator_of(value) not in _ELEMENTWISE:
        return None
    arguments = [_on_grid(operand, variable, depth - 1) for operand in operands(value)]
    if any(argument is None for argument in arguments):
        return None
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[operator_of(value)](*arguments)


def _nearby(
    start: ir.Value, neighbours: Callable[[ir.Value], list[ir.Value]], steps: int
) -> Iterator[ir.Value]:
    level = [start]
    for _ in range(steps):
        elementwise = (
            value for value in map(_unrounded, level) if operator_of(value) in _ELEMENTWISE
        )
        level = list(dict.fromkeys(other for value in elementwise for other in neighbours(value)))
        yield from level


def _results(value: ir.Value) -> list[ir.Value]:
    return [reader.outputs[0] for reader in find_readers(value)]


def _gelu_around(curve: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    # Quantized constants are less exact.
    share = 1e-3 if quantizer_of(curve) else 0
    for variable in _nearby(curve, operands, _MOST_BEFORE):
        if _on_grid(curve, variable, _MOST_BEFORE) is None:
            continue
        for result in _nearby(curve, _results, _MOST_AFTER):
            values = _on_grid(result, variable, _MOST_BEFORE + _MOST_AFTER)
            is_gelu = values is not None and np.allclose(
                values, _GELU[operator_of(curve)], share, 2e-4
            )
            if is_gelu and result.shape == variable.shape:
                return variable, result
    return None


def _fuse_gelus(model: ir.Model, context: PassContext) -> bool:
    modified = False
    for node in find_nodes(model, *_GELU):
        if is_float(node.outputs[0]) and (found := _gelu_around(node.outputs[0])):
            op, form = find_site(model, found[1]), "none" if node.op_type == "Erf" else "tanh"
            op.replace([op.gelu(Tensor(op, found[0]), form)])
            context.report(node, "fused into one GELU")
            modified = True
    return modified


def _statistic(value: ir.Value, op_type: str) -> Reduction | None:
    """The reduction that `value` broadcasts back over its data."""
    inner = without_reshapes(value)
    if (floor := floor_of(inner)) and floor[1] == -math.inf:
        inner = without_reshapes(floor[0])
    over = reduction_of(inner) if operator_of(inner) == op_type else None
    return over if over and over.lines_up(value) else None


def _match_softmax(quotient: ir.Value) -> tuple[ir.Value, int] | None:
    """The scores and the axis, if a Div gives their Softmax."""
    powers, total = operands(quotient)
    over = _statistic(total, "ReduceSum") if operator_of(powers) == "Exp" else None
    if over is None or over.data is not powers or len(over.axes) != 1:
        return None
    scores = operands(powers)[0]
    if operator_of(scores) == "Sub":
        unshifted, shift = operands(scores)
        if _statistic(shift, "ReduceMax") == Reduction(unshifted, over.axes):
            scores = unshifted
    return scores, over.axes[0]


def _fuse_softmaxes(model: ir.Model, context: PassContext) -> bool:
    modified = False
    for node in find_nodes(model, "Div"):
        if found := _match_softmax(node.outputs[0]):
            op = Site(model, node)
            op.replace([op("Softmax", Tensor(op, found[0]), axis=found[1])])
            context.report(node, "fused into one Softmax, whose exponentials cannot overflow")
            modified = True
    return modified


# These are no rules, since they also run before quantizing, where a batch size may be open.
FUSE_GELU = Pass("fuse-gelu", _fuse_gelus)
FUSE_SOFTMAX = Pass("fuse-softmax", _fuse_softmaxes)
