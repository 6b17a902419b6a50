"""Gives a constant one copy for each way in which it is read.

The provider transposes, reshapes or casts a constant for the node that reads it, and keeps the
result under the constant's name. A later reader that needs another form then gets the first one's.
Readers of one kind, such as the steps of an unrolled loop, go on sharing.
"""

import copy
from collections.abc import Hashable

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import get_inputs, get_op, get_shape
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import Site


@make_pass("separate-constants", is_repair=False)
def separate_constants(model: ir.Model, _: PassContext) -> bool:
    first_roles: dict[ir.Value, Hashable] = {}
    copies: dict[tuple[ir.Value, Hashable], ir.Value] = {}
    for node in list(model.graph):
        if get_op(node) in traits.QUANTIZERS:
            continue
        for index, value in enumerate(node.inputs):
            stored = value and look_behind(value, traits.QUANTIZERS)
            if not (value and stored and stored.is_initializer()) or stored.is_graph_input():
                continue
            role = _describe_role(node, index, value)
            if first_roles.setdefault(stored, role) != role:
                if (value, role) not in copies:
                    copies[value, role] = _copy(model, value, f"copy_{len(copies)}")
                node.replace_input_with(index, copies[value, role])
    return bool(copies)


def _describe_role(node: ir.Node, index: int, value: ir.Value) -> Hashable:
    """List all that may decide the form in which the provider gives a constant to a node."""
    shapes = [get_shape(operand) or () for operand in node.inputs]
    # Negative indices and axes are counted from the end of what they index.
    is_index = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    settings = tuple(
        node.attributes.get_int(name) for name in ("axis", "group", "transA", "transB")
    )
    return get_op(node), index, settings, tuple(shapes if is_index else map(len, shapes))


def _copy(model: ir.Model, value: ir.Value, suffix: str) -> ir.Value:
    if node := value.producer():
        data, *encoding = get_inputs(node)
        return Site(model, node).copy([_copy(model, data, suffix), *encoding])
    tensor = copy.copy(value.const_value)  # The copy shares the data.
    twin = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)
    twin.name = f"{value.name}/{suffix}"  # This names the tensor too.
    model.graph.register_initializer(twin)
    return twin
