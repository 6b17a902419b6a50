"""How the result of an operator scales when its inputs do."""

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.expressions import find_float_inputs, get_scalar
from qairt._graph.graphs import get_op

# Operators whose output scales as these inputs do, if they all scale alike. None stands for all.
LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(traits.MOVES, (0,)),
    **dict.fromkeys(("Abs", "Neg", "Relu", "LeakyRelu", "PRelu", "CumSum", "Resize", "TopK"), (0,)),
    **dict.fromkeys(("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"), (0,)),
    **{f"Reduce{kind}": (0,) for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2")},
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat", "Clip")),
    "Pad": (0, 2),
    "Where": (1, 2),
}
# Operators whose output stays the same when these inputs scale alike, and any epsilon with them.
INVARIANT: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Sign", "LpNormalization", *traits.NORMS), (0,)),
    **dict.fromkeys(traits.COMPARISONS),
}
# Operators that multiply powers of their inputs. A third input is a bias.
_POWERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Mul", *traits.PRODUCTS), (1, 1)),
    "Div": (1, -1),
    "Reciprocal": (-1,),
    "Sqrt": (0.5,),
    "ReduceSumSquare": (2,),
}


def get_powers(node: ir.Node) -> tuple[float, ...] | None:
    if get_op(node) == "Pow":
        exponent = get_scalar(node.inputs[1])
        return (exponent,) if exponent else None
    return _POWERS.get(get_op(node))


def find_scaling_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """Find the inputs of a linear or invariant operator that must scale alike."""
    inputs, indices = find_float_inputs(node), (LINEAR | INVARIANT)[get_op(node)]
    return {index: inputs[index] for index in indices or inputs if index in inputs}
