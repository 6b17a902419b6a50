"""Builds the layers that several rules write: norms, and the parts of attention.

Those that leave the batch and the length alone also work where these are open.
"""

import math

import numpy as np

from qairt._graph.builder import Tensor
from qairt._graph.graphs import get_shape
from qairt._graph.inference import NoMatchError
from qairt._graph.site import Site

EPSILON = 1e-5
MASKED = -30000.0
"""Far below any score, yet two of them add up within fp16, which has no infinity on the NPU."""


def count_axes(x: Tensor) -> int:
    """Give the rank of a tensor whose sizes may be open."""
    if x.value.shape is None:
        raise NoMatchError(x.value.name)
    return len(x.value.shape)


def get_size(x: Tensor, axis: int) -> int:
    """Get one size of a tensor whose others may be open."""
    size = None if x.value.shape is None else x.value.shape[axis]
    if not isinstance(size, int):
        raise NoMatchError(x.value.name)
    return size


def list_positions(x: Tensor, axis: int) -> Tensor:
    """List the positions along an axis whose size may be open, as int32."""
    op = x.builder
    if get_shape(x.value) is not None:
        return op.constant(np.arange(x.shape[axis]), np.int32)
    size = op("Gather", op("Shape", x), op.constant(axis, np.int64))
    return op("Range", size.like(0), size, size.like(1)).cast(np.int32)


def normalize(
    x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, is_centred: bool = True
) -> Tensor:
    """Apply a layer norm to the last axis; if not centred, an RMS norm, which has no bias."""
    if is_centred:
        return x.builder("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)
    op_type = "RMSNormalization" if x.builder.opset >= 23 else "SimplifiedLayerNormalization"
    return x.builder(op_type, x, scale, axis=-1, epsilon=epsilon)


def normalize_groups(op: Site, x: Tensor, groups: int, scale: Tensor, bias: Tensor) -> Tensor:
    """Apply a group norm to axis 1. `scale` and `bias` have a value for each channel or group."""
    rows = x.reshape(x.shape[0], groups, -1)
    ones, zeros = x.like(np.ones(groups)), x.like(np.zeros(groups))
    epsilon = op.attribute("epsilon", EPSILON)
    normal = op("InstanceNormalization", rows, ones, zeros, epsilon=epsilon)
    parts = normal.reshape(x.shape[0], scale.size, -1)
    return (parts * scale.reshape(-1, 1) + bias.reshape(-1, 1)).reshape(*x.shape)


def split_heads(x: Tensor, count: int) -> Tensor:
    """Turn [batch, length, heads * size] into [batch, heads, length, size]."""
    if get_shape(x.value) is not None:
        return x.reshape(*x.shape[:2], count, -1).transpose(0, 2, 1, 3)
    return x.builder("Reshape", x, [0, 0, count, get_size(x, 2) // count]).permute((0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    if get_shape(x.value) is not None:
        return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)
    return x.builder("Reshape", x.permute((0, 2, 1, 3)), [0, 0, get_size(x, 1) * get_size(x, 3)])


def multiply_groups(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b, where each head of b serves several heads of a, without repeating b."""
    if get_size(a, 1) == get_size(b, 1):
        return a @ b
    batch, heads, rows, _ = a.shape
    return (a.reshape(batch, b.shape[1], -1, a.shape[3]) @ b).reshape(batch, heads, rows, -1)


def score(op: Site, q: Tensor, k: Tensor) -> Tensor:
    """Multiply queries by keys, with the node's `scale`."""
    scale = op.attribute("scale") or 1 / math.sqrt(get_size(q, 3))
    turned = k.transpose(0, 1, 3, 2) if get_shape(k.value) else k.permute((0, 1, 3, 2))
    return multiply_groups(q * scale, turned)


def cap_scores(op: Site, scores: Tensor) -> Tensor:
    cap: float = op.attribute("softcap", 0.0)
    return op("Tanh", scores / cap) * cap if cap else scores


def append_to_cache(past: Tensor | None, new: Tensor) -> Tensor:
    return new.builder.concat([past, new], 2) if past and past.size else new


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply a rotary embedding. The tables are [batch, length, half of what is rotated]."""
    op, rotated = heads.builder, 2 * cos.shape[2]
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if interleaved:
        a, b = heads.slice(3, 0, rotated, 2), heads.slice(3, 1, rotated, 2)
    else:
        a, b = heads.slice(3, 0, rotated).split(3, 2)
    y = op.concat([a * cos - b * sin, a * sin + b * cos], 3)
    if interleaved:
        y = y.take(np.arange(rotated).reshape(2, -1).T.ravel(), 3)
    if rotated < heads.shape[3]:
        y = op.concat([y, heads.slice(3, rotated, heads.shape[3])], 3)
    return y


def embed_rotary(op: Site, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Tensor:
    """Compute a RotaryEmbedding node: ONNX's and ONNX Runtime's have the same attributes."""
    rotated = op.attribute("rotary_embedding_dim", 0) or 2 * cos.shape[-1]
    heads = x
    if x.rank == 3:
        heads = split_heads(x, op.attribute("num_heads", 0) or x.shape[2] // rotated)
    cos, sin = (
        (table.take(positions) if positions else table).slice(2, 0, rotated // 2)
        for table in (cos, sin)
    )
    y = rotate(heads, cos, sin, op.attribute("interleaved", 0))
    return join_heads(y) if x.rank == 3 else y
