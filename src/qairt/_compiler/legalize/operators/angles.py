"""Sin and Cos of large angles, from which whole turns are taken before anything is rounded.

fp16 holds an angle of 999 only to within 0.25, and the NPU's kernels round it once more. So a
product with constants is formed in parts that fp16 holds exactly.
"""

import math

import numpy as np

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.rules import RuleSet, Site, Tensor

ANGLES = RuleSet("reduce-angles")

_TURN = 2 * math.pi
# A variable is counted in steps of up to this many radians. Counts up to 128, times a multiple
# of 1/32 of a turn, are exact.
_LONGEST_STEP = 16
_PARTS_OF_A_TURN = 32
_MAX_NODES_BACK = 6
_REARRANGING = traits.REARRANGING | {"Concat"}


@ANGLES.rule("Sin Cos", "whole turns are taken from its angle before fp16 rounds it")
def _reduce_frequencies(op: Site, angle: Tensor) -> Tensor | None:
    if op.quantized or not _has_frequencies(angle, _MAX_NODES_BACK):
        return None
    return reduce_angle(op, angle)


def reduce_angle(op: Site, angle: Tensor) -> Tensor:
    """Apply the site's own function to the angle less its whole turns."""
    turns = _count_turns(angle, np.array(1 / _TURN), _MAX_NODES_BACK)
    return op.again(_drop_whole(turns) * _TURN)


def _split_product(x: Tensor) -> tuple[Tensor, Array] | None:
    """Find the variable and the constant whose elementwise product is `x`."""
    if x.op_type not in ("Div", "Mul"):
        return None
    first, second = x.operands
    if x.op_type == "Mul" and first.constant is not None:
        first, second = second, first
    if (constant := second.constant) is None:
        return None
    with np.errstate(divide="ignore"):
        factor = constant.astype(np.float64) ** (-1 if x.op_type == "Div" else 1)
    return (first, factor) if np.isfinite(factor).all() and factor.any() else None


def _has_frequencies(angle: Tensor, depth: int) -> bool:
    """Whether a time or a position is spread over a table of frequencies, as in an embedding."""
    if depth == 0 or not angle.is_float:
        return False
    if product := _split_product(angle):
        return product[0].size < angle.size or _has_frequencies(product[0], depth - 1)
    is_passed_on = angle.op_type in _REARRANGING | {"Add"}
    return is_passed_on and any(_has_frequencies(x, depth - 1) for x in angle.operands)


def _count_turns(x: Tensor, factor: Array, depth: int) -> Tensor:
    """Compute `x * factor`, give or take whole numbers."""
    operator, node = x.op_type if depth else "", x.value.producer()
    if (constant := x.constant) is not None:
        return x.like(constant * factor - np.rint(constant * factor))
    if depth and (product := _split_product(x)):
        return _count_turns(product[0], factor * product[1], depth - 1)
    if operator == "Add":
        first, second = (_count_turns(term, factor, depth - 1) for term in x.operands)
        return first + second
    if node is not None and operator in _REARRANGING and factor.ndim == 0:
        inputs = [_count_turns(y, factor, depth - 1) if y.is_float else y for y in x.operands]
        return x.builder.add(operator, inputs, node.attributes)[0]
    step = 2.0 ** math.floor(math.log2(_LONGEST_STEP / _TURN / np.abs(factor).max()))
    steps = x.builder("Round", x / step)
    per_step = step * factor - np.rint(step * factor)
    coarse = np.rint(per_step * _PARTS_OF_A_TURN) / _PARTS_OF_A_TURN
    rest = (x / step - steps) * (step * factor)
    return _drop_whole(steps * coarse) + (steps * (per_step - coarse) + rest)


def _drop_whole(turns: Tensor) -> Tensor:
    return turns - turns.builder("Round", turns)
