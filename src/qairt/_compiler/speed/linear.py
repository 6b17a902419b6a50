"""Linear layers as convolutions of 1 x 1, which take their bias and keep the NPU's own layout."""

import math

import numpy as np
import onnx_ir as ir

from qairt._compiler.speed.quantizers import (
    get_encoding,
    is_rewritable,
    set_encoding,
    stands_for_clip,
)
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant, rearrange_weights
from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_constant, get_inputs, get_op

# The other half of 32 bits is for the sum of products.
_LARGEST_BIAS = 2**30
_FEWEST_TOKENS, _FEWEST_FOR_8_BITS = 8, 64


def _convolve(op: Spot, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
    op.require(x.is_float and 2 <= x.rank <= 4 and weights.rank == 2 and is_constant(weights))
    op.require(len(weights.value.uses()) == 1 and min(weights.shape) > 1)
    op.require(op.attribute("alpha", 1) == op.attribute("beta", 1) == 1)
    op.require(not op.attribute("transA") and (bias is None or bias.rank == 1))
    op.require(op.quantized == (weights.op_type == "DequantizeLinear"))
    op.require((tokens := math.prod(x.shape[:-1])) >= _FEWEST_TOKENS)
    op.require_gain(op.has_16_bits or (op.quantized and tokens >= _FEWEST_FOR_8_BITS))
    channels = 0 if op.attribute("transB") else 1
    kernel = rearrange_weights(
        weights, channels, lambda a: a.swapaxes(0, channels)[..., None, None]
    )
    end = op.node.outputs[0]
    if bias is None and (found := _find_bias(op, x, kernel)):
        bias, end = found
    y = op("Conv", x.with_rank(4).permute((0, 3, 1, 2)), kernel, bias)
    set_encoding(y.value, get_encoding(end))
    shape = op.outputs[0].shape
    op.finish(y, lambda result: result.permute((0, 2, 3, 1)).reshape(*shape), end)


def _find_bias(op: Spot, x: Tensor, kernel: Tensor) -> tuple[Tensor, ir.Value] | None:
    """Find the Add of a bias after the product. Give the bias as a Conv takes it, and the sum."""
    product = op.outputs[0]
    addition = get_only_user(product.value)
    if addition is None or get_op(addition) != "Add" or not is_rewritable(addition):
        return None
    other = Tensor(op, get_inputs(addition)[addition.inputs[0] is product.value])
    total = Tensor(op, addition.outputs[0])
    if not is_constant(other) or (values := other.constant) is None:
        return None
    if total.shape != product.shape or not (values.size,) == other.shape[-1:] == kernel.shape[:1]:
        return None
    if (data := get_encoding(x.value)) is None:
        return op.constant(values.ravel()), total.value
    own, last = get_encoding(product.value), get_encoding(total.value)
    if own is None or (last and last.dtype != own.dtype) or stands_for_clip(own):
        return None
    scale = np.asarray(get_constant(kernel.operands[1].value)) * np.float32(data.scale)
    steps = np.rint(values.ravel() / scale.astype(np.float64))
    if not np.abs(steps).max() < _LARGEST_BIAS:
        return None
    inputs = steps.astype(np.int32), scale, np.zeros_like(scale, np.int32)
    return op("DequantizeLinear", *map(op.constant, inputs), axis=0), total.value


LINEAR_AS_CONV = Rewrite("linear-as-conv", frozenset({"Gemm", "MatMul"}), _convolve)
