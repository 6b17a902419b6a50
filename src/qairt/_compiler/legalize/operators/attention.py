"""ONNX's Attention and RotaryEmbedding, as MatMul and Softmax."""

import functools
import operator

import numpy as np

from qairt._graph import layers
from qairt._graph.layers import MASKED, append_to_cache, split_heads
from qairt._graph.rules import RuleSet, Site, Tensor

ATTENTION = RuleSet("rewrite-attention")

# A float mask is quantized down to this, and so keeps fine steps for its other values.
_MASKED_IN_INTEGERS = -100.0


@ATTENTION.rule(
    "Attention",
    "written as MatMul and Softmax",
    fault="the provider's Attention ignores windows and mishandles some masks",
)
def _attention(op: Site, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None) -> list[Tensor]:
    mask, past_k, past_v, lengths = (*optional, *[None] * 4)[:4]
    is_flat = q.rank == 3
    if is_flat:
        q = split_heads(q, op.attribute("q_num_heads"))
        k, v = (split_heads(x, op.attribute("kv_num_heads")) for x in (k, v))
    k, v = append_to_cache(past_k, k), append_to_cache(past_v, v)
    keys = k.shape[2]

    raw = layers.score(op, q, k)
    capped = layers.cap_scores(op, raw)
    allowed = _list_conditions(op, q.shape[2], keys, past_k.shape[2] if past_k else 0, lengths)
    bias, masked = None, MASKED
    if mask is not None:
        mask = mask.with_rank(4)
        if mask.dtype == bool:
            mask = mask.pad([0], [keys - mask.shape[3]])
            allowed.append(mask)
        else:
            masked = _MASKED_IN_INTEGERS if op.awaits_quantizing else MASKED
            bias = mask.cast(raw.dtype).at_least(masked).pad([0], [keys - mask.shape[3]], masked)
    if allowed:
        visible = functools.reduce(operator.and_, allowed)
        bias = op.where(visible, bias or raw.like(0), masked)

    biased = capped + (bias or 0)
    weights = op("Softmax", biased, axis=-1)
    if bias is not None and (mask or lengths or not _sees_a_key(allowed)):
        # A query that may see no key gives zeros.
        weights *= (bias.reduce("Max", [-1]) > masked).cast(weights.dtype)
    y = layers.multiply_groups(weights.cast(v.dtype), v).cast(q.dtype)
    stage = (raw, capped, biased, weights)[op.attribute("qk_matmul_output_mode", 0)]
    return [layers.join_heads(y) if is_flat else y, k, v, stage]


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


ATTENTION.rule("RotaryEmbedding", "written as products with its tables")(layers.embed_rotary)
