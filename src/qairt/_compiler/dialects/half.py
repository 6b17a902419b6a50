"""A float16 model, as the float32 one with the same weights, inputs and outputs.

The NPU computes both alike, and the repairs and the quantizer know only float32.
"""

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.builder import build_on
from qairt._graph.graphs import MICROSOFT, get_op, replace_output
from qairt._graph.passes import PassContext, make_pass

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_NAMING_TYPES = ("dtype", "output_datatype", "output_dtype", "precision", "softmax_precision", "to")


@make_pass("widen-float16")
def widen_float16(model: ir.Model, context: PassContext) -> None:
    graph = model.graph
    halves = [
        node
        for node in graph.all_nodes()
        if get_op(node) not in traits.REARRANGING | {"Cast", "CastLike", "IsNaN"}
        and any(value and value.dtype == _HALF for value in (*node.inputs, *node.outputs))
    ]
    bodies = [graph, *(function.graph for function in model.functions.values())]
    nodes = [node for body in bodies for node in body.all_nodes()] if halves else []
    if not halves or any(_needs_own_types(model, node) for node in nodes):
        return
    for node in halves:
        context.report(node, "written in float32, with the same weights")

    inputs, outputs = (
        [value for value in dict.fromkeys(side) if value.dtype == _HALF]
        for side in (graph.inputs, graph.outputs)
    )
    for body in (each for top in bodies for each in (top, *top.subgraphs())):
        for value in (*body.initializers.values(), *(() if body is graph else body.inputs)):
            _widen_value(value)
    for node in nodes:
        _widen_node(node)
    for value in inputs:
        # A test for NaN is refused only if it reads the input itself.
        tests = [user for user in value.consumers() if get_op(user) == "IsNaN"]
        build_on(model, value).cast(np.float32).interpose(value)
        for user in tests:
            user.replace_input_with(0, value)
    for value in outputs:
        if not value.is_graph_input():
            narrow = build_on(model, value).cast(np.float16).insert()
            replace_output(graph, value, narrow)
            name, value.name = value.name, f"{value.name}/float32"
            narrow.name = name


def _needs_own_types(model: ir.Model, node: ir.Node) -> bool:
    """Whether a node reads a float's bits, or may have no kernel for another type."""
    is_custom = node.domain not in ("", MICROSOFT) and node.op_identifier() not in model.functions
    return is_custom or get_op(node) == "BitCast"


def _widen_node(node: ir.Node) -> None:
    for value in node.outputs:
        _widen_value(value)
    for name, field in list(node.attributes.items()):
        if field.type == ir.AttributeType.TENSOR and not field.is_ref():
            if field.value.dtype == _HALF:
                node.attributes[name] = ir.AttrTensor(name, _widen_tensor(field.value))
        elif name in _NAMING_TYPES and field.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, int(_SINGLE))


def _widen_value(value: ir.Value) -> None:
    if value.const_value is not None and value.const_value.dtype == _HALF:
        value.const_value = _widen_tensor(value.const_value)
    if value.dtype == _HALF:
        # Values may share a type, so it is replaced and not changed.
        value.type = ir.TensorType(_SINGLE) if isinstance(value.type, ir.TensorType) else None


def _widen_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
