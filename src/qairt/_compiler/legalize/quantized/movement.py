"""Operators that pad, join or rearrange a quantized tensor, and that lose its values on the NPU."""

import itertools
import math

import numpy as np

from qairt._compiler.legalize.operators.indexing import wrap_indices
from qairt._compiler.legalize.operators.layout import add_border, read_padding
from qairt._compiler.legalize.quantized.neighbours import TRANSPARENT, find_origin, list_steps_back
from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array
from qairt._graph.encodings import span
from qairt._graph.expressions import find_readers, look_ahead
from qairt._graph.graphs import get_constant, get_op, get_producer, read_encoding
from qairt._graph.rounding import requantize, store
from qairt._graph.rules import RuleSet, Site, Tensor

MOVEMENT = RuleSet("rewrite-quantized")

_CONVERTING = traits.ABSORBING | traits.CLIPPING
# As measured on the emulator, a Concat does not convert what comes from these.
_PICKING = traits.REPEATS | traits.SLICES | {"Gather", "Pad", "ReduceMax", "ReduceMin"}
_LONGEST_SOUND_GATHER = 31
_MOST_FROM_ODD_ROWS = 256
_SHORT_ROWS = (2, 4, 8, 16)


@MOVEMENT.rule(
    "Pad",
    "written as Concat",
    fault="the NPU leaves other values in the padding, such as those that a Slice cut off",
)
def _pad(
    op: Site, x: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None
) -> Tensor | None:
    _, result = op.require_encodings()
    if op.attribute("mode", "constant") != "constant":
        return None
    padding = read_padding(op, x, pads, axes)
    value = op.known(fill).item() if fill and fill.size else 0
    if min(map(min, padding)) < 0 or not any(map(any, padding)):
        return None
    # Zeros around an image cost nothing, as the compiler gives them to the layer that follows.
    readers = set(map(get_op, find_readers(op.node.outputs[0])))
    is_filtered = readers and readers <= traits.IMAGE_FILTERS
    is_margin = is_filtered and not value and not np.any(padding[:2])
    if is_margin and find_origin(x) not in ("Concat", "Pad", "Slice", "Split"):
        return None
    border = np.clip(value, *find_real_range(result))
    return add_border(op, requantize(x, result), padding, x.like(border))


@MOVEMENT.rule("Transpose", "joined with the Transpose before it")
def _join_transposes(op: Site, x: Tensor) -> Tensor | None:
    # Where ONNX Runtime cancels two, it leaves quantizers that belong to no node.
    (own, result), order = op.require_encodings(), list(op.attribute("perm", range(x.rank)[::-1]))
    if own != result:
        return None
    earlier = list_steps_back(x, TRANSPARENT)[2:3]
    first = get_producer(earlier[0].value, "Transpose") if earlier else None
    if first and (source := earlier[0].operands[0]).encoding == own:
        before = first.attributes.get_ints("perm", range(x.rank)[::-1])
        return source.transpose(*(before[axis] for axis in order))
    return x if order == sorted(order) else None


