"""ONNX Runtime's fused attention and rotary embedding, as MatMul and Softmax."""

import itertools

import numpy as np

from qairt._compiler.dialects.forms import accept, refuse
from qairt._compiler.dialects.fused import FUSED
from qairt._graph import layers
from qairt._graph.graphs import get_shape
from qairt._graph.layers import MASKED, append_to_cache, count_axes, get_size, split_heads
from qairt._graph.rules import Site, Tensor

_DESCRIPTION = "written as MatMul and Softmax"
_SETTINGS = "num_heads scale mask_filter_value unidirectional"


@FUSED.rule(
    "com.microsoft:Attention",
    _DESCRIPTION,
    when=accept(
        f"{_SETTINGS} qkv_hidden_sizes",
        inputs=6,
        outputs=2,
        do_rotary=0,
        rotary_embedding_dim=0,
        past_present_share_buffer=0,
    ),
)
def _packed_attention(
    op: Site, x: Tensor, weights: Tensor, *optional: Tensor | None
) -> list[Tensor | None]:
    bias, mask, past, score_bias = (*optional, *[None] * 4)[:4]
    sizes = op.attribute("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    q, k, v = (
        split_heads(
            x @ weights.slice(1, *span) + (bias.slice(0, *span) if bias else 0),
            op.attribute("num_heads"),
        )
        for span in itertools.pairwise([0, *itertools.accumulate(sizes)])
    )
    if past is not None and past.size:
        k, v = append_to_cache(past.pick(0, 0), k), append_to_cache(past.pick(0, 1), v)
    y = _attend(op, q, k, v, mask, score_bias)
    return [y, op.stack([k, v], 0) if op.wants(1) else None]


@FUSED.rule(
    "com.microsoft:MultiHeadAttention", _DESCRIPTION, when=accept(_SETTINGS, inputs=8, outputs=3)
)
def _multi_head_attention(op: Site, q: Tensor, *optional: Tensor | None) -> list[Tensor]:
    k, v, bias, mask, score_bias, past_k, past_v = (*optional, *[None] * 7)[:7]
    if k is None or v is None:
        # The last of them holds the rest too, as [batch, length, heads, 2 or 3, size].
        packed = k or q
        given = [packed.pick(3, index) for index in range(packed.shape[3])]
        q, k, v = [q, *(part.reshape(*part.shape[:2], -1) for part in given)][-3:]
    parts, start = [], 0
    for x in (q, k, v):
        # Keys and values that come in heads are a cache, and have their bias already.
        if count_axes(x) == 3:
            x += bias.slice(0, start, start := start + get_size(x, 2)) if bias else 0
            x = split_heads(x, op.attribute("num_heads"))
        parts.append(x)
    k, v = append_to_cache(past_k, parts[1]), append_to_cache(past_v, parts[2])
    return [_attend(op, parts[0], k, v, mask, score_bias), k, v]


