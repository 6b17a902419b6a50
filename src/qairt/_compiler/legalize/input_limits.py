"""Works out the range of each input within which the NPU's narrower numbers give the right answer.

The NPU's integers have 32 bits and saturate. The ranges of integer tensors are followed from the
inputs, and where one could pass what its node can hold, the inputs behind it are limited.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.findings import InputLimit
from qairt._core.metrics import FP16_MAX
from qairt._graph.graphs import get_constant, get_inputs, get_name, get_op, get_shape
from qairt._graph.passes import PassContext, make_pass

Range = tuple[float, float]

_INT32: Range = (-(2**31), 2**31 - 1)
_EXACT_IN_FP32: Range = (-(2**24), 2**24)
_FP16: Range = (-int(FP16_MAX), int(FP16_MAX))
# Beyond this, fp16 has steps of 2 or more.
_WHOLE_IN_FP16 = 2048

# These pass on every value of their first input, and no other.
_KEEPING = traits.REARRANGING | traits.REPEATS | {"Cast"}
# These give values from within the range of their first input.
_SELECTING = _KEEPING | traits.GATHERS | traits.SLICES
_SELECTING |= {"ReduceMax", "ReduceMean", "ReduceMin", "ReverseSequence"}
_SUMMING = frozenset({"CumSum", "MatMul", "ReduceSum"})


class _Need(NamedTuple):
    """The range in which a tensor must stay for a node to be right."""

    value: ir.Value
    range: Range
    reason: str
    through_arithmetic: bool = True
    """False if the need is checked only on an input that arrives unchanged."""


@make_pass("limit-inputs", is_repair=False)
def limit_inputs(model: ir.Model, context: PassContext) -> None:
    limits, nodes = context.input_limits, list(model.graph)
    indirect = []
    for need in (need for node in nodes for need in _list_needs(node)):
        if (source := _trace_to_input(need.value)) is not None:
            _tighten(limits, source, need.range, need.reason)
        elif need.through_arithmetic:
            indirect.append(need)
    ranges = _compute_ranges(nodes, limits)
    for need in indirect:
        if not _is_within(ranges.get(need.value), need.range):
            _tighten_behind(limits, need)
            ranges = _compute_ranges(nodes, limits)


def _list_needs(node: ir.Node) -> Iterator[_Need]:
    inputs, result = get_inputs(node), node.outputs[0]
    if not inputs or get_op(node) in traits.SHAPE_READERS | {"DequantizeLinear"}:
        return
    first, where = inputs[0], f"node {node.name!r}"
    for value in filter(_is_integer, [*inputs, result]):
        if value is result or value.is_graph_input():
            yield _Need(value, _INT32, f"the NPU computes {where} with 32-bit integers")
    if _is_integer(first) and get_op(node) in traits.RANKING | _SUMMING:
        value = result if get_op(node) in _SUMMING else first
        yield _Need(value, _EXACT_IN_FP32, f"the NPU computes {where} exactly only up to 2^24")
    elif _is_integer(first) and get_op(node) == "Cast" and _is_float(result) and result.uses():
        yield _Need(first, _FP16, f"{where} casts it to a float, which has 16 bits on the NPU")
    if get_op(node) in ("Gather", "GatherElements", "ScatterElements"):
        if shape := get_shape(first):
            size = shape[node.attributes.get_int("axis", 0)]
            reason = f"{where} indexes {size} entries with it"
            yield _Need(inputs[1], (-size, size - 1), reason, False)
    elif _is_float(first) and (bounds := _find_float_bounds(node)):
        reason = f"the NPU computes {where} ({node.op_type}) with 16-bit floats"
        for value in filter(_is_float, inputs):
            yield _Need(value, bounds, reason, False)


def _find_float_bounds(node: ir.Node) -> Range | None:
    """Find the sound inputs of an operator that goes wrong far under fp16's largest number."""
    if get_op(node) in ("Cos", "Mod", "Sin", "Tan"):
        return -_WHOLE_IN_FP16, _WHOLE_IN_FP16
    if get_op(node) == "ReduceProd":
        bound = round(_FP16[1] ** (1 / max(_count_terms(node), 1)), 3)
        return -bound, bound
    if get_op(node) == "LogSoftmax":
        return _FP16[0], _WHOLE_IN_FP16
    return (-math.inf, _WHOLE_IN_FP16) if get_op(node) == "Softmax" else None


def _get_kind(value: ir.Value) -> str:
    return value.dtype.numpy().kind if value.dtype is not None else ""


def _is_integer(value: ir.Value) -> bool:
    return _get_kind(value) in ("i", "u")


def _is_float(value: ir.Value) -> bool:
    return _get_kind(value) == "f"


def _get_limits(value: ir.Value) -> Range:
    if value.dtype is None or not _is_integer(value):
        return -math.inf, math.inf
    limits = np.iinfo(value.dtype.numpy())
    return limits.min, limits.max


def _is_within(inner: Range | None, outer: Range) -> bool:
    """Whether one range lies in another. An unknown one, as of a cast float, counts as inside."""
    return inner is None or (outer[0] <= inner[0] and inner[1] <= outer[1])


def _trace_to_input(value: ir.Value) -> ir.Value | None:
    while (node := value.producer()) is not None:
        source = node.inputs[0] if get_op(node) in _KEEPING else None
        if source is None or _is_integer(source) != _is_integer(value) or _get_kind(source) == "b":
            return None
        if _is_integer(value) and _get_limits(value)[1] < min(_get_limits(source)[1], _INT32[1]):
            return None  # The cast wraps around.
        value = source
    return value if value.is_graph_input() else None


