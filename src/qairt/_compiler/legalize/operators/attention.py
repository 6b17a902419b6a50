"""Attention and rotary embeddings, ONNX's and ONNX Runtime's, as MatMul and Softmax."""

import functools
import itertools
import math
import operator

import numpy as np

from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

ATTENTION = RuleSet("rewrite-attention")

# Far below any score, yet two of them add up within fp16, which has no infinity on the NPU.
_MASKED = -30000.0
# A float mask is quantized down to this, and so keeps fine steps for its other values.
_MASKED_IN_INTEGERS = -100.0


def _split_heads(x: Tensor, count: int) -> Tensor:
    """Turn [batch, length, heads * size] into [batch, heads, length, size]."""
    return x.reshape(*x.shape[:2], count, -1).transpose(0, 2, 1, 3)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def _multiply_groups(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b, where each head of b serves several heads of a, without repeating b."""
    batch, heads, rows, _ = a.shape
    return (a.reshape(batch, b.shape[1], -1, a.shape[3]) @ b).reshape(batch, heads, rows, -1)


def _score(op: Site, q: Tensor, k: Tensor) -> Tensor:
    scale = op.attribute("scale") or 1 / math.sqrt(q.shape[3])
    return _multiply_groups(q * scale, k.transpose(0, 1, 3, 2))


def _append(op: Site, past: Tensor | None, new: Tensor) -> Tensor:
    return op.concat([past, new], 2) if past and past.size else new


@ATTENTION.rule(
    "Attention",
    "written as MatMul and Softmax",
    fault="the provider's Attention ignores windows and mishandles some masks",
)
def _attention(op: Site, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> list[Tensor]:
    mask, past_k, past_v, lengths = (*optional, *[None] * 4)[:4]
    is_flat = q.rank == 3
    if is_flat:
        q = _split_heads(q, op.attribute("q_num_heads"))
        k, v = (_split_heads(x, op.attribute("kv_num_heads")) for x in (k, v))
    k, v = _append(op, past_k, k), _append(op, past_v, v)
    keys = k.shape[2]

    raw = capped = _score(op, q, k)
    if cap := op.attribute("softcap", 0.0):
        capped = op("Tanh", raw / cap) * cap
    allowed = _list_conditions(op, q.shape[2], keys, past_k.shape[2] if past_k else 0, lengths)
    bias, masked = None, _MASKED
    if mask is not None:
        mask = mask.with_rank(4)
        if mask.dtype == bool:
            mask = mask.pad([0], [keys - mask.shape[3]])
            allowed.append(mask)
        else:
            masked = _MASKED_IN_INTEGERS if op.awaits_quantizing else _MASKED
            bias = mask.cast(raw.dtype).at_least(masked).pad([0], [keys - mask.shape[3]], masked)
    if allowed:
        visible = functools.reduce(operator.and_, allowed)
        bias = op.where(visible, bias or raw.like(0), masked)

    biased = capped + (bias or 0)
    weights = op("Softmax", biased, axis=-1)
    if bias is not None and (mask or lengths or not _sees_a_key(allowed)):
        # A query that may see no key gives zeros.
        weights *= (bias.reduce("Max", [-1]) > masked).cast(weights.dtype)
    y = _multiply_groups(weights.cast(v.dtype), v).cast(q.dtype)
    stage = (raw, capped, biased, weights)[op.attribute("qk_matmul_output_mode", 0)]
    return [_join_heads(y) if is_flat else y, k, v, stage]


def _sees_a_key(allowed: list[Tensor]) -> bool:
    masks = [np.asarray(mask.constant) for mask in allowed]
    return bool(functools.reduce(np.logical_and, masks).any(axis=-1).all())


def _list_conditions(
    op: Site, queries: int, keys: int, past: int, lengths: Tensor | None
) -> list[Tensor]:
    """List the conditions on positions under which a query sees a key."""
    ahead = op.constant(np.arange(keys) - np.arange(queries)[:, None] - past, np.int64)
    conditions = []
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        conditions.append(lengths > np.arange(keys))
        ahead = ahead - (lengths - queries)
    right = 0 if op.attribute("is_causal", 0) else op.attribute("right_window_size", -1)
    if right >= 0:
        conditions.append(ahead <= right)
    if (left := op.attribute("left_window_size", -1)) >= 0:
        conditions.append(ahead >= -left)
    return conditions


@ATTENTION.rule("com.microsoft:Attention", "written as MatMul and Softmax")
def _packed_attention(
    op: Site, x: Tensor, weights: Tensor, *optional: Tensor | None
) -> list[Tensor | None]:
    bias, mask, past, score_bias = (*optional, *[None] * 4)[:4]
    if op.attribute("do_rotary", 0) or op.attribute("past_present_share_buffer", 0):
        raise _refuse("rotary embedding or a shared cache buffer")
    sizes = op.attribute("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    projected, count = x @ weights + (bias or 0), op.attribute("num_heads")
    q, k, v = (
        _split_heads(projected.slice(2, end - size, end), count)
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    )
    if past is not None and past.size:
        k, v = _append(op, past.pick(0, 0), k), _append(op, past.pick(0, 1), v)
    y = _attend(op, q, k, v, mask, score_bias)
    return [y, op.stack([k, v], 0) if op.wants(1) else None]


@ATTENTION.rule("com.microsoft:MultiHeadAttention", "written as MatMul and Softmax")
def _multi_head_attention(op: Site, q: Tensor, *optional: Tensor | None) -> list[Tensor]:
    k, v, bias, mask, score_bias, past_k, past_v = (*optional, *[None] * 7)[:7]
    if k is None or v is None or any(optional[7:]) or op.wants(3):
        raise _refuse("packed inputs, a shared cache buffer or the output `qk`")
    parts, start = [], 0
    for x in (q, k, v):
        # Keys and values that come in heads are a cache, and have their bias already.
        if x.rank == 3:
            x += bias.slice(0, start, start + x.shape[2]) if bias else 0
            start += x.shape[2]
            x = _split_heads(x, op.attribute("num_heads"))
        parts.append(x)
    k, v = _append(op, past_k, parts[1]), _append(op, past_v, parts[2])
    return [_attend(op, parts[0], k, v, mask, score_bias), k, v]


def _attend(
    op: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    scores = _score(op, q, k) + (bias or 0)
    masked = max(op.attribute("mask_filter_value", -10000.0), _MASKED)
    if mask is not None:
        if mask.shape == (batch,):
            visible = mask.reshape(-1, 1, 1, 1) > np.arange(keys)
        elif mask.rank in (2, 3):
            visible = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1]) > 0
        else:
            raise _refuse(f"a mask of shape {list(mask.shape)}")
        scores += op.where(visible, scores.like(0), masked)
    if op.attribute("unidirectional", 0) and queries > 1:
        scores += np.triu(np.full((queries, keys), _MASKED), keys - queries + 1)
    return _join_heads(_multiply_groups(op("Softmax", scores, axis=-1), v))


def _refuse(feature: str) -> Obstacle:
    return Obstacle(
        f"ONNX Runtime's fused attention is not rewritten when it has {feature}",
        "Use the model as exported, before ONNX Runtime's optimizer fused it.",
    )


@ATTENTION.rule("RotaryEmbedding", "written as products with its tables")
def _rotary_embedding(
    op: Site, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None
) -> Tensor:
    rotated = op.attribute("rotary_embedding_dim", 0) or 2 * cos.shape[-1]
    heads = x
    if x.rank == 3:
        heads = _split_heads(x, op.attribute("num_heads", 0) or x.shape[2] // rotated)
    cos, sin = (
        (table.take(positions) if positions else table).slice(2, 0, rotated // 2).unsqueeze(1)
        for table in (cos, sin)
    )
    if interleaved := op.attribute("interleaved", 0):
        a, b = heads.slice(3, 0, rotated, 2), heads.slice(3, 1, rotated, 2)
    else:
        a, b = heads.slice(3, 0, rotated).split(3, 2)
    y = op.concat([a * cos - b * sin, a * sin + b * cos], 3)
    if interleaved:
        y = y.take(np.arange(rotated).reshape(2, -1).T.ravel(), 3)
    if rotated < heads.shape[3]:
        y = op.concat([y, heads.slice(3, rotated, heads.shape[3])], 3)
    return _join_heads(y) if x.rank == 3 else y


@ATTENTION.rule("com.microsoft:RotaryEmbedding", "written as products with its tables")
def _microsoft_rotary(op: Site, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if op.attribute("is_packed_batching", 0):
        raise _refuse("packed batches")
    if positions.size == 1:
        positions = positions.reshape(1, 1) + np.arange(x.shape[-2])
    return _rotary_embedding(op, x, cos, sin, positions)
