"""Takes the Transpose before a classifier into its weights."""

import math

from qairt._compiler.speed.quantizers import get_encoding, is_rewritable, set_encoding
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant, rearrange_weights
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import get_op


def _flatten_channels_last(
    op: Spot, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> None:
    """Flatten an image as the NPU holds it, by a Transpose that cancels the provider's."""
    op.require(x.rank == weights.rank == 2 and is_constant(weights) and not op.attribute("transA"))
    op.require(x.op_type in ("Flatten", "Reshape") and len(weights.value.uses()) == 1)
    image, flattening = x.operands[0], x.value.producer()
    op.require(flattening and is_rewritable(flattening) and get_only_user(x.value))
    op.require(image.rank == 4 and image.shape[0] == x.shape[0])
    op.require(get_op(look_behind(image.value, traits.UNARY)) in traits.IMAGE_FILTERS)
    channels, pixels = image.shape[1], math.prod(image.shape[2:])
    op.require(min(channels, pixels) > 1)
    op.require_gain(op.quantized)
    outputs = 0 if op.attribute("transB") else 1

    def turn(array: Array) -> Array:
        planes = array.swapaxes(0, outputs).reshape(-1, channels, pixels)
        return planes.swapaxes(1, 2).reshape(len(planes), -1)

    turned = rearrange_weights(weights, outputs, turn)
    rows = image.move_axis(1, -1).reshape(*x.shape)
    fields = {name: op.attribute(name) for name in ("alpha", "beta")}
    y = op("Gemm", rows, turned, bias, transB=1, **fields)
    set_encoding(y.value, get_encoding(op.node.outputs[0]))
    op.replace([y])


FOLD_TRANSPOSES = Rewrite("fold-transposes", frozenset({"Gemm", "MatMul"}), _flatten_channels_last)