@MOVEMENT.rule("Slice", "taken before the Transpose that it shares with another Slice")
def _slice_first(
    op: Site, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor | None:
    # ONNX Runtime may move such a Transpose past both to cancel a later one, and
    # part them from their quantizers.
    own, earlier = x.require_encoding(), list_steps_back(x, TRANSPARENT)[2:3]
    first = get_producer(earlier[0].value, "Transpose") if earlier else None
    if first is None or (source := earlier[0].operands[0]).encoding != own:
        return None
    cuts = [user for user in find_readers(first.outputs[0]) if get_op(user) == "Slice"]
    later = (user for cut in cuts for user in find_readers(cut.outputs[0]))
    if len(cuts) < 2 or "Transpose" not in map(get_op, later):
        return None
    order = list(first.attributes.get_ints("perm", range(x.rank)[::-1]))
    moved = [order[axis] for axis in (op.integers(axes) if axes else range(starts.size))]
    return op.again(source, starts, ends, starts.like(np.array(moved)), steps).permute(order)


@MOVEMENT.rule("QuantizeLinear", "removed, since it restores the integers before it")
def _drop_quantizer(op: Site, x: Tensor, *_: Tensor | None) -> Tensor | None:
    is_same = x.require_encoding() == read_encoding(op.node, "QuantizeLinear")
    return x.operands[0] if is_same and not _is_output(x) else None


def _is_output(x: Tensor) -> bool:
    """Whether the graph gives a tensor out in a quantized form."""
    return any(each.is_graph_output() for each in look_ahead(x.value, traits.QUANTIZERS)[1:])


@MOVEMENT.rule("Transpose", "written as a swap of two merged axes")
def _swap_merged_axes(op: Site, x: Tensor) -> Tensor | None:
    # ONNX Runtime takes these orders for changes of layout, and moves them past the last quantizer.
    op.require_encodings()
    order = list(op.attribute("perm", ()))
    is_from_input = order in ([0, 2, 3, 1], [0, 3, 1, 2]) and not find_origin(x)
    if not (order == [0, 2, 1] or is_from_input) or not _is_output(op.outputs[0]):
        return None
    merged = x.reshape(1, x.shape[0], math.prod(x.shape[1 : order[1]]), -1)
    return merged.transpose(0, 1, 3, 2).reshape(*op.outputs[0].shape)


@MOVEMENT.rule(
    "Gather",
    "its axis is moved to the end",
    fault="the NPU's Gather is wrong from the 32nd of short rows on",
)
def _gather_columns(op: Site, x: Tensor, indices: Tensor) -> Tensor | None:
    if not x.encoding or indices.size <= _LONGEST_SOUND_GATHER:
        return None
    axis = op.attribute("axis", 0) % x.rank
    if math.prod(x.shape[axis + 1 :]) not in _SHORT_ROWS:
        return None
    columns = x.around(axis).transpose(0, 2, 1).take(indices.reshape(-1), 2)
    return columns.transpose(0, 2, 1).reshape(*op.outputs[0].shape)


@MOVEMENT.rule(
    "Gather",
    "its rows are given an even length",
    fault="the NPU's 8-bit Gather is wrong if it takes over 256 elements from rows of odd length",
)
def _lengthen_rows(op: Site, x: Tensor, indices: Tensor) -> Tensor | None:
    x.require_encoding(bits=8)
    axis = op.attribute("axis", 0) % x.rank
    length = x.shape[axis]
    is_of_rows = math.prod(x.shape[axis + 1 :]) == 1 and x.size > length
    if not is_of_rows or length % 2 == 0 or indices.size <= _MOST_FROM_ODD_ROWS:
        return None
    # Indices that are computed already count from the start.
    positions = indices if indices.constant is None else wrap_indices(op, indices, length)
    return op.again(op.concat([x, x.slice(axis, 0, 1)], axis), positions)


@MOVEMENT.rule(
    "Concat",
    "written as Tile",
    fault="the NPU multiplies wrongly by a column that is joined to itself",
)
def _tile_column(op: Site, *parts: Tensor) -> Tensor | None:
    x, (_, result) = parts[0], op.require_encodings()
    if len(parts) < 3 or any(part.value is not x.value for part in parts):
        return None
    axis = op.attribute("axis") % x.rank
    repeats = [len(parts) if each == axis else 1 for each in range(x.rank)]
    return op("Tile", requantize(x, result), repeats)


@MOVEMENT.rule(
    "Concat",
    "its parts are first brought to the encoding of its result",
    fault="the NPU skips or botches the conversion of a part that no layer has computed",
)
def _convert_parts(op: Site, *parts: Tensor) -> Tensor | None:
    _, result = op.require_encodings()
    converted = [requantize(x, result) if _is_only_moved(x) else x for x in parts]
    return op.again(*converted) if op.nodes else None


def _is_only_moved(x: Tensor) -> bool:
    """Whether a tensor was picked, moved or converted, and has no layer that could convert it."""
    operators = [step.op_type for step in list_steps_back(x, TRANSPARENT)]
    if ("QuantizeLinear", "DequantizeLinear") in itertools.pairwise(operators):
        return True
    origin = find_origin(x)
    is_direct = traits.QUANTIZERS.issuperset(operators)
    return origin in _PICKING or not (is_direct or origin in _CONVERTING)


@MOVEMENT.rule(
    "Concat",
    "its constant border is given an encoding of its own",
    fault="the compiler makes a Pad of it, and leaves other values in the padding",
)
def _reencode_border(op: Site, *parts: Tensor) -> Tensor | None:
    _, result = op.require_encodings()

    def set_apart(x: Tensor) -> Tensor:
        values = _find_rounded_constant(x)
        if values is None or x.encoding != result or np.ptp(values):
            return x
        value = float(values.flat[0])
        # The range is three times what it must be, and so unlike the result's.
        reach = 3 * value or result.scale
        return store(op, values, span(min(reach, 0), max(reach, 0), result.dtype))

    separate = list(map(set_apart, parts))
    return op.again(*separate) if op.nodes else None


def _find_rounded_constant(x: Tensor) -> Array | None:
    """Find the contents of a constant, which may be stored as floats and rounded by the graph."""
    earlier = list_steps_back(x, traits.QUANTIZERS)
    return get_constant(earlier[1].operands[0].value) if len(earlier) == 2 else x.constant
