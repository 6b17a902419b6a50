"""Integer and boolean operators, written with the int32 arithmetic that the NPU does exactly."""

import math

import numpy as np

from qairt._compiler.legalize.operators.elementwise import raise_to
from qairt._compiler.legalize.operators.reductions import read_axes
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

INTEGERS = RuleSet("rewrite-integers")

# An integer product is spelled out element by element.
_LARGEST_PRODUCT = 2**22


@INTEGERS.rule("Neg", "written as a subtraction")
def _neg(op: Site, x: Tensor) -> Tensor | None:
    return -x if x.is_integer else None


@INTEGERS.rule("Sign", "written as Clip")
def _sign(op: Site, x: Tensor) -> Tensor | None:
    return x.clip(-1 if x.dtype.kind == "i" else 0, 1) if x.is_integer else None


@INTEGERS.rule("Relu", "written as Max")
def _relu(op: Site, x: Tensor) -> Tensor | None:
    return x.at_least(0) if x.is_integer else None


@INTEGERS.rule(
    "Mod", "computed from a quotient", fault="the NPU's Mod is wrong for all but small numbers"
)
def _mod(op: Site, x: Tensor, divisor: Tensor) -> Tensor | None:
    if not x.is_integer:
        return None
    rest = x - x / divisor * divisor
    if op.attribute("fmod", 0) or x.dtype.kind == "u":
        return rest
    return op.where(rest * divisor.clip(-1, 1) < 0, rest + divisor, rest)


@INTEGERS.rule("Pow", "written as products")
def _power(op: Site, x: Tensor, exponent: Tensor) -> Tensor | None:
    known = exponent.constant
    if not x.is_integer or known is None or known.size != 1 or known.item() not in range(1, 32):
        return None
    return raise_to(x, int(known.item())).with_rank(max(x.rank, exponent.rank))


@INTEGERS.rule("ReduceMean", "written as ReduceSum and Div")
def _mean(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    if not x.is_integer:
        return None
    chosen = read_axes(op, x, axes)
    total = x.reduce("Sum", chosen, op.attribute("keepdims", 1))
    return total / math.prod(x.shape[axis] for axis in chosen)


@INTEGERS.rule("MatMul", "written as Mul and ReduceSum")
def _matmul(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if not a.is_integer:
        return None
    shape = op.outputs[0].shape
    if math.prod(shape) * a.shape[-1] > _LARGEST_PRODUCT:
        raise Obstacle(
            "the NPU has no MatMul of plain integers, and this one is too large to spell out",
            "Cast its inputs to float.",
        )
    b = b.unsqueeze(-1) if b.rank == 1 else b
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).reduce("Sum", [-2]).reshape(*shape)


@INTEGERS.rule("Equal", "written as Xor")
def _equal(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    return ~op("Xor", a, b) if a.dtype == bool else None


@INTEGERS.rule("Where", "written as And and Or")
def _where(op: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    return (condition & a) | (~condition & b) if a.dtype == bool else None


@INTEGERS.rule("ReduceMax ReduceMin ScatterElements", "computed on integers")
def _compute_as_integers(op: Site, *inputs: Tensor | None) -> Tensor | None:
    if op.outputs[0].dtype != bool:
        return None
    return op.again(*(x.cast(np.int32) if x and x.dtype == bool else x for x in inputs)) > 0


@INTEGERS.rule(
    "Cast",
    "routed through int32",
    fault="the NPU casts negative integers to false, and uint8 to the floats 0 and 1",
)
def _route_cast(op: Site, x: Tensor) -> Tensor | None:
    target = op.outputs[0].dtype
    if x.dtype.kind == "i" and target.kind == "b":
        return ~x.equals(0)
    if x.dtype == np.uint8 and target == np.float32:
        return x.cast(np.int32).cast(target)
    return None


@INTEGERS.rule("Cast", "written as a comparison")
def _compare_with_zero(op: Site, x: Tensor) -> Tensor | None:
    return ~x.equals(0) if x.dtype == np.float16 and op.outputs[0].dtype == bool else None
