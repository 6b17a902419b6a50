"""Infers the types and shapes of one node's outputs, as soon as the node is written."""

import onnx
import onnx_ir as ir

from qairt._graph.graphs import MICROSOFT, get_constant, get_op, get_shape

# Shape inference reads axes and sizes, never weights.
_LARGEST_PARAMETER = 64
_SHAPED_LIKE_INPUT = frozenset(
    {"DequantizeLinear", "Gelu", "LayerNormalization", "QuantizeLinear"}
    | {"Affine", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh"}
    | {"SimplifiedLayerNormalization", f"{MICROSOFT}:MatMulNBits", f"{MICROSOFT}:QuickGelu"}
)


class NoMatchError(Exception):
    """A rule asked for what a node lacks, or lacks so far: a fixed shape, a type or an encoding."""


def get_schema(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    version = model.opset_imports.get(node.domain)
    if version is None or not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def serialize_type(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None:
        if value.type is None:
            raise NoMatchError(value.name)
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def infer_outputs(model: ir.Model, node: ir.Node) -> None:
    """Give one node's outputs the types and shapes that follow from its inputs."""
    schema = get_schema(model, node)
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    if any(value.type is None for value in inputs.values()):
        return
    if schema is None:
        _infer_without_schema(node)
        return
    parameters = {
        name: onnx.numpy_helper.from_array(contents)
        for name, value in inputs.items()
        if value.const_value is not None
        and value.const_value.size <= _LARGEST_PARAMETER
        and (contents := get_constant(value)) is not None
    }
    types = onnx.shape_inference.infer_node_outputs(
        schema,
        ir.serde.serialize_node(node),
        {name: serialize_type(value) for name, value in inputs.items()},
        parameters,
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
    )
    for value in node.outputs:
        if (proto := types.get(value.name or "")) is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
            if get_shape(value) is None:
                value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _infer_without_schema(node: ir.Node) -> None:
    """Infer for the operators that ONNX Runtime knows, and ONNX does not."""
    x, second, zero_point = (*node.inputs, None, None, None)[:3]
    if x is None or x.shape is None or get_op(node) not in _SHAPED_LIKE_INPUT:
        return
    result = node.outputs[0]
    result.shape, typed_like = x.shape, x
    if node.op_type == "MatMulNBits":
        result.shape = ir.Shape([*x.shape[:-1], node.attributes.get_int("N")])
    elif node.op_type == "DequantizeLinear":
        typed_like = second or x
    elif node.op_type == "QuantizeLinear":
        result.type = zero_point.type if zero_point else ir.TensorType(ir.DataType.UINT8)
        return
    result.type = typed_like.type
