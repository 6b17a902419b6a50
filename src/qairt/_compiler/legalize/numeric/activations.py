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
from qairt._graph.encodings import dequantize, get_dequantizer, get_quantizer
from qairt._graph.expressions import (
    Reduction,
    find_readers,
    get_scalar,
    is_float,
    match_floor,
    match_reduction,
    skip_reshapes,
)
from qairt._graph.graphs import find_nodes, get_inputs, get_op
from qairt._graph.passes import PassContext, make_pass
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
_MAX_BEFORE, _MAX_AFTER = 6, 3


def _skip_rounding(value: ir.Value) -> ir.Value:
    """Find the value before a QuantizeLinear and DequantizeLinear, or its stored integers."""
    if get_dequantizer(value) is None:
        return value
    stored = get_inputs(value)[0]
    return get_inputs(stored)[0] if get_op(stored) == "QuantizeLinear" else stored


def _get_number(value: ir.Value) -> float | None:
    number = get_scalar(_skip_rounding(value))
    contents = None if number is None else dequantize(value)
    return number if contents is None else float(contents.item())


def _evaluate(value: ir.Value, variable: ir.Value, depth: int) -> Array | None:
    """Evaluate `value` on the grid, as a function of `variable`; None if it needs other tensors."""
    if (number := _get_number(value)) is not None:
        return np.array(number)
    value = _skip_rounding(value)
    if value is _skip_rounding(variable):
        return _GRID
    if depth == 0 or get_op(value) not in _ELEMENTWISE:
        return None
    arguments = [_evaluate(operand, variable, depth - 1) for operand in get_inputs(value)]
    if any(argument is None for argument in arguments):
        return None
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[get_op(value)](*arguments)


def _list_nearby(
    start: ir.Value, neighbours: Callable[[ir.Value], list[ir.Value]], steps: int
) -> Iterator[ir.Value]:
    level = [start]
    for _ in range(steps):
        elementwise = [x for x in map(_skip_rounding, level) if get_op(x) in _ELEMENTWISE]
        level = list(dict.fromkeys(other for value in elementwise for other in neighbours(value)))
        yield from level


def _match_gelu(curve: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    # Quantized constants are less exact.
    share = 1e-3 if get_quantizer(curve) else 0
    for variable in _list_nearby(curve, get_inputs, _MAX_BEFORE):
        if _evaluate(curve, variable, _MAX_BEFORE) is None:
            continue
        after = _list_nearby(curve, lambda v: [n.outputs[0] for n in find_readers(v)], _MAX_AFTER)
        for result in after:
            values = _evaluate(result, variable, _MAX_BEFORE + _MAX_AFTER)
            is_gelu = values is not None and np.allclose(values, _GELU[get_op(curve)], share, 2e-4)
            if is_gelu and result.shape == variable.shape:
                return variable, result
    return None


# The fusions are no rules: they also run before quantizing, where a batch size may be open.
@make_pass("fuse-gelu")
def fuse_gelus(model: ir.Model, context: PassContext) -> None:
    for node in find_nodes(model, *_GELU):
        if is_float(node.outputs[0]) and (found := _match_gelu(node.outputs[0])):
            op, form = find_site(model, found[1]), "none" if node.op_type == "Erf" else "tanh"
            op.replace([op.gelu(Tensor(op, found[0]), form)])
            context.report(node, "fused into one GELU")


def _match_statistic(value: ir.Value, op_type: str) -> Reduction | None:
    """Find the reduction that `value` broadcasts back over its data."""
    inner = skip_reshapes(value)
    if (floor := match_floor(inner)) and floor[1] == -math.inf:
        inner = skip_reshapes(floor[0])
    over = match_reduction(inner) if get_op(inner) == op_type else None
    return over if over and over.lines_up(value) else None


def _match_softmax(quotient: ir.Value) -> tuple[ir.Value, int] | None:
    """Find the scores and the axis, if a Div gives their Softmax."""
    powers, total = get_inputs(quotient)
    over = _match_statistic(total, "ReduceSum") if get_op(powers) == "Exp" else None
    if over is None or over.data is not powers or len(over.axes) != 1:
        return None
    scores = get_inputs(powers)[0]
    if get_op(scores) == "Sub":
        unshifted, shift = get_inputs(scores)
        if _match_statistic(shift, "ReduceMax") == Reduction(unshifted, over.axes):
            scores = unshifted
    return scores, over.axes[0]


@make_pass("fuse-softmax")
def fuse_softmaxes(model: ir.Model, context: PassContext) -> None:
    for node in find_nodes(model, "Div"):
        if found := _match_softmax(node.outputs[0]):
            op = Site(model, node)
            op.replace([op("Softmax", Tensor(op, found[0]), axis=found[1])])
            context.report(node, "fused into one Softmax, whose exponentials cannot overflow")
