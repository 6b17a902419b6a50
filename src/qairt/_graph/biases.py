"""Joins a MatMul with the Add of its bias, which quantizers treat as one layer."""

import onnx_ir as ir

from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import get_inputs, get_op, get_shape
from qairt._graph.site import Site


def find_bias(product: ir.Node) -> ir.Node | None:
    """Find the Add of a constant vector that alone reads a product with a constant matrix."""
    result, addition = product.outputs[0], get_only_user(product.outputs[0])
    if addition is None or get_op(addition) != "Add" or not result.shape:
        return None
    weights, bias = get_inputs(product)[1], get_inputs(addition)[addition.inputs[0] is result]
    stored = (look_behind(each, {"DequantizeLinear", "QuantizeLinear"}) for each in (weights, bias))
    shape = get_shape(weights) or ()
    is_linear = len(shape) == 2 and get_shape(bias) == shape[1:] and len(result.shape) > 1
    return addition if is_linear and all(each.is_initializer() for each in stored) else None


def join_bias(model: ir.Model, product: ir.Node, addition: ir.Node) -> None:
    """Write the two as a Gemm. The sizes of the rows may be open."""
    op = Site(model, addition)
    rows, weights = (Tensor(op, value) for value in get_inputs(product))
    bias = Tensor(op, get_inputs(addition)[addition.inputs[0] is product.outputs[0]])
    joined = op("Gemm", op("Reshape", rows, [-1, weights.shape[0]]), weights, bias)
    if (shape := get_shape(rows.value)) is not None:
        op.replace([joined.reshape(*shape[:-1], bias.size)])
    else:
        sizes = op("Concat", op("Slice", op("Shape", rows), [0], [-1]), [bias.size], axis=0)
        op.replace([op("Reshape", joined, sizes)])
    model.graph.remove(product, safe=True)
