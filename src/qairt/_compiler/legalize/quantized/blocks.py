"""Weights with a scale for each block, on which the compiler crashes as other tools write them."""

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.weights import read_integers
from qairt._core.tensors import Array
from qairt._graph.biases import find_bias, join_bias
from qairt._graph.graphs import find_nodes, get_op
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import Site


@make_pass("rewrite-quantized")
def join_blocks(model: ir.Model, context: PassContext) -> None:
    """Hold such weights in 8 bits by channel. That is exact for LPBQ, which is packed later."""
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
        weights = op("DequantizeLinear", *map(op.constant, arrays), axis=axis)
        op.replace([weights])
        for product in weights.value.consumers():
            context.report(product, "its blocks are rewritten with a scale for each channel")
            if get_op(product) == "MatMul" and (addition := find_bias(product)):
                join_bias(model, product, addition)
        for product in weights.value.consumers():
            _round_bias(Site(model, product), arrays[1])


def _round_bias(op: Site, weight_scale: Array) -> None:
    """Store a layer's bias in the steps that go with the new scales of its weights."""
    x, _, bias = (*op.inputs, None)[:3]
    if x is None or bias is None or (values := bias.constant) is None:
        return
    stored = op.constant(values)
    if x.encoding and values.shape == weight_scale.shape:
        scale = weight_scale * np.float32(x.encoding.scale)
        if np.abs(steps := np.rint(values / scale.astype(np.float64))).max() < 2**31:
            arrays = steps.astype(np.int32), scale, np.zeros(scale.shape, np.int32)
            stored = op("DequantizeLinear", *map(op.constant, arrays), axis=0)
    op.node.replace_input_with(2, stored.insert())
