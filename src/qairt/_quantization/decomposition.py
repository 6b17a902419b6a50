"""Decomposes, before calibration, the operators that have no integer kernel.

Each step then gets an encoding of its own. Decomposed only when it is compiled, such an operator
would compute in floats between its quantizers, which some chips cannot.
"""

import onnx_ir as ir

from qairt._compiler.legalize.quantized.functions import TABULATED
from qairt._compiler.legalize.registry import INTO_STEPS, run_until_settled
from qairt._formats.encodings import GivenEncodings
from qairt._graph.graphs import get_op, is_float32
from qairt._graph.passes import PassContext
from qairt._graph.site import ADDED_BY, TO_BE_QUANTIZED

# Compiling keeps these on integers, and may rewrite them again for the faults of their kernels.
_LEFT_TO_COMPILING = TABULATED | {"GatherElements", "GatherND", "PRelu", "TopK"}


def decompose(model: ir.Model, context: PassContext, given: GivenEncodings) -> bool:
    """Decompose what has fixed shapes, and return whether anything was."""

    def is_chosen(node: ir.Node) -> bool:
        # A branch that is not taken may hold infinity, which has no range.
        if get_op(node) in _LEFT_TO_COMPILING or get_op(node) == "If":
            return False
        tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
        # The steps would lose a file's encoding of a weight, or its wish for floats.
        if any(v.name in given and (v.is_initializer() or not given[v.name]) for v in tensors):
            return False
        return any(map(is_float32, tensors))

    model.meta[TO_BE_QUANTIZED] = True
    run_until_settled(model, [rules.restrict(is_chosen) for rules in INTO_STEPS], context)
    del model.meta[TO_BE_QUANTIZED]
    return any(ADDED_BY in node.meta for node in model.graph)