def _get_input_range(value: ir.Value, limits: Mapping[str, InputLimit]) -> Range:
    limit = limits.get(get_name(value))
    return _get_limits(value) if limit is None else (limit.low, limit.high)


def _tighten(limits: dict[str, InputLimit], value: ir.Value, bounds: Range, reason: str) -> None:
    low, high = current = _get_input_range(value, limits)
    if not _is_within(current, bounds):
        limits[get_name(value)] = InputLimit(max(low, bounds[0]), min(high, bounds[1]), reason)


def _tighten_behind(limits: dict[str, InputLimit], need: _Need) -> None:
    """Limit the inputs behind a tensor to the largest magnitude that meets its need."""
    nodes, inputs = _trace_back(need.value)

    def limit_to(bound: int) -> dict[str, InputLimit]:
        trial = dict(limits)
        for value in inputs:
            _tighten(trial, value, (-bound, bound), need.reason)
        return trial

    def is_too_large(bound: int) -> bool:
        return not _is_within(_compute_ranges(nodes, limit_to(bound)).get(need.value), need.range)

    largest = bisect.bisect_left(range(2**31), True, key=is_too_large) - 1
    if largest > 0:
        limits.update(limit_to(largest))


def _trace_back(target: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
    """Find the nodes, in order, and the inputs on whose magnitudes an integer tensor depends."""
    assert target.graph is not None
    wanted, nodes = {target}, []
    for node in reversed(target.graph):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(filter(_is_integer, _list_data_inputs(node)))
    return nodes[::-1], [value for value in wanted if value.is_graph_input()]


def _list_data_inputs(node: ir.Node) -> list[ir.Value]:
    """List the inputs whose values, rather than positions or axes, reach the result."""
    inputs = node.inputs
    if get_op(node) in _SELECTING | {"CumSum", "ReduceSum", "Pad", "Trilu"}:
        inputs = inputs[:1]
    elif get_op(node) == "Where":
        inputs = inputs[1:]
    elif get_op(node).startswith("Scatter"):
        inputs = inputs[::2]
    return [value for value in inputs if value is not None]


def _compute_ranges(
    nodes: Sequence[ir.Node], limits: Mapping[str, InputLimit]
) -> dict[ir.Value, Range]:
    """Compute the range of each integer result, before a short type wraps it around."""
    ranges: dict[ir.Value, Range] = {}

    def find_range(value: ir.Value) -> Range | None:
        if not _is_integer(value):
            return (0, 1) if _get_kind(value) == "b" else None
        if value.is_graph_input():
            return _get_input_range(value, limits)
        if (contents := get_constant(value)) is not None and contents.size:
            return int(contents.min()), int(contents.max())
        found, whole = ranges.get(value), _get_limits(value)
        return whole if whole[1] < _INT32[1] and not _is_within(found, whole) else found

    for node in nodes:
        if _is_integer(node.outputs[0]) and get_op(node) != "QuantizeLinear":
            operands = [find_range(value) for value in _list_data_inputs(node)]
            if (result := _compute_range(node, operands)) is not None:
                ranges.update(dict.fromkeys(node.outputs, result))
    return ranges


def _compute_range(node: ir.Node, operands: list[Range | None]) -> Range | None:
    op_type, known = get_op(node), [operand for operand in operands if operand is not None]
    if op_type in ("ArgMax", "ArgMin"):
        return 0, _count_terms(node) - 1
    if not known:
        return None
    # What is known of the others still limits the inputs behind them.
    known = [operand or (1, 1) for operand in operands]
    lows, highs = zip(*known, strict=True)
    if op_type in _SELECTING or op_type in ("Concat", "Where") or op_type.startswith("Scatter"):
        return min(lows), max(highs)
    if op_type in ("Pad", "Trilu"):
        return min(lows[0], 0), max(highs[0], 0)
    if op_type in ("Max", "Min"):
        choose = max if op_type == "Max" else min
        return choose(lows), choose(highs)
    if op_type == "Clip" and len(known) == 3:
        return min(max(lows[:2]), lows[2]), min(max(highs[:2]), highs[2])
    if op_type in _ARITHMETIC:
        corners = [_ARITHMETIC[op_type](*corner) for corner in itertools.product(*known)]
        if op_type in _SUMMING:
            corners += [corner * _count_terms(node) for corner in corners]
        return min(corners), max(corners)
    sizes = [max(-low, high) for low, high in known]
    if op_type == "Pow":
        size = sizes[0] ** min(max(highs[1], 0), 64)
    elif op_type in ("Abs", "Clip", "Div", "Mod", "Relu", "Sign"):
        size = 1 if op_type == "Sign" else sizes[1] if op_type == "Mod" else sizes[0]
    else:
        return None
    return (0 if min(lows) >= 0 else -size), size


_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "CumSum": operator.pos,
    "MatMul": operator.mul,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "ReduceSum": operator.pos,
    "Sub": operator.sub,
}


def _count_terms(node: ir.Node) -> int:
    """Count the elements that go into each one of the result."""
    before, after = get_shape(node.inputs[0]), get_shape(node.outputs[0])
    if not before or after is None:
        return 1
    if get_op(node) == "CumSum":
        axis = get_constant(node.inputs[1])
        return max(before) if axis is None else before[int(axis.item())]
    if get_op(node) == "MatMul":
        return before[-1]
    return math.prod(before) // max(math.prod(after), 1)
