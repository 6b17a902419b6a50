"""Quantized operators that read, write or find positions."""

import numpy as np

from qairt._compiler.legalize.operators.indexing import wrap_indices
from qairt._core.fixed_point import find_real_range
from qairt._graph.encodings import list_levels, span
from qairt._graph.rounding import count_levels, requantize, store
from qairt._graph.rules import RuleSet, Site, Tensor

INDICES = RuleSet("rewrite-quantized")


@INDICES.rule(
    "Gather",
    "negative indices are made to count from the start",
    fault="the NPU's integer Gather misreads negative indices",
)
def _gather(op: Site, x: Tensor, indices: Tensor) -> Tensor | None:
    is_our_own = op.was_added_by(INDICES.name) or op.was_added_by("fit-quantized-ranges")
    if x.op_type != "DequantizeLinear" or indices.constant is not None or is_our_own:
        return None
    positive = wrap_indices(op, indices, x.shape[op.attribute("axis", 0)])
    return None if positive is indices else op.again(x, positive)


@INDICES.rule(
    "Cast",
    "looked up in a table of all its results",
    fault="the NPU casts -1, -2, -4 and so on from 16 bits to one more",
)
def _cast(op: Site, x: Tensor) -> Tensor | None:
    levels, target = list_levels(x.require_encoding(bits=16)), op.outputs[0].dtype
    if target.kind != "i" or levels[0] > -1 or np.abs(levels).max() >= 2**31:
        return None
    return op.constant(levels, np.int32).take(count_levels(x)).cast(target)


@INDICES.rule("TopK", "its input's levels are ranked as 32-bit integers")
def _top_k(op: Site, x: Tensor, count: Tensor) -> list[Tensor] | None:
    if op.has_floats:
        return None
    own = x.require_encoding()
    levels, indices = op.again_with_all_outputs([count_levels(x), count])
    return [store(op, list_levels(own), own).take(levels), indices]


@INDICES.rule(
    "ScatterElements",
    "its inputs are first brought to the encoding of its result",
    fault="the NPU copies the integers of the updates, whatever their encoding",
)
def _convert_updates(op: Site, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    _, result = op.require_encodings()
    if op.attribute("reduction", "none") != "none":
        return None
    inputs = requantize(data, result), indices, requantize(updates, result)
    return op.again(*inputs) if op.nodes else None


@INDICES.rule("ScatterElements ScatterND", "computed on its inputs' levels, as 32-bit integers")
def _scatter_levels(op: Site, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    reduction = op.attribute("reduction", "none")
    is_native = op.op_type == "ScatterElements" and reduction == "none"
    if op.has_floats or is_native or reduction == "mul":
        return None
    shared = result = op.require_result_encoding()
    if reduction == "add":  # Terms that cancel may lie outside the result's range.
        ends = [
            find_real_range(e) for e in (result, *map(Tensor.require_encoding, (data, updates)))
        ]
        shared = span(np.min(ends), np.max(ends), result.dtype)
    before, new = (count_levels(requantize(x, shared)) for x in (data, updates))
    levels = list_levels(shared)
    if reduction == "add":
        zero = int(np.abs(levels).argmin())
        after = op.again(before, indices, new - zero).clip(0, levels.size - 1)
    else:
        after = op.again(before, indices, new)
    return store(op, levels, result).take(after)
