"""Finds what comes before a node of a quantized graph, past its quantizers."""

from collections.abc import Set

from qairt._core import operator_traits as traits
from qairt._graph.builder import Tensor
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import get_op

# The compiler may drop any of these from between two nodes, and then merge the two.
TRANSPARENT = traits.QUANTIZERS | traits.REARRANGING


def list_steps_back(x: Tensor, operators: Set[str]) -> list[Tensor]:
    """List a tensor and those before it, last first, as long as such operators compute them."""
    found = []
    while x.op_type in operators:
        found.append(x)
        x = x.operands[0]
    return found


def find_origin(x: Tensor) -> str:
    """Find the operator that computed the values of a tensor; empty for an input of the model."""
    return get_op(look_behind(x.value, TRANSPARENT))
