"""Attention, computed one head at a time. The Transposes around it go, except that of the keys."""

import math

import onnx_ir as ir

from qairt._compiler.speed.quantizers import is_rewritable
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant
from qairt._core import operator_traits as traits
from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import get_op

_FEWEST_FOR_SURE = 256
_MOST_HEADS = 32


def _split_heads(op: Spot, x: Tensor, _shape: Tensor) -> None:
    turn, result = x.value.producer(), op.outputs[0]
    op.require(turn and x.op_type == "Transpose" and is_rewritable(turn) and get_only_user(x.value))
    assert turn is not None
    op.require(list(turn.attributes.get_ints("perm", ())) == [0, 2, 1, 3])
    (mixed,) = x.operands
    op.require(mixed.op_type == "MatMul" and get_only_user(mixed.value))
    op.require(get_op(look_behind(mixed.operands[0].value, {"Identity"})) == "Softmax")
    batch, heads, tokens, size = mixed.shape
    op.require(1 < heads <= _MOST_HEADS and result.shape[-1] == heads * size)
    # The compiler does as well by itself if the tokens fill its rows of 8.
    op.require_gain(op.quantized and batch == 1 and tokens % 8 and tokens >= _FEWEST_FOR_SURE)
    parts = _divide(op, mixed.value, 1, heads)
    op.replace([op.concat([Tensor(op, part) for part in parts], 3).reshape(*result.shape)])


def _divide(user: Spot, value: ir.Value, axis: int, heads: int) -> list[ir.Value]:
    """Give each head's part of a tensor, computed apart from as far back as can be."""
    x, node = Tensor(user, value), value.producer()
    if axis < 0 or x.shape[axis] == 1:
        return [value] * heads
    if is_constant(x):
        return [part.value for part in x.split(axis, heads)]
    if node and get_only_user(value) and is_rewritable(node):
        op = Spot(user.model, node)
        if parts := _compute_apart(op, axis, heads):
            op.commit()
            return [part.value for part in parts]
    return [part.value for part in _split(x, axis, heads)]


def _compute_apart(op: Spot, axis: int, heads: int) -> list[Tensor] | None:
    result, inputs, kind = op.outputs[0], op.inputs, get_op(op.node)
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])

    def divide(x: Tensor, own_axis: int) -> list[Tensor]:
        return [Tensor(op, part) for part in _divide(op, x.value, own_axis, heads)]

    if not inputs or (first := inputs[0]) is None:
        return None
    if kind == "Transpose" and (order := op.attribute("perm")):
        return [part.transpose(*order) for part in divide(first, order[axis])]
    if kind == "Reshape":
        outer = math.prod(shape[:axis])
        for own_axis, size in enumerate(first.shape):
            if size == heads and math.prod(first.shape[:own_axis]) == outer:
                return [part.reshape(*shape) for part in divide(first, own_axis)]
        if math.prod(first.shape[:-1]) != outer:
            return None
        return [part.reshape(*shape) for part in _split(first, first.rank - 1, heads)]
    if kind == "MatMul":
        if axis >= result.rank - 2 or any(x and x.rank < 2 for x in inputs):
            return None
    elif kind == "Softmax":
        if op.attribute("axis", -1) % result.rank == axis:
            return None
    elif kind not in traits.UNARY | traits.BROADCASTING:
        return None
    columns = [divide(x, axis - result.rank + x.rank) if x else [None] * heads for x in inputs]
    return [op.again(*operands) for operands in zip(*columns, strict=True)]


def _split(x: Tensor, axis: int, parts: int) -> list[Tensor]:
    sizes = [x.shape[axis] // parts] * parts
    return x.builder.add("Split", [x, sizes], {"axis": axis}, parts)


SPLIT_HEADS = Rewrite("split-heads", frozenset({"Reshape"}), _split_heads, copies_weights=False)
