"""The masks of attention, whose Add is the dearest step around a Softmax."""

from qairt._compiler.speed.quantizers import get_encoding, is_rewritable
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant
from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_op

_FEWEST_QUERIES = 32
_MOST_QUERIES_FOR_SURE, _FEWEST_HEADS_FOR_SURE = 128, 8


def _drop_zeros(op: Spot, a: Tensor, b: Tensor) -> None:
    """Drop the Add of a mask that hides nothing."""
    x, mask = (b, a) if is_constant(a) else (a, b)
    op.require(is_constant(mask) and mask.size > 1 and x.shape == op.outputs[0].shape)
    op.require(get_encoding(x.value) == get_encoding(op.node.outputs[0]))
    op.require(x.op_type in ("MatMul", "Mul", "Div") and not op.known(mask).any())
    op.replace([x])


def _drop_nan_check(op: Spot, condition: Tensor, _zero: Tensor, shares: Tensor) -> None:
    """Drop PyTorch's check for rows that are wholly masked. The NPU's Softmax gives no NaN."""
    op.require(condition.op_type == "IsNaN" and condition.operands[0].value is shares.value)
    op.require(shares.op_type == "Softmax" and shares.shape == op.outputs[0].shape)
    result = op.node.outputs[0]
    op.require(all(get_op(user) == "MatMul" for user in result.consumers()))
    before, after = get_encoding(shares.value), get_encoding(result)
    op.require((before and before.dtype) == (after and after.dtype))
    op.replace([shares])


def _spread(op: Spot, a: Tensor, b: Tensor) -> None:
    """Repeat a mask of keys for each query, once for all the layers that add it."""
    scores, mask = (a, b) if a.size > b.size else (b, a)
    user = get_only_user(op.node.outputs[0])
    op.require(user and get_op(user) == "Softmax" and scores.rank == 4 and not is_constant(mask))
    heads, queries, keys = scores.shape[1:]
    op.require(mask.shape[1:] == (1, 1, keys) and queries >= _FEWEST_QUERIES)
    is_narrow = queries <= _MOST_QUERIES_FOR_SURE and heads >= _FEWEST_HEADS_FOR_SURE
    op.require_gain(op.has_16_bits and is_narrow)
    spread = op("Tile", mask, [1, 1, queries, 1])
    for node, index in mask.value.uses():
        shape = node.outputs[0].shape
        if node.graph and get_op(node) == "Add" and shape == scores.value.shape:
            node.replace_input_with(index, spread.value if is_rewritable(node) else mask.value)
    spread.insert()


DROP_ZEROS = Rewrite("drop-empty-masks", frozenset({"Add"}), _drop_zeros, copies_weights=False)
DROP_NAN_CHECKS = Rewrite(
    "drop-nan-checks", frozenset({"Where"}), _drop_nan_check, copies_weights=False
)
SPREAD_MASKS = Rewrite("spread-masks", frozenset({"Add"}), _spread, copies_weights=False)
