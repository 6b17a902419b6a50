"""Joins attention's projections with their biases. This is for speed, and changes no number.

ONNX Runtime turns each MatMul and Add into a Gemm, which the NPU runs as one FullyConnected. It
spares those of an attention block behind a LayerNormalization, for a fusion that only the CPU has.
Once the projections of the norm are Gemms, it no longer sees a block, and joins the last pair too.
"""

import math

import onnx_ir as ir

from qairt._graph.editing import Writer, replace
from qairt._graph.expressions import is_float, only_user, operands
from qairt._graph.graphs import fixed_shape_of, operator_of

_PROJECTIONS_OF_ATTENTION = 3


def join_projections(model: ir.Model) -> None:
    for norm in [node for node in model.graph if operator_of(node) == "LayerNormalization"]:
        rows = norm.outputs[0]
        products = [user for user in rows.consumers() if operator_of(user) == "MatMul"]
        if len(products) == _PROJECTIONS_OF_ATTENTION and is_float(rows):
            for product in products:
                _join(model.graph, product)


def _join(graph: ir.Graph, product: ir.Node) -> None:
    result = product.outputs[0]
    (rows, weights), addition = operands(result), only_user(result)
    if addition is None or operator_of(addition) != "Add":
        return
    total = addition.outputs[0]
    bias = operands(total)[addition.inputs[0] is result]
    shape, matrix, vector = fixed_shape_of(rows), weights.const_value, bias.const_value
    if shape is None or matrix is None or vector is None:
        return
    if len(matrix.shape) != 2 or list(vector.shape) != [matrix.shape[1]]:
        return
    writer, count = Writer(addition), math.prod(shape[:-1])
    flat = writer.reshape(rows, [count, shape[-1]])
    joined = writer.add("Gemm", flat, weights, bias, shape=[count, vector.size])
    replace(total, writer.reshape(joined, [*shape[:-1], vector.size]))
    graph.remove([product, addition], safe=True)
