"""Weights with a scale for each block, on which the compiler or its emulator crashes."""

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.weights import read_integers
from qairt._graph.biases import find_bias
from qairt._graph.builder import Tensor
from qairt._graph.graphs import find_nodes, get_inputs, get_op
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import Site


@make_pass("rewrite-quantized")
def join_blocks(model: ir.Model, context: PassContext) -> None:
    """Hold such weights in 8 bits, with a scale for each channel. For LPBQ that is exact."""
    for node in find_nodes(model, "DequantizeLinear"):
        op = Site(model, node)
        found = read_integers(node) if op.attribute("block_size") else None
        if found is None or found[0].ndim < 2 or op.attribute("axis", 1) % found[0].ndim > 1:
            continue
        axis = 1 - op.attribute("axis", 1) % found[0].ndim
        channels = np.moveaxis((found[0].astype(np.float32) - found[2]) * found[1], axis, -1)
        scale = np.abs(channels).reshape(-1, channels.shape[-1]).max(0).clip(1e-30) / 127
        if (scales := op.outputs[0].operands[1]).op_type == "DequantizeLinear":
            own = op.known(scales.operands[1]).ravel()
            scale = own if own.size == scale.size and (scale * 127 <= own * 128.01).all() else scale
        steps = np.moveaxis(np.rint(channels / scale).clip(-128, 127), -1, axis)
        arrays = steps.astype(np.int8), scale.astype(np.float32), np.zeros(scale.shape, np.int8)
        for product in node.outputs[0].consumers():
            context.report(product, "its blocks are held in 8 bits, with a scale for each channel")
            _free_bias(model, (get_op(product) == "MatMul" and find_bias(product)) or product)
        op.replace([op("DequantizeLinear", *map(op.constant, arrays), axis=axis)])


def _free_bias(model: ir.Model, node: ir.Node) -> None:
    """Give a bias as floats, which the provider then rounds for the weights' new scales."""
    op = Site(model, node)
    for index, value in enumerate(node.inputs):
        found = value and get_op(value) == "DequantizeLinear" and get_inputs(value)[0].dtype
        if (
            value
            and found == ir.DataType.INT32
            and (floats := Tensor(op, value).constant) is not None
        ):
            node.replace_input_with(index, op.constant(floats).insert())
