"""Recognizes the root of a sum of squares: a norm, an RMS or a standard deviation."""

import math
from typing import NamedTuple

import onnx_ir as ir

from qairt._graph.expressions import (
    Reduction,
    get_scalar,
    match_floor,
    match_mean,
    match_reduction,
    match_scalar,
    match_square,
    skip_factors,
    skip_reshapes,
)
from qairt._graph.graphs import get_inputs, get_op

ROOTS = ("Pow", "ReduceL2", "Sqrt")
# A floor this low under a sum of squares only guards against zero, as adding it would.
NEGLIGIBLE_SQUARE = 1.01e-10


class Moment(NamedTuple):
    """A second moment, `gain * (mean(d²) + epsilon)`: d is the data, less its mean if `centred`."""

    over: Reduction
    centred: bool = False
    gain: float = 1.0
    epsilon: float = 0.0


def get_root_power(value: ir.Value) -> int | None:
    """Get the power of a root: 1 for a square root, -1 for the reciprocal of one."""
    if get_op(value) == "Pow":
        return {0.5: 1, -0.5: -1}.get(get_scalar(get_inputs(value)[1]) or 0)
    return 1 if get_op(value) in ("Sqrt", "ReduceL2") else None


def _match_exact_mean(value: ir.Value) -> Reduction | None:
    mean = match_mean(value)
    return mean[0] if mean and math.isclose(mean[1], 1, rel_tol=1e-6) else None


def match_centring(value: ir.Value) -> Reduction | None:
    """Find the reduction for which `value` is `data - mean(data)`."""
    if get_op(value) != "Sub":
        return None
    data, mean = get_inputs(value)
    over = _match_exact_mean(mean)
    return over if over and over.data is data and over.lines_up(mean) else None


def _make_moment(over: Reduction, gain: float) -> Moment:
    centring = match_centring(over.data)
    if centring and centring.axes == over.axes:
        return Moment(centring, True, gain)
    return Moment(over, False, gain)


def _match_moment(value: ir.Value) -> Moment | None:
    inner, gain = skip_factors(value)
    if get_op(inner) == "ReduceSumSquare":
        over = match_reduction(inner)
        return over and _make_moment(over, gain * over.length)
    if get_op(inner) == "Sub":
        return _match_variance(inner, gain)
    mean = match_mean(value)
    base = mean and match_square(mean[0].data)
    if mean is None or base is None or base.shape != mean[0].data.shape:
        return None
    return _make_moment(Reduction(base, mean[0].axes), mean[1])


def _match_variance(difference: ir.Value, gain: float) -> Moment | None:
    """Find the moment of a variance that is taken in one pass, as `mean(x²) - mean(x)²`."""
    first, second = get_inputs(difference)
    squares, mean = _match_moment(first), match_square(skip_reshapes(second))
    if squares is None or mean is None or first.shape != second.shape:
        return None
    if not math.isclose(squares.gain, 1, rel_tol=1e-6) or squares.centred:
        return None
    return Moment(squares.over, True, gain) if _match_exact_mean(mean) == squares.over else None


def _match_radicand(value: ir.Value) -> Moment | None:
    value, gain = skip_factors(value)
    guard = match_scalar(value, "Add")
    if guard is None and (floor := match_floor(value)) and floor[1] <= NEGLIGIBLE_SQUARE:
        guard = floor
    moment = _match_moment(value) if guard is None else _match_radicand(guard[0])
    added = guard[1] if guard else 0.0
    if moment is None or min(gain, moment.gain) <= 0 or added < 0:
        return None
    return moment._replace(gain=moment.gain * gain, epsilon=moment.epsilon + added / moment.gain)


def match_root(root: ir.Value) -> Moment | None:
    """Find the moment of which `root` is the square root, or the reciprocal of that."""
    if get_root_power(root) is None:
        return None
    if get_op(root) != "ReduceL2":
        return _match_radicand(get_inputs(root)[0])
    over = match_reduction(root)
    # Between DequantizeLinear and QuantizeLinear it is an integer operator.
    if over is None or get_op(over.data) == "DequantizeLinear":
        return None
    return _make_moment(over, over.length)
