"""Reads the arithmetic of a graph, whichever way an exporter spelt it."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.graphs import get_constant, get_input, get_inputs, get_op, get_producer


def is_float(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def find_float_inputs(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in enumerate(node.inputs) if value and is_float(value)}


def get_only_user(value: ir.Value) -> ir.Node | None:
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def get_scalar(value: ir.Value | None) -> float | None:
    contents = get_constant(value)
    return float(contents.item()) if contents is not None and contents.size == 1 else None


def match_constant(value: ir.Value, op_type: str) -> tuple[ir.Value, Array] | None:
    """Find the variable and the constant of `op_type(variable, constant)`, or its mirror image."""
    pair = get_inputs(value)
    if get_op(value) != op_type or len(pair) != 2:
        return None
    for variable, other in (pair, pair[::-1]) if op_type in ("Add", "Mul", "Max") else (pair,):
        if (contents := get_constant(other)) is not None:
            return variable, contents
    return None


def match_scalar(value: ir.Value, op_type: str) -> tuple[ir.Value, float] | None:
    found = match_constant(value, op_type)
    return (found[0], float(found[1].item())) if found and found[1].size == 1 else None


def match_multiple(value: ir.Value) -> tuple[ir.Value, float] | None:
    """Find the variable and the factor of a multiplication or a division by one finite number."""
    found = match_scalar(value, "Mul") or match_scalar(value, "Div")
    if found is None or found[1] == 0 or not math.isfinite(found[1]):
        return None
    return found[0], found[1] if get_op(value) == "Mul" else 1 / found[1]


def match_floor(value: ir.Value) -> tuple[ir.Value, float] | None:
    """Find the variable and the bound of `max(variable, bound)`."""
    if (node := get_producer(value, *traits.CLIPPING)) is None:
        return match_scalar(value, "Max")
    low, high = get_input(node, 1), get_input(node, 2)
    floor = 0.0 if node.op_type == "Relu" else get_scalar(low)
    ceiling = math.inf if high is None else get_scalar(high)
    return None if floor is None or (ceiling or 0) < 1e38 else (get_inputs(value)[0], floor)


def look_behind(value: ir.Value, operators: Container[str]) -> ir.Value:
    """Find the tensor at the start of a chain of such operators, through their first inputs."""
    while get_op(value) in operators:
        value = get_inputs(value)[0]
    return value


def look_ahead(value: ir.Value, operators: Container[str]) -> list[ir.Value]:
    """List a tensor, and all that such operators make of it as their first input."""
    found = [value]
    for each in found:
        for user, index in each.uses():
            if index == 0 and get_op(user) in operators:
                found += user.outputs
    return found


def find_readers(value: ir.Value, through: Container[str] = traits.QUANTIZERS) -> list[ir.Node]:
    """Find the nodes that read a tensor, looking through some operators."""
    users = (user for each in look_ahead(value, through) for user in each.consumers())
    return [user for user in users if get_op(user) not in through]


def skip_reshapes(value: ir.Value) -> ir.Value:
    return look_behind(value, traits.RESHAPES)


def skip_factors(value: ir.Value) -> tuple[ir.Value, float]:
    """Find what `value` is a reshaped multiple of, and the factor."""
    value, gain = skip_reshapes(value), 1.0
    while multiple := match_multiple(value):
        value, gain = skip_reshapes(multiple[0]), gain * multiple[1]
    return value, gain


def match_square(value: ir.Value) -> ir.Value | None:
    inputs = get_inputs(value)
    is_product = get_op(value) == "Mul" and inputs[0] is inputs[1]
    if not is_product and not (get_op(value) == "Pow" and get_scalar(inputs[1]) == 2):
        return None
    return get_inputs(inputs[0])[0] if get_op(inputs[0]) == "Abs" else inputs[0]


class Reduction(NamedTuple):
    """A tensor and the axes, of known size, over which a statistic of it is taken."""

    data: ir.Value
    axes: tuple[int, ...]

    @property
    def sizes(self) -> list[int | None]:
        return _get_sizes(self.data)

    @property
    def length(self) -> int:
        return math.prod(self.sizes[axis] or 0 for axis in self.axes)

    def lines_up(self, statistic: ir.Value) -> bool:
        """Whether broadcasting gives each element of the data the statistic of its own group."""
        kept = [1 if axis in self.axes else size for axis, size in enumerate(self.sizes)]
        sizes = _get_sizes(statistic)
        return statistic.shape is not None and [1] * (len(kept) - len(sizes)) + sizes == kept


def _get_sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def match_reduction(value: ir.Value) -> Reduction | None:
    """Find what the Reduce node behind `value` reduces, if that is two or more floats at once."""
    node, (data, *given) = value.producer(), get_inputs(value)
    assert node is not None
    axes = get_constant(given[0]) if given else np.array(node.attributes.get_ints("axes", ()))
    if axes is None or not data.shape or not is_float(data):
        return None
    rank = len(data.shape)
    if axes.size == 0 and not node.attributes.get_int("noop_with_empty_axes", 0):
        axes = np.arange(rank)
    reduction = Reduction(data, tuple(sorted({int(axis) % rank for axis in axes.flat})))
    return reduction if reduction.length > 1 else None


def match_mean(value: ir.Value) -> tuple[Reduction, float] | None:
    """Find the mean that `value` is a multiple of, and the factor."""
    value, gain = skip_factors(value)
    reduction = match_reduction(value) if get_op(value) in ("ReduceMean", "ReduceSum") else None
    if reduction is None:
        return None
    return reduction, gain * (reduction.length if get_op(value) == "ReduceSum" else 1)


def find_centred_axes(node: ir.Node) -> tuple[int, ...]:
    """Find the axes over which a norm subtracts the mean; none for any other node."""
    rank = len(node.outputs[0].shape or ())
    if rank and get_op(node) == "LayerNormalization":
        return tuple(range(node.attributes.get_int("axis", -1) % rank, rank))
    return tuple(range(2, rank)) if get_op(node) == "InstanceNormalization" else ()