def _attend(
    op: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    scores = layers.score(op, q, k) + (bias or 0)
    if mask is not None:
        masked = max(op.attribute("mask_filter_value", -10000.0), MASKED)
        scores += op.where(_read_mask(op, mask, k), scores.like(0), masked)
    if op.attribute("unidirectional", 0) and (queries := q.shape[2]) > 1:
        scores += np.triu(np.full((queries, k.shape[2]), MASKED), k.shape[2] - queries + 1)
    return layers.join_heads(layers.multiply_groups(op("Softmax", scores, axis=-1), v))


def _read_mask(op: Site, mask: Tensor, k: Tensor) -> Tensor:
    """Find which keys are visible, from a flag for each, or from where they end and start."""
    if (rank := count_axes(mask)) in (2, 3):
        return op("Unsqueeze", mask, [1, 2] if rank == 2 else [1]) > 0
    positions = layers.list_positions(k, 2)
    # EmbedLayerNormalization counts the keys of each row, however many rows there are.
    if mask.op_type == "ReduceSum" or mask.shape == k.shape[:1]:
        return op("Unsqueeze", mask, [1, 2, 3]) > positions
    if mask.shape != (2 * k.shape[0],):
        refuse(f"a mask of shape {list(mask.shape)}")
    ends, starts = mask.reshape(-1, 1, 1, 1).split(0, 2)
    return (ends > positions) & (starts <= positions)


@FUSED.rule(
    "com.microsoft:RotaryEmbedding",
    "written as products with its tables",
    when=accept("interleaved num_heads rotary_embedding_dim", is_packed_batching=0, scale=1.0),
)
def _rotary_embedding(op: Site, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if positions.size == 1:
        positions = positions.reshape(1, 1) + np.arange(x.shape[-2])
    return layers.embed_rotary(op, x, cos, sin, positions)


@FUSED.rule(
    "com.microsoft:GroupQueryAttention",
    _DESCRIPTION,
    when=accept(
        "num_heads kv_num_heads scale softcap causal local_window_size smooth_softmax do_rotary "
        "rotary_interleaved",
        inputs=12,
        qk_norm_epsilon=float(np.float32(1e-6)),
        outputs=3,
        qk_output=0,
        sliding_window_cache=0,
        kv_cache_bit_width=0,
        k_quant_type="NONE",
        v_quant_type="NONE",
    ),
)
def _group_query_attention(op: Site, q: Tensor, *optional: Tensor | None) -> list[Tensor]:
    given = (*optional, *[None] * 11)
    k, v, past_k, past_v, last, total, cos, sin, given_positions, bias, sink = given[:11]
    assert last is not None
    heads, shared = op.attribute("num_heads"), op.attribute("kv_num_heads")
    if k is None or v is None:
        packed = split_heads(q, heads + 2 * shared)
        q, (k, v) = packed.slice(1, 0, heads), packed.slice(1, heads, packed.shape[1]).split(1, 2)
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)
    if k.shape[2] != (queries := q.shape[2]):
        refuse(f"{k.shape[2]} new keys for {queries} queries")

    # A first prompt may be padded on the right, and then has fewer tokens than queries.
    last = last.reshape(-1, 1)
    start = (last + (1 - queries)).at_least(0)
    positions = start + np.arange(queries)
    if op.attribute("do_rotary", 0) and cos and sin:
        tables = cos.take(given_positions or positions), sin.take(given_positions or positions)
        q, k = (layers.rotate(x, *tables, op.attribute("rotary_interleaved", 0)) for x in (q, k))

    keys = _count_keys(op, total, past_k, queries)
    k, v = _write_cache(op, past_k, k, start, keys), _write_cache(op, past_v, v, start, keys)
    scores = layers.cap_scores(op, layers.score(op, q, k))
    if bias is not None:
        scores += bias.pad([0], [keys - bias.shape[3]])
    positions, newest = positions.reshape(-1, 1, queries, 1), last.reshape(-1, 1, 1, 1)
    # How far each key lies out of view. The compiler fails on some comparisons of these shapes.
    beyond = np.arange(keys) - (positions.at_most(newest) if op.attribute("causal", 1) else newest)
    if (window := op.attribute("local_window_size", -1)) >= 0:
        beyond = beyond.at_least(positions - (np.arange(keys) + window - 1))
    scores += beyond.at_least(0).at_most(1).cast(scores.dtype) * MASKED
    if sink or op.attribute("smooth_softmax", 0) == 1:
        # One more score takes its share of the probability, and has no value.
        extra = (sink or scores.like(0)).reshape(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = op.concat([scores, extra], 3)
    weights = op("Softmax", scores, axis=-1).slice(3, 0, keys)
    return [layers.join_heads(layers.multiply_groups(weights, v)), k, v]


def _count_keys(op: Site, total: Tensor | None, past: Tensor | None, queries: int) -> int:
    """Count the places in the new cache, which grows only if the old one is too short."""
    assert total is not None
    if total.constant is None:
        if declared := next(filter(None, map(get_shape, op.node.outputs[1:3])), None):
            return declared[2]
        if past is None:
            return queries
    return max(op.integers(total)[0], past.shape[2] if past else 0)


def _write_cache(op: Site, past: Tensor | None, new: Tensor, start: Tensor, keys: int) -> Tensor:
    """Give a cache of `keys` places: the old ones up to `start`, then the new ones, then zeros."""
    joined, added = append_to_cache(past, new), new.shape[2]
    held = joined.shape[2] - added
    if not held:
        return new.pad([0, 0], [keys - added, 0])
    places = start.like(np.arange(keys)[None])
    offsets = places - start
    sources = op.where(offsets < 0, places, offsets.at_most(added) + held)
    rows = joined.pad([0, 0], [1, 0]).split(0, new.shape[0])
    return op.concat([row.take(sources.pick(0, n), 2) for n, row in enumerate(rows)], 0)
