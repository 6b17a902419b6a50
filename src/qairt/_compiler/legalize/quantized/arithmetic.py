"""Quantized arithmetic without weights that the NPU gets wrong or cannot compile."""

import math

from qairt._compiler.legalize.operators.reductions import read_axes
from qairt._compiler.legalize.quantized.neighbours import find_origin
from qairt._core import operator_traits as traits
from qairt._graph.encodings import widen
from qairt._graph.expressions import find_readers, look_behind
from qairt._graph.graphs import get_op
from qairt._graph.rounding import copy, requantize, round_to, store
from qairt._graph.rules import RuleSet, Site, Tensor

ARITHMETIC = RuleSet("rewrite-quantized")

_MIXED_ROWS = 16


@ARITHMETIC.rule(
    "CumSum", "computed in 16 bits", fault="the NPU's 8-bit CumSum is wrong along most axes"
)
def _cumulative_sum(op: Site, x: Tensor, axis: Tensor) -> Tensor:
    own, result = map(widen, op.require_encodings(bits=8))
    return round_to(op.again(requantize(x, own), axis), result)


@ARITHMETIC.rule(
    "ReduceMax ReduceMean ReduceMin ReduceSum",
    "its axes of one element are left out",
    fault="an axis of one element makes the NPU reduce along another, or mirror the values",
)
def _reduce_idle_axes(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    op.require_encodings()
    chosen = read_axes(op, x, axes)
    longer = [axis for axis in chosen if x.shape[axis] > 1]
    if longer == chosen:
        return None
    result = x.reduce(op.op_type.removeprefix("Reduce"), longer) if longer else copy(x)
    return result.reshape(*op.outputs[0].shape)


@ARITHMETIC.rule(
    "ReduceSum",
    "its axes are kept, and then dropped",
    fault="before v73, the NPU's 16-bit sum of a product is wrong if the result has no axis",
)
def _keep_axes(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    op.require_encodings(bits=16)
    is_dot_product = find_origin(x) == "Mul" and x.rank and not op.outputs[0].rank
    return op.again(x, axes, keepdims=1).reshape() if is_dot_product else None


@ARITHMETIC.rule(
    "Max Min",
    "computed in 16 bits",
    fault="the compiler fails on an 8-bit constant in the encoding of the other operand",
)
def _widen_extreme(op: Site, *operands: Tensor) -> Tensor | None:
    _, result = op.require_encodings(bits=8)
    is_alike = all(x.encoding == result for x in operands)
    if not is_alike or all(x.constant is None or x.size == 1 for x in operands):
        return None
    wide = widen(result)
    return round_to(op.again(*(requantize(x, wide) for x in operands)), wide)


@ARITHMETIC.rule(
    "Where",
    "its first choice is passed through a Sub",
    fault="the NPU stops with an error if a 16-bit first choice comes from most other operators",
)
def _copy_choice(op: Site, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor | None:
    own = chosen.require_encoding(bits=16)
    if find_origin(chosen) in ("", "Sub"):
        return None
    return op.again(condition, round_to(chosen - store(op, 0, own), own), other)


@ARITHMETIC.rule(
    "Sub",
    "kept apart from the Add that undoes it",
    fault="the compiler takes `a - b + b` for `a`, whatever their shapes and encodings",
)
def _fence_difference(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    _, result = op.require_encodings()
    readers = find_readers(op.node.outputs[0])
    is_undone = any(get_op(user) == "Add" and b.value in user.inputs for user in readers)
    return copy(round_to(op.again(a, b), result)) if is_undone else None


@ARITHMETIC.rule(
    "Tanh",
    "computed on one long row",
    fault="the NPU's 16-bit Tanh mixes up the rows of a product that has 16 of them",
)
def _flatten_tanh(op: Site, x: Tensor) -> Tensor | None:
    op.require_encodings(bits=16)
    is_mixed = math.prod(x.shape[:-1]) == _MIXED_ROWS
    return op.again(x.reshape(-1)).reshape(*x.shape) if is_mixed else None


@ARITHMETIC.rule(
    "Add Div Max Min Mul Sub",
    "its column is first repeated",
    fault="the NPU mixes up a computed or reshaped column that is combined with a row",
)
def _repeat_column(op: Site, *operands: Tensor) -> Tensor | None:
    op.require_encodings()
    result = op.outputs[0]
    if any(x.size == result.size for x in operands):
        return None

    def repeat(x: Tensor) -> Tensor:
        is_column = x.size > 1 and x.shape[-1] < result.shape[-1]
        is_computed = get_op(look_behind(x.value, traits.QUANTIZERS))
        return x.expand(*result.shape) if is_column and is_computed else x

    repeated = list(map(repeat, operands))
    return op.again(*repeated) if op.nodes else None
