"""Finds the inputs of a graph that only say how to compute: axes, sizes, counts or a branch.

The NPU needs such values when it compiles, so a call specializes the graph on them. An input whose
values also reach the computation is data, and is never frozen.
"""

import math

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.graphs import get_constant, get_name, get_op, get_shape

# For each operator, the inputs that decide its shapes or what it does.
_PARAMETER_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(traits.REDUCTIONS, (1,)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"), (1,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "OneHot", "Trilu", "Upsample"), (1,)),
    **dict.fromkeys(("CumProd", "CumSum", "TopK"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT", "Dropout"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "ConstantOfShape": (0,),
    "com.microsoft:GroupQueryAttention": (6,),
    "If": (0,),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
# Pads and regions hold two numbers for each axis.
_MAX_ELEMENTS = 16


def find_parameter_inputs(model: ir.Model) -> tuple[str, ...]:
    """Name the inputs whose values end only in axes, sizes, counts and conditions."""
    return tuple(
        get_name(value)
        for value in model.graph.inputs
        if not value.is_initializer() and _is_small(value) and _only_parameterizes(value)
    )


def find_runtime_parameters(node: ir.Node) -> list[ir.Value]:
    """Find the node's axes, sizes, counts and conditions that are not constants."""
    return [
        value
        for index, value in enumerate(node.inputs)
        if value is not None and _is_parameter_slot(node, index) and get_constant(value) is None
    ]


def _is_small(value: ir.Value) -> bool:
    if (shape := get_shape(value)) is not None:
        return len(shape) <= 1 and math.prod(shape) <= _MAX_ELEMENTS
    return value.shape is not None and len(value.shape) == 1 and _is_discrete(value)


def _is_discrete(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.numpy().kind in "iub"


def _only_parameterizes(start: ir.Value) -> bool:
    pending, seen, found = [start], {start}, False
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for node, index in value.uses():
            if _is_parameter_slot(node, index):
                # A float that picks a branch is a measurement; it would compile again on each call.
                if node.op_type in ("If", "Loop") and not _is_discrete(start):
                    return False
                found = True
            elif get_op(node) not in traits.SHAPE_READERS:
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return found


def _is_parameter_slot(node: ir.Node, index: int) -> bool:
    return index in _PARAMETER_SLOTS.get(get_op(node), ())
