"""Operators that the NPU gets wrong, or cannot compile, only on integers."""

import itertools
import math
from collections.abc import Set

import numpy as np
import onnx_ir as ir

from qairt._compiler.graphs import constant_of, operator_of, quantization_of
from qairt._compiler.repairs.operators.layout import bordered, padding_of
from qairt._compiler.repairs.operators.reductions import reduced_axes
from qairt._compiler.repairs.operators.windows import windows_of
from qairt._compiler.repairs.rewriting.encodings import (
    ABSORBING,
    dequantizer_of,
    has_one_scale,
    is_symmetric,
)
from qairt._compiler.repairs.rewriting.rounding import (
    WITHIN_FP16,
    copy,
    count_bits,
    find_encoding,
    find_encodings,
    measure_peak,
    measure_range,
    requantize,
    round_to,
    span,
    store,
    widen,
)
from qairt._compiler.repairs.rewriting.rules import RuleSet
from qairt._compiler.repairs.rewriting.site import Site
from qairt._compiler.repairs.rewriting.tensor import Tensor
from qairt._formats.tensors import Array

QUANTIZED = RuleSet("rewrite-quantized")

_QUANTIZERS = frozenset({"DequantizeLinear", "QuantizeLinear"})
# The compiler may drop any of these from between two nodes, and then merge the two.
_TRANSPARENT = _QUANTIZERS | {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_CONVERTING = ABSORBING | {"Clip", "Relu"}
_FILTERS = frozenset({"AveragePool", "Conv", "ConvTranspose"})
_ON_IMAGES = frozenset({"AveragePool", "Conv", "MaxPool"})
_LONGEST_SOUND_GATHER = 31
_STEEPEST_SLOPE = 8
_SHORT_ROWS = (2, 4, 8, 16)


def _list_steps_back(x: Tensor, operators: Set[str]) -> list[ir.Node]:
    """The chain of such operators that leads to a tensor, last first."""
    found, node = [], x.value.producer()
    while node is not None and operator_of(node) in operators:
        found.append(node)
        node = node.inputs[0] and node.inputs[0].producer()
    return found


def _find_origin(x: Tensor) -> str:
    """The operator that computed the values of a tensor; empty for an input of the model."""
    earlier = _list_steps_back(x, _TRANSPARENT)
    value = earlier[-1].inputs[0] if earlier else x.value
    node = value and value.producer()
    return operator_of(node) if node else ""


def _list_readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a tensor, or what its quantizers make of it."""
    users = value.consumers()
    quantizers = [user for user in users if operator_of(user) in _QUANTIZERS]
    return [*users, *(each for user in quantizers for each in _list_readers(user.outputs[0]))]


def _is_output(value: ir.Value) -> bool:
    quantizers = (user for user in _list_readers(value) if operator_of(user) in _QUANTIZERS)
    return any(user.outputs[0].is_graph_output() for user in quantizers)


@QUANTIZED.rule(
    "Pad",
    "written as Concat",
    fault="the NPU leaves other values in the padding, such as those that a Slice cut off",
)
def _pad(
    op: Site, x: Tensor, pads: Tensor, fill: Tensor | None = None, axes: Tensor | None = None
) -> Tensor | None:
    if op.attribute("mode", "constant") != "constant" or not (encodings := find_encodings(op)):
        return None
    padding = padding_of(op, x, pads, axes)
    value = op.known(fill).item() if fill and fill.size else 0
    if min(map(min, padding)) < 0 or not any(map(any, padding)):
        return None
    # Zeros around an image cost nothing, as the compiler gives them to the layer that follows.
    readers = set(map(operator_of, _list_readers(op.node.outputs[0]))) - _QUANTIZERS
    is_margin = readers and readers <= _ON_IMAGES and not value and not np.any(padding[:2])
    if is_margin and _find_origin(x) not in ("Concat", "Pad", "Slice", "Split"):
        return None
    border = np.clip(value, *measure_range(encodings[1]))
    return bordered(op, requantize(x, encodings[1]), padding, x.like(border))


@QUANTIZED.rule(
    "MatMul Gemm",
    "computed for two rows",
    fault="the compiler never ends on one number times weights with a scale for each channel",
)
def _product_of_one_number(op: Site, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor | None:
    dequantizer = dequantizer_of(weights.value)
    if x.size > 1 or dequantizer is None or has_one_scale(dequantizer) or not find_encoding(x):
        return None
    rows = x.reshape(1, 1).expand(2, 1)
    return op.again(rows, weights, *bias, transA=None).slice(0, 0, 1).reshape(*op.outputs[0].shape)


@QUANTIZED.rule(
    "Conv",
    "computed at every position, and then thinned out",
    fault="the NPU takes few depthwise strides, and at 16 bits no dilation with a stride",
)
def _strided_conv(
    op: Site, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if x.rank != 4 or not (encodings := find_encodings(op)):
        return None
    windows = windows_of(op, x.shape[2:], weights.shape[2:])
    strides, is_dilated = [w.stride for w in windows], any(w.dilation > 1 for w in windows)
    is_usual = len({(w.kernel, w.stride) for w in windows}) == 1 and windows[0].kernel > 1
    is_odd_depthwise = weights.shape[1] == 1 and not (is_usual and strides[0] <= 3)
    is_dilated_wide = is_dilated and count_bits(encodings[0]) == 16
    if max(strides) == 1 or not (is_odd_depthwise or is_dilated_wide):
        return None
    pads = [w.before for w in windows] + [w.after for w in windows]
    y = op.again(x, weights, bias, strides=None, pads=pads, auto_pad=None)
    for axis, stride in enumerate(strides, start=2):
        y = y.slice(axis, 0, y.shape[axis], stride)
    return y


@QUANTIZED.rule(
    "Conv",
    "its kernel is widened with a zero",
    fault="the NPU's 16-bit Conv overflows if it has a single weight for each channel",
)
def _single_weights(
    op: Site, x: Tensor, weights: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    encodings = find_encodings(op)
    if not encodings or count_bits(encodings[0]) == 8 or weights.size > weights.shape[0]:
        return None
    if weights.constant is None or not is_symmetric(weights.value):
        return None
    windows = windows_of(op, x.shape[2:], weights.shape[2:])
    pads = [w.before for w in windows] + [w.after for w in windows]
    pads[-1] += 1
    changes = {"pads": pads, "auto_pad": None, "dilations": None, "kernel_shape": None}
    return op.again(x, weights.pad([0], [1]), bias, **changes)


@QUANTIZED.rule(
    "AveragePool Conv",
    "kept apart from the Slice before it",
    fault="the NPU misplaces an image that was cropped from the result of another Conv",
)
def _cropped_image(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    own = find_encoding(x)
    earlier = _list_steps_back(x, _TRANSPARENT | {"Clip", "Relu", "Slice", "Split"})
    source = earlier[-1].inputs[0] if earlier else None
    if not own or not source or _find_origin(Tensor(op, source)) not in _FILTERS:
        return None
    cuts = [node for node in earlier if operator_of(node) in ("Slice", "Split")]
    ends = ([Tensor(op, v) for v in (cut.inputs[0], cut.outputs[0]) if v] for cut in cuts)
    if all(whole.shape[2:] == part.shape[2:] for whole, part in ends):
        return None
    return op.again(round_to(copy(x), own), *others)


@QUANTIZED.rule(
    "PRelu",
    "written with Min, Mul and Add",
    fault="the NPU takes only one slope at 16 bits, and overflows on large slopes or inputs",
)
def _prelu(op: Site, x: Tensor, slope: Tensor) -> Tensor | None:
    encodings = find_encodings(op)
    if not encodings or not (slopes := find_encoding(slope)):
        return None
    own, result = encodings
    is_moderate = measure_peak(own) <= WITHIN_FP16 and measure_peak(slopes) <= _STEEPEST_SLOPE
    if is_moderate and (count_bits(own) == 8 or slope.size == 1):
        return None
    negative = round_to(op("Min", x, store(op, 0, own)), own)
    return round_to(op("Relu", x), result) + round_to(negative * slope, result)


@QUANTIZED.rule(
    "CumSum", "computed in 16 bits", fault="the NPU's 8-bit CumSum is wrong along most axes"
)
def _cumulative_sum(op: Site, x: Tensor, axis: Tensor) -> Tensor | None:
    encodings = find_encodings(op)
    if not encodings or count_bits(encodings[0]) == 16:
        return None
    own, result = map(widen, encodings)
    return round_to(op.again(requantize(x, own), axis), result)


@QUANTIZED.rule(
    "ReduceMax ReduceMean ReduceMin ReduceSum",
    "its axes of one element are left out",
    fault="an axis of one element makes the NPU reduce along another, or mirror the values",
)
def _reduce_idle_axes(op: Site, x: Tensor, axes: Tensor | None = None) -> Tensor | None:
    if not find_encodings(op):
        return None
    chosen = reduced_axes(op, x, axes)
    longer = [axis for axis in chosen if x.shape[axis] > 1]
    if longer == chosen:
        return None
    result = x.reduce(op.op_type.removeprefix("Reduce"), longer) if longer else copy(x)
    return result.reshape(*op.outputs[0].shape)


@QUANTIZED.rule(
    "Max Min",
    "computed in 16 bits",
    fault="the compiler fails on an 8-bit constant in the encoding of the other operand",
)
def _extreme_with_constant(op: Site, *operands: Tensor) -> Tensor | None:
    encodings = find_encodings(op)
    if not encodings or any(find_encoding(x) != encodings[1] for x in operands):
        return None
    if count_bits(encodings[1]) == 16 or all(x.constant is None or x.size == 1 for x in operands):
        return None
    wide = widen(encodings[1])
    return round_to(op.again(*(requantize(x, wide) for x in operands)), wide)


@QUANTIZED.rule("Transpose", "joined with the Transpose before it")
def _second_transpose(op: Site, x: Tensor) -> Tensor | None:
    # Where ONNX Runtime cancels two, it leaves quantizers that belong to no node.
    encodings, order = find_encodings(op), list(op.attribute("perm", range(x.rank)[::-1]))
    if not encodings or encodings[0] != encodings[1]:
        return None
    earlier = _list_steps_back(x, _TRANSPARENT)[2:3]
    first = earlier[0] if earlier and operator_of(earlier[0]) == "Transpose" else None
    if first and first.inputs[0] and find_encoding(Tensor(op, first.inputs[0])) == encodings[0]:
        before = first.attributes.get_ints("perm", range(x.rank)[::-1])
        return Tensor(op, first.inputs[0]).transpose(*(before[axis] for axis in order))
    return x if order == sorted(order) else None


@QUANTIZED.rule("QuantizeLinear", "removed, since it restores the integers before it")
def _needless_quantizer(op: Site, x: Tensor, *_: Tensor | None) -> Tensor | None:
    dequantizer, own = dequantizer_of(x.value), find_encoding(x)
    if dequantizer is None or own is None or own != quantization_of(op.node, "QuantizeLinear"):
        return None
    stored = dequantizer.inputs[0]
    return None if stored is None or _is_output(x.value) else Tensor(op, stored)


@QUANTIZED.rule("Transpose", "given a fourth axis")
def _transposed_output(op: Site, x: Tensor) -> Tensor | None:
    # ONNX Runtime takes this order for a change of layout, and moves it past the last quantizer.
    is_layout = list(op.attribute("perm", ())) == [0, 2, 1]
    if not is_layout or not find_encodings(op) or not _is_output(op.node.outputs[0]):
        return None
    return x.unsqueeze(0).transpose(0, 1, 3, 2).reshape(*op.outputs[0].shape)


@QUANTIZED.rule(
    "Gather",
    "its axis is moved to the end",
    fault="the NPU's 16-bit Gather is wrong from the 32nd of short rows on",
)
def _gather_of_short_rows(op: Site, x: Tensor, indices: Tensor) -> Tensor | None:
    encoding = find_encoding(x)
    if not encoding or count_bits(encoding) == 8 or indices.size <= _LONGEST_SOUND_GATHER:
        return None
    axis = op.attribute("axis", 0) % x.rank
    if math.prod(x.shape[axis + 1 :]) not in _SHORT_ROWS:
        return None
    columns = x.around(axis).transpose(0, 2, 1).take(indices.reshape(-1), 2)
    return columns.transpose(0, 2, 1).reshape(*op.outputs[0].shape)


@QUANTIZED.rule(
    "Concat",
    "written as Tile",
    fault="the NPU multiplies wrongly by a column that is joined to itself",
)
def _repeated_column(op: Site, *parts: Tensor) -> Tensor | None:
    x, encodings = parts[0], find_encodings(op)
    if not encodings or len(parts) < 3 or any(part.value is not x.value for part in parts):
        return None
    axis = op.attribute("axis") % x.rank
    repeats = [len(parts) if each == axis else 1 for each in range(x.rank)]
    return op("Tile", requantize(x, encodings[1]), repeats)


@QUANTIZED.rule(
    "Concat",
    "its parts are first brought to the encoding of its result",
    fault="the NPU skips or botches the conversion of a part that no layer has computed",
)
def _unconverted_part(op: Site, *parts: Tensor) -> Tensor | None:
    if not (encodings := find_encodings(op)):
        return None
    converted = [requantize(x, encodings[1]) if _is_only_moved(x) else x for x in parts]
    return op.again(*converted) if op.nodes else None


def _is_only_moved(x: Tensor) -> bool:
    """Whether a tensor was rearranged or converted, with no layer before that could convert it."""
    operators = list(map(operator_of, _list_steps_back(x, _TRANSPARENT)))
    if ("QuantizeLinear", "DequantizeLinear") in itertools.pairwise(operators):
        return True
    return not _QUANTIZERS.issuperset(operators) and _find_origin(x) not in _CONVERTING


@QUANTIZED.rule(
    "Concat",
    "its constant border is given an encoding of its own",
    fault="the compiler makes a Pad of it, and leaves other values in the padding",
)
def _border(op: Site, *parts: Tensor) -> Tensor | None:
    if not (encodings := find_encodings(op)):
        return None
    result = encodings[1]

    def set_apart(x: Tensor) -> Tensor:
        values = _find_rounded_constant(x)
        if values is None or find_encoding(x) != result or np.ptp(values):
            return x
        value = float(values.flat[0])
        # The range is three times what it must be, and so unlike the result's.
        reach = 3 * abs(value) or result.scale
        return store(op, values, span(*sorted([0, math.copysign(reach, value)]), result.dtype))

    separate = list(map(set_apart, parts))
    return op.again(*separate) if op.nodes else None


def _find_rounded_constant(x: Tensor) -> Array | None:
    """The contents of a constant, which may be stored as floats and rounded by the graph."""
    earlier = _list_steps_back(x, _QUANTIZERS)
    return constant_of(earlier[1].inputs[0]) if len(earlier) == 2 else x.constant


@QUANTIZED.rule(
    "Where",
    "its first choice is passed through a Sub",
    fault="the NPU stops with an error if a 16-bit first choice comes from most other operators",
)
def _computed_choice(op: Site, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor | None:
    own = find_encoding(chosen)
    if not own or count_bits(own) == 8 or _find_origin(chosen) in ("", "Sub"):
        return None
    return op.again(condition, round_to(chosen - store(op, 0, own), own), other)


@QUANTIZED.rule(
    "Sub",
    "its first term is given the shape of its result",
    fault="the compiler takes `a - b + b` for `a`, whatever their shapes",
)
def _undone_difference(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    result = op.outputs[0]
    if not find_encodings(op) or a.size == result.size:
        return None
    readers = _list_readers(result.value)
    is_undone = any(operator_of(user) == "Add" and b.value in user.inputs for user in readers)
    return op.again(a.expand(*result.shape), b) if is_undone else None
