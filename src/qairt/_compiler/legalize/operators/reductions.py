"""Operators that combine or rank the elements along an axis."""

import math

import numpy as np

from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

REDUCTIONS = RuleSet("rewrite-reductions")

# On longer axes the NPU's TopK misses values, and from 65536 its indices wrap around.
_LONGEST_TOP_K = 30_000
# The NPU's Log is wrong beyond fp16's range, so a sum of terms up to 1 stays below this.
_LARGEST_SUM = 2**15


def read_axes(op: Site, x: Tensor, axes: Tensor | None) -> list[int]:
    """Read the axes of a Reduce node, however its opset gives them."""
    given = op.integers(axes) if axes else op.attribute("axes", [])
    if given or op.attribute("noop_with_empty_axes", 0):
        return sorted({axis % x.rank for axis in given})
    return list(range(x.rank))


@REDUCTIONS.rule(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 ReduceLogSumExp",
    "removed, since it has no axes to reduce",
)
def _drop_idle(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    if read_axes(op, x, axes):
        return None
    return abs(x) if op.op_type == "ReduceL2" else x


@REDUCTIONS.rule("ReduceL2", "written as Abs, since each length is of one element")
def _take_magnitude(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    result = op.outputs[0]
    return abs(x).reshape(*result.shape) if result.size == x.size and not op.quantized else None


@REDUCTIONS.rule("ReduceProd", "computed by multiplying halves")
def _reduce_prod(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    if x.size == 0:
        return None
    result = x
    for axis in read_axes(op, x, axes):
        while (length := result.shape[axis]) > 1:
            half = length // 2
            parts = [result.slice(axis, 0, half) * result.slice(axis, half, 2 * half)]
            if length % 2:
                parts.append(result.slice(axis, length - 1, length))
            result = op.concat(parts, axis)
    return result.reshape(*op.outputs[0].shape)


def _log_sum_exp(op: Site, shifted: Tensor, axes: list[int]) -> Tensor:
    excess = max(1, math.prod(shifted.shape[axis] for axis in axes) / _LARGEST_SUM)
    return op("Log", (op("Exp", shifted) / excess).reduce("Sum", axes)) + math.log(excess)


@REDUCTIONS.rule(
    "ReduceLogSumExp",
    "computed around the largest element, so that Exp cannot overflow",
    fault="the NPU's ReduceLogSumExp fails to compile for most inputs",
)
def _reduce_log_sum_exp(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    if x.size == 0 or not x.is_float:
        return None
    chosen = read_axes(op, x, axes)
    largest = x.reduce("Max", chosen)
    return (largest + _log_sum_exp(op, x - largest, chosen)).reshape(*op.outputs[0].shape)


@REDUCTIONS.rule(
    "LogSoftmax",
    "computed from Exp and Log",
    fault="the NPU's LogSoftmax is off by about 64 when one class has all the probability",
)
def _log_softmax(op: Site, x: Tensor) -> Tensor | None:
    if op.quantized:
        return None
    axes = [op.attribute("axis", -1)]
    shifted = x - x.reduce("Max", axes)
    return shifted - _log_sum_exp(op, shifted, axes)


@REDUCTIONS.rule("Softmax", "written as ones, since it has one class")
def _fill_with_ones(op: Site, x: Tensor) -> Tensor | None:
    return x * 0 + 1 if x.shape[op.attribute("axis", -1)] == 1 and not op.quantized else None


@REDUCTIONS.rule("ArgMax ArgMin", "the last index is found as the first of the reversed axis")
def _search_backwards(op: Site, x: Tensor) -> Tensor | None:
    if not op.attribute("select_last_index", 0):
        return None
    axis: int = op.attribute("axis", 0)
    return x.shape[axis] - 1 - op.again(x.flip(axis), select_last_index=0)


@REDUCTIONS.rule("Hardmax", "computed from ArgMax")
def _hardmax(op: Site, x: Tensor) -> Tensor:
    lines = x.around(op.attribute("axis", -1))
    positions = np.arange(lines.shape[1])[:, None]
    return op("ArgMax", lines, axis=1).equals(positions).cast(x.dtype).reshape(*x.shape)


@REDUCTIONS.rule("CumSum", "written as a plain CumSum")
def _cumulative_sum(op: Site, x: Tensor, axis: Tensor) -> Tensor | None:
    if not op.attribute("exclusive", 0) and not op.attribute("reverse", 0):
        return None
    (index,) = op.integers(axis)
    return _orient(op, op("CumSum", _shift(op, _orient(op, x, index), index, 0), axis), index)


@REDUCTIONS.rule("CumProd", "computed by doubling strides")
def _cumulative_product(op: Site, x: Tensor, axis: Tensor) -> Tensor:
    (index,) = op.integers(axis)
    x, length, stride = _shift(op, _orient(op, x, index), index, 1), x.shape[index], 1
    while stride < length:
        later = x.slice(index, stride, length) * x.slice(index, 0, length - stride)
        x = op.concat([x.slice(index, 0, stride), later], index)
        stride *= 2
    return _orient(op, x, index)


def _orient(op: Site, x: Tensor, axis: int) -> Tensor:
    return x.flip(axis) if op.attribute("reverse", 0) else x


def _shift(op: Site, x: Tensor, axis: int, neutral: int) -> Tensor:
    if not op.attribute("exclusive", 0):
        return x
    before = [1] + [0] * (x.rank - 1 - axis % x.rank)
    return x.pad(before, [0] * len(before), neutral).slice(axis, 0, x.shape[axis])


@REDUCTIONS.rule(
    "TopK",
    "written so that equal values keep ONNX's order and long axes their indices",
    fault="the NPU's TopK puts equal values in reverse order, and is wrong on long axes",
)
def _top_k(op: Site, x: Tensor, count: Tensor) -> list[Tensor] | None:
    (k,) = op.integers(count)
    axis, largest = op.attribute("axis", -1) % x.rank, op.attribute("largest", 1)
    if largest and axis == x.rank - 1 and not op.wants(1) and x.shape[axis] <= _LONGEST_TOP_K:
        return None
    rows = x.move_axis(axis, -1)
    flat = rows.reshape(-1, rows.shape[-1])
    values, indices = _take_largest(op, flat if largest else -flat, k)
    results = (values if largest else -values), indices
    return [part.reshape(*rows.shape[:-1], k).move_axis(-1, axis) for part in results]


def _take_largest(op: Site, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    length = rows.shape[1]
    if length <= _LONGEST_TOP_K:
        values, from_end = op.add("TopK", [rows.flip(1), [k]], {"axis": 1}, outputs=2)
        return values, length - 1 - from_end
    if 2 * k > _LONGEST_TOP_K:
        raise Obstacle(
            f"it takes {k} of {length} elements, and the NPU's TopK is wrong on so long an axis",
            f"Take at most {_LONGEST_TOP_K // 2} elements.",
        )
    candidates, positions = [], []
    for start in range(0, length, _LONGEST_TOP_K):
        part = rows.slice(1, start, min(start + _LONGEST_TOP_K, length))
        values, indices = _take_largest(op, part, min(k, part.shape[1]))
        candidates.append(values)
        positions.append(indices + start)
    values, winners = _take_largest(op, op.concat(candidates, 1), k)
    return values, op("GatherElements", op.concat(positions, 1), winners, axis=1)
