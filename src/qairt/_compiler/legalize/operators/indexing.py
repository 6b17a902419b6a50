"""Operators that read or write at positions given by a tensor."""

import math

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_shape
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import RuleSet, Site, Tensor

INDEXING = RuleSet("rewrite-indexing")


@make_pass("check-indices", is_repair=False)
def require_indices_in_range(model: ir.Model, _: PassContext) -> None:
    """Refuse a constant index beyond its axis, which a repair or the NPU would wrap around."""
    for node in find_nodes(model, *traits.GATHERS, "ScatterElements", "ScatterND"):
        data, positions = get_inputs(node)[:2]
        shape, indices = get_shape(data), get_constant(positions)
        if not shape or indices is None or not indices.size:
            continue
        if node.op_type.endswith("ND"):
            first = node.attributes.get_int("batch_dims", 0)
            rows = indices.reshape(-1, indices.shape[-1])
        else:
            first, rows = node.attributes.get_int("axis", 0) % len(shape), indices.reshape(-1, 1)
        for axis, (size, column) in enumerate(zip(shape[first:], rows.T, strict=False), first):
            if (outside := column[(column < -size) | (column >= size)]).size:
                raise ArgumentError(
                    f"{node.op_type} {node.name!r}: index {outside[0]} is out of range for {size}, "
                    f"the size of axis {axis} of {data.name!r}. Expected {-size} to {size - 1}. "
                    f"Correct {positions.name!r}, or give the model the shapes it was made for."
                )


def _count_along(length: int, axis: int, rank: int) -> Array:
    """Count 0, 1, 2 ... along one axis, ready to broadcast."""
    return np.arange(length).reshape([length if i == axis else 1 for i in range(rank)])


def wrap_indices(op: Site, indices: Tensor, length: Array | int) -> Tensor:
    """Make indices that count from the end count from the start."""
    if (known := indices.constant) is not None:
        return indices.like(known % length) if (known < 0).any() else indices
    if indices.op_type in traits.RANKING:
        return indices
    return op.where(indices < 0, indices + length, indices)


@INDEXING.rule("ScatterElements", "written as ScatterND, which has reductions on the NPU")
def _reducing_scatter(op: Site, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    reduction = op.attribute("reduction", "none")
    if reduction not in ("add", "mul"):
        return None
    axis = op.attribute("axis", 0) % data.rank
    strides = [math.prod(data.shape[i + 1 :]) for i in range(data.rank)]
    others = sum(
        _count_along(n, i, data.rank) * strides[i] for i, n in enumerate(indices.shape) if i != axis
    )
    flat = wrap_indices(op, indices, data.shape[axis]) * strides[axis] + others
    inputs = data.reshape(-1), flat.reshape(-1, 1).cast(np.int64), updates.reshape(-1)
    return op("ScatterND", *inputs, reduction=reduction).reshape(*data.shape)


@INDEXING.rule(
    "GatherElements ScatterElements ScatterND",
    "negative indices are made to count from the start",
    fault="the NPU misreads negative indices of this operator",
)
def _remove_negatives(op: Site, data: Tensor, indices: Tensor, *updates: Tensor) -> Tensor | None:
    if op.op_type == "ScatterND":
        positive = wrap_indices(op, indices, np.array(data.shape[: indices.shape[-1]]))
    else:
        positive = wrap_indices(op, indices, data.shape[op.attribute("axis", 0)])
    return None if positive is indices else op.again(data, positive, *updates)


@INDEXING.rule("GatherND", "written as Gather of rows")
def _gather_nd(op: Site, data: Tensor, indices: Tensor) -> Tensor:
    batch_axes, depth = op.attribute("batch_dims", 0), indices.shape[-1]
    lengths = data.shape[batch_axes : batch_axes + depth]
    batch, rows = math.prod(data.shape[:batch_axes]), math.prod(lengths)
    tuples = wrap_indices(op, indices.reshape(batch, -1, depth), np.array(lengths))
    flat = tuples.pick(2, 0)
    for axis in range(1, depth):
        flat = flat * lengths[axis] + tuples.pick(2, axis)
    if batch > 1:
        flat = flat + rows * _count_along(batch, 0, 2)
    taken = data.reshape(batch * rows, -1).take(flat.reshape(-1))
    return taken.reshape(*indices.shape[:-1], *data.shape[batch_axes + depth :])


@INDEXING.rule(
    "OneHot", "written as a comparison", fault="the NPU's OneHot ignores negative indices"
)
def _one_hot(op: Site, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (classes,) = op.integers(depth)
    axis = op.attribute("axis", -1) % (indices.rank + 1)
    whole = indices.cast(np.int32) if indices.is_float else indices.cast(np.int64)
    positive = op.where(whole < 0, whole + classes, whole).unsqueeze(axis)
    off, on = values.split(0, 2)
    return op.where(positive.equals(_count_along(classes, axis, positive.rank)), on, off)


@INDEXING.rule("Trilu", "written as a mask")
def _trilu(op: Site, x: Tensor, diagonal: Tensor | None) -> Tensor:
    offset = op.integers(diagonal)[0] if diagonal else 0
    triangle = np.triu if op.attribute("upper", 1) else np.tril
    return op.where(op.constant(triangle(np.ones(x.shape[-2:], bool), offset)), x, 0)


@INDEXING.rule("EyeLike", "replaced with its constant result")
def _eye(op: Site, x: Tensor) -> Tensor:
    rows, columns = x.shape
    return op.outputs[0].like(np.eye(rows, columns, op.attribute("k", 0)))


@INDEXING.rule("ReverseSequence", "written as Gather")
def _reverse_sequence(op: Site, x: Tensor, lengths: Tensor) -> Tensor:
    time_axis = op.attribute("time_axis", 0)
    first, second = x.shape[:2]
    time = _count_along(x.shape[time_axis], time_axis, 2)
    lengths = lengths.unsqueeze(time_axis)
    source = op.where(lengths > time, lengths - (time + 1), time)
    if time_axis == 0:
        rows = source * second + _count_along(second, 1, 2)
    else:
        rows = source + _count_along(first, 0, 2) * second
    return x.reshape(first * second, -1).take(rows.reshape(-1)).reshape(*x.shape)


@INDEXING.rule("TensorScatter", "written as ScatterND")
def _tensor_scatter(op: Site, cache: Tensor, update: Tensor, starts: Tensor | None) -> Tensor:
    axis = op.attribute("axis", -2) % cache.rank
    batch, length = cache.shape[0], cache.shape[axis]
    lines = math.prod(cache.shape[:axis])
    first = starts.reshape(-1, 1, 1) if starts else op.constant(0, np.int64)
    positions = first + _count_along(update.shape[axis], 2, 3)
    if op.attribute("mode", "linear") == "circular":
        positions = op("Mod", positions, positions.like(length))
    rows = (positions + length * np.arange(lines).reshape(batch, -1, 1)).reshape(-1, 1)
    flat = cache.reshape(lines * length, -1)
    return op("ScatterND", flat, rows, update.reshape(rows.size, -1)).reshape(*cache.shape)
