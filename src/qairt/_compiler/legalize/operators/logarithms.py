"""Log of numbers that are zero, or that fp16 rounds to zero. The NPU gives -7.625 for those."""

import math

from qairt._core.metrics import FP16_SMALLEST_NORMAL
from qairt._graph.expressions import match_floor, match_scalar, match_square
from qairt._graph.graphs import get_producer
from qairt._graph.rules import RuleSet, Site, Tensor
from qairt._graph.site import ADDED_BY

LOGARITHMS = RuleSet("guard-logarithms")

# Stands for minus infinity: it is under the logarithm of any positive float32.
_LOG_OF_ZERO = -104.0


@LOGARITHMS.rule("Log", "guarded against zero, of which the NPU's Log is -7.6")
def _log(op: Site, x: Tensor) -> Tensor | None:
    # The formulas of repairs take the logarithm of positive numbers only.
    if op.quantized or ADDED_BY in op.node.meta:
        return None
    if source := get_producer(x.value, "Softmax"):
        return op.add("LogSoftmax", x.operands, source.attributes)[0]
    if x.op_type == "Sigmoid":
        return -op("Softplus", -x.operands[0])
    added, bound = match_scalar(x.value, "Add"), match_floor(x.value)
    if bound and bound[0].shape != x.value.shape:
        bound = None
    inner, floor = added or bound or (x.value, 0.0)
    if floor >= FP16_SMALLEST_NORMAL:  # fp16 holds such a floor with all its digits.
        return None
    if floor <= 0:
        return _take_log(op, x, _LOG_OF_ZERO)
    lowest = math.log(floor)
    if bound:
        return _take_log(op, Tensor(op, inner), lowest).at_least(lowest)
    if match_square(inner) is None:
        return _take_log(op, x, lowest)
    # log(a + b) is the larger of the two logarithms, and a term for how near they are.
    log = _take_log(op, Tensor(op, inner), _LOG_OF_ZERO)
    return log.at_least(lowest) + op("Softplus", -abs(log - lowest))


def _take_log(op: Site, x: Tensor, of_zero: float) -> Tensor:
    """Take a logarithm without forming a square, which leaves fp16's range before its base."""
    base = match_square(x.value)
    size, power = (x, 1) if base is None else (abs(Tensor(op, base)), 2)
    return op.where(size > 0, op("Log", size) * power, of_zero).reshape(*x.shape)
