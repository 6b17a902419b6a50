"""Stores 8-bit weights as 4 bits and a factor for each block (LPBQ), wherever that is exact.

Up to here such weights are ordinary integers with a scale for each channel, so that no other pass
has to know of blocks. Only their values tell them apart.
"""

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array
from qairt._formats.encodings import LARGEST_FACTOR
from qairt._graph.encodings import count_bits, is_symmetric
from qairt._graph.graphs import get_constant
from qairt._graph.passes import PassContext
from qairt._graph.rules import RuleSet, Site, Tensor
from qairt._graph.weights import find_block_axis

_FIRST_OPSET_WITH_BLOCKS = 21
# The NPU is wrong for blocks of 8. A binary with blocks of 64 or 128 crashes for some counts of
# them, so such blocks are stored as several of 32 with the same factor.
_SIZES = (32, 16)
_RULES = RuleSet("pack-blocks")


def pack_blocks(model: ir.Model) -> None:
    if model.opset_imports.get("", 0) >= _FIRST_OPSET_WITH_BLOCKS:
        _RULES.apply(model, PassContext())


def _has_16_bits(op: Site) -> bool:
    """The kernels for blocks exist for no other activations."""
    return all(count_bits(each) == 16 for each in op.require_encodings())


@_RULES.rule("Conv Gemm MatMul", "stored in blocks", when=_has_16_bits)
def _pack(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    maker, axis = weights.value.producer(), find_block_axis(op.node)
    if axis is None or maker is None or not is_symmetric(weights.value):
        return None
    stored, scale = map(get_constant, maker.inputs[:2])
    if stored is None or scale is None or stored.dtype != np.int8:
        return None
    if scale.size > 1 and maker.attributes.get_int("axis", 1) % stored.ndim != 1 - axis:
        return None
    by_channel = stored.swapaxes(1, axis).reshape(stored.shape[1 - axis], -1)
    if (found := _factorize(by_channel)) is None:
        return None
    steps, scales = found[0], (found[1] * scale.reshape(-1, 1)).astype(np.float32)
    is_matmul, size = op.node.op_type == "MatMul", steps.shape[1] // scales.shape[1]
    arrays = (steps, scales, np.zeros(scales.shape, steps.dtype))
    inputs = (op.constant(a.T.copy() if is_matmul else a[..., None, None]) for a in arrays)
    packed = op("DequantizeLinear", *inputs, axis=int(not is_matmul), block_size=size)
    if x.rank == 1:
        return (x.reshape(1, -1) @ packed).reshape(-1)
    if op.node.op_type != "Gemm":
        return op.again(x, packed, bias)
    # The provider would compute a Gemm with blocks in floating point.
    return op("Conv", x.reshape(*x.shape, 1, 1), packed, bias).reshape(*op.outputs[0].shape)


def _factorize(rows: Array) -> tuple[Array, Array] | None:
    """Find the 4-bit steps and the factors of the largest blocks that give these rows exactly."""
    for size in _SIZES:
        # The first row rules out nearly all weights.
        if _divide(rows[:1], size) and (found := _divide(rows, size)):
            return found
    return None


def _divide(rows: Array, size: int) -> tuple[Array, Array] | None:
    blocks = rows.reshape(len(rows), -1, size).astype(np.int16)
    common, candidates = np.gcd.reduce(blocks, 2), np.arange(1, LARGEST_FACTOR + 1, dtype=np.int16)
    factors = (candidates * (common[..., None] % candidates == 0)).max(2)
    steps = blocks // factors[..., None]
    # The provider finds a channel's scale again by dividing the largest of its blocks'.
    if steps.min() < -8 or steps.max() > 7 or (factors.max(1) < LARGEST_FACTOR).any():
        return None
    return steps.reshape(rows.shape).astype(ir.DataType.INT4.numpy()), factors
