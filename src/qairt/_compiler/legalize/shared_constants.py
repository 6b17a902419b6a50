"""Gives a constant one copy for each way in which it is read.

The provider transposes, reshapes or casts a constant for the node that reads it, and keeps the
result under the constant's name. A later reader that needs another form then gets the first one's.
Readers of one kind, such as the steps of an unrolled loop, go on sharing.
"""

import copy
import itertools
from collections.abc import Hashable

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import fixed_shape_of, operator_of, tidy


def separate_shared_constants(model: ir.Model) -> None:
    first_roles: dict[ir.Value, Hashable] = {}
    copies: dict[tuple[ir.Value, Hashable], ir.Value] = {}
    numbers = itertools.count()
    for node in list(model.graph):
        if operator_of(node) in traits.QUANTIZERS:
            continue
        for index, value in enumerate(node.inputs):
            stored = value and look_behind(value, traits.QUANTIZERS)
            if not (value and stored and stored.is_initializer()) or stored.is_graph_input():
                continue
            role = _describe_role(node, index, value)
            if first_roles.setdefault(stored, role) != role:
                if (value, role) not in copies:
                    copies[value, role] = _copy(model.graph, value, f"copy_{next(numbers)}")
                node.replace_input_with(index, copies[value, role])
    if copies:
        tidy(model)


def _describe_role(node: ir.Node, index: int, value: ir.Value) -> Hashable:
    """All that may decide the form in which the provider gives a constant to a node."""
    shapes = [fixed_shape_of(operand) or () for operand in node.inputs]
    # Negative indices and axes are counted from the end of what they index.
    is_index = value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    settings = tuple(
        node.attributes.get_int(name) for name in ("axis", "group", "transA", "transB")
    )
    return operator_of(node), index, settings, tuple(shapes if is_index else map(len, shapes))


def _copy(graph: ir.Graph, value: ir.Value, suffix: str) -> ir.Value:
    tensor, node = copy.copy(value.const_value), value.producer()  # The copy shares the data.
    twin = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=tensor)
    twin.name = f"{value.name}/{suffix}"  # This names the tensor too.
    if node is None:
        graph.register_initializer(twin)
    else:
        assert node.inputs[0] is not None
        inputs = [_copy(graph, node.inputs[0], suffix), *node.inputs[1:]]
        attributes, name = list(node.attributes.values()), f"{node.name}/{suffix}"
        graph.insert_before(
            node, ir.Node(node.domain, node.op_type, inputs, attributes, outputs=[twin], name=name)
        )
    return twin
