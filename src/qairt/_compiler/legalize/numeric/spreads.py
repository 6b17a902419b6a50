"""Recognizes the root of a sum of squares: a norm, an RMS or a standard deviation."""

import math
from typing import NamedTuple

import onnx_ir as ir

from qairt._graph.expressions import (
    Reduction,
    base_of_square,
    floor_of,
    mean_of,
    reduction_of,
    scalar_of,
    with_scalar,
    without_factors,
    without_reshapes,
)
from qairt._graph.graphs import operands, operator_of

ROOTS = ("Pow", "ReduceL2", "Sqrt")
# A floor this low under a sum of squares only guards against zero, as adding it would.
NEGLIGIBLE_SQUARE = 1.01e-10


class Spread(NamedTuple):
    """`gain * (mean(d²) + epsilon)`, where d is the data, less its mean if `centred`."""

    over: Reduction
    centred: bool = False
    gain: float = 1.0
    epsilon: float = 0.0


def root_power(value: ir.Value) -> int | None:
    """1 for a square root, -1 for the reciprocal of one."""
    if operator_of(value) == "Pow":
        return {0.5: 1, -0.5: -1}.get(scalar_of(operands(value)[1]) or 0)
    return 1 if operator_of(value) in ("Sqrt", "ReduceL2") else None


def _exact_mean(value: ir.Value) -> Reduction | None:
    mean = mean_of(value)
    return mean[0] if mean and math.isclose(mean[1], 1, rel_tol=1e-6) else None


def centring_of(value: ir.Value) -> Reduction | None:
    """The reduction for which `value` is `data - mean(data)`."""
    if operator_of(value) != "Sub":
        return None
    data, mean = operands(value)
    over = _exact_mean(mean)
    return over if over and over.data is data and over.lines_up(mean) else None


def _of_squares(over: Reduction, gain: float) -> Spread:
    centring = centring_of(over.data)
    if centring and centring.axes == over.axes:
        return Spread(centring, True, gain)
    return Spread(over, False, gain)


def _second_moment(value: ir.Value) -> Spread | None:
    inner, gain = without_factors(value)
    if operator_of(inner) == "ReduceSumSquare":
        over = reduction_of(inner)
        return over and _of_squares(over, gain * over.length)
    if operator_of(inner) == "Sub":
        return _variance_in_one_pass(inner, gain)
    mean = mean_of(value)
    base = mean and base_of_square(mean[0].data)
    if mean is None or base is None or base.shape != mean[0].data.shape:
        return None
    return _of_squares(Reduction(base, mean[0].axes), mean[1])


def _variance_in_one_pass(difference: ir.Value, gain: float) -> Spread | None:
    """`mean(x²) - mean(x)²`."""
    first, second = operands(difference)
    squares, mean = _second_moment(first), base_of_square(without_reshapes(second))
    if squares is None or mean is None or first.shape != second.shape:
        return None
    if not math.isclose(squares.gain, 1, rel_tol=1e-6) or squares.centred:
        return None
    return Spread(squares.over, True, gain) if _exact_mean(mean) == squares.over else None


def _radicand(value: ir.Value) -> Spread | None:
    value, gain = without_factors(value)
    guard = with_scalar(value, "Add")
    if guard is None and (floor := floor_of(value)) and floor[1] <= NEGLIGIBLE_SQUARE:
        guard = floor
    spread = _second_moment(value) if guard is None else _radicand(guard[0])
    added = guard[1] if guard else 0.0
    if spread is None or min(gain, spread.gain) <= 0 or added < 0:
        return None
    return spread._replace(gain=spread.gain * gain, epsilon=spread.epsilon + added / spread.gain)


def spread_under(root: ir.Value) -> Spread | None:
    """The spread of which `root` is the square root, or the reciprocal of that."""
    if root_power(root) is None:
        return None
    if operator_of(root) != "ReduceL2":
        return _radicand(operands(root)[0])
    over = reduction_of(root)
    # Between DequantizeLinear and QuantizeLinear it is an integer operator.
    if over is None or operator_of(over.data) == "DequantizeLinear":
        return None
    return _of_squares(over, over.length)
