"""Joins attention's projections with their biases. This is for speed, and changes no number.

So it is no repair: it is not listed, `repairs` does not affect it, and only `debug` turns it off.

ONNX Runtime turns each MatMul and Add into a Gemm, which the NPU runs as one FullyConnected. It
spares those of an attention block behind a LayerNormalization, for a fusion that only the CPU has.
Once the projections of the norm are Gemms, it no longer sees a block, and joins the last pair too.
"""

import onnx_ir as ir

from qairt._graph.biases import find_bias, join_bias
from qairt._graph.expressions import is_float
from qairt._graph.graphs import find_nodes, get_op

_PROJECTIONS_OF_ATTENTION = 3


def join_projections(model: ir.Model) -> None:
    for norm in find_nodes(model, "LayerNormalization"):
        rows = norm.outputs[0]
        products = [user for user in rows.consumers() if get_op(user) == "MatMul"]
        if len(products) == _PROJECTIONS_OF_ATTENTION and is_float(rows):
            for product in products:
                if addition := find_bias(product):
                    join_bias(model, product, addition)
