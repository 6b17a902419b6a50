"""Joins attention's projections with their biases. This is for speed, and changes no number.

So it is no repair: it is not listed, `repairs` does not affect it, and only `debug` turns it off.

ONNX Runtime turns each MatMul and Add into a Gemm, which the NPU runs as one FullyConnected. It
spares those of an attention block behind a LayerNormalization, for a fusion that only the CPU has.
Once the projections of the norm are Gemms, it no longer sees a block, and joins the last pair too.
"""

import onnx_ir as ir

from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user, is_float
from qairt._graph.graphs import find_nodes, get_inputs, get_op, get_shape
from qairt._graph.site import Site

_PROJECTIONS_OF_ATTENTION = 3


def join_projections(model: ir.Model) -> None:
    for norm in find_nodes(model, "LayerNormalization"):
        rows = norm.outputs[0]
        products = [user for user in rows.consumers() if get_op(user) == "MatMul"]
        if len(products) == _PROJECTIONS_OF_ATTENTION and is_float(rows):
            for product in products:
                _join(model, product)


def _join(model: ir.Model, product: ir.Node) -> None:
    result = product.outputs[0]
    (rows, weights), addition = get_inputs(result), get_only_user(result)
    if addition is None or get_op(addition) != "Add":
        return
    bias = get_inputs(addition)[addition.inputs[0] is result]
    shape, matrix, vector = get_shape(rows), weights.const_value, bias.const_value
    if shape is None or matrix is None or vector is None:
        return
    if len(matrix.shape) == 2 and list(vector.shape) == [matrix.shape[1]]:
        op = Site(model, addition)
        flat = Tensor(op, rows).reshape(-1, shape[-1])
        joined = op("Gemm", flat, Tensor(op, weights), Tensor(op, bias))
        op.replace([joined.reshape(*shape[:-1], vector.size)])
        model.graph.remove(product, safe=True)
