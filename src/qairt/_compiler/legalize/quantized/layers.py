"""Quantized layers with weights, in the forms that the NPU gets wrong or cannot compile."""

from dataclasses import replace

import numpy as np

from qairt._compiler.legalize.operators.windows import list_pads, read_windows
from qairt._compiler.legalize.quantized.neighbours import TRANSPARENT, find_origin, list_steps_back
from qairt._compiler.legalize.reasons import FIRST_WITH_16_BIT_WEIGHTS
from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Quantization
from qairt._graph.encodings import WITHIN_FP16, count_bits, is_symmetric, measure_peak, span
from qairt._graph.rounding import copy, requantize, round_to, store
from qairt._graph.rules import RuleSet, Site, Tensor

LAYERS = RuleSet("rewrite-quantized")

_FILTERS = frozenset({"AveragePool", "Conv", "ConvTranspose"})
_STEEPEST_SLOPE = 8
_FAINTEST_INPUT = 2.0**-10


def _can_pad(weights: Tensor) -> bool:
    return is_symmetric(weights.value) and weights.constant is not None


@LAYERS.rule(" ".join(traits.PRODUCTS), "its computed operand is split into two terms of 8 bits")
def _split_operand(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    (data, result), own = op.require_encodings(bits=16), weights.require_encoding(bits=16)
    is_old = op.chip and op.chip.arch and op.chip.arch < FIRST_WITH_16_BIT_WEIGHTS
    is_narrowed_anyway = op.op_type == "MatMul" and own.dtype == np.uint16
    if not is_old or is_narrowed_anyway or weights.constant is not None:
        return None
    # The graph may have converted it only for this product.
    earlier = list_steps_back(weights, traits.QUANTIZERS)
    if len(earlier) > 2 and earlier[2].encoding and earlier[2].encoding.dtype == np.uint16:
        weights = earlier[2]
    # The NPU would round asymmetric terms once more.
    steps = Quantization(measure_peak(weights.encoding or own) / 127, -128, np.dtype(np.uint8))
    fine = Quantization(steps.scale / 256, -(2**15), np.dtype(np.uint16))
    weights = requantize(weights, fine)
    coarse = round_to(weights, steps)
    rest = round_to(weights - round_to(coarse, fine), fine)
    rest = round_to(rest, replace(steps, scale=fine.scale))
    if bias and bias.constant is not None:
        unit = Quantization(data.scale * steps.scale, 0, np.dtype(np.int32))
        bias = store(op, bias.constant, unit)
    # The second product is a sum of rounding errors, and the first is off by as much.
    terms = x.shape[-1] if op.op_type == "MatMul" else weights.size / min(weights.shape[:2])
    margin, (low, high) = measure_peak(data) * steps.scale * terms**0.5, find_real_range(result)
    wide = span(low - margin, high + margin, result.dtype)
    return round_to(op.again(x, coarse, bias), wide) + round_to(op.again(x, rest), wide)


@LAYERS.rule(
    "MatMul Gemm",
    "given a second term, with weights of zero",
    fault="over a sum of one term the compiler may never end, or the NPU misplaces the results",
)
def _add_zero_term(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    axis = 0 if op.attribute("transA", 0) else -1
    if not x.encoding or x.shape[axis] > 1 or weights.rank != 2 or not _can_pad(weights):
        return None
    padded = weights.pad([0, 0], [0, 1] if op.attribute("transB", 0) else [1, 0])
    return op.again(op.concat([x, x], axis), padded, bias)


@LAYERS.rule(
    "Conv",
    "computed at every position, and then thinned out",
    fault="the NPU takes few depthwise strides, and at 16 bits no dilation with a stride",
)
def _stride_afterwards(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    own, _ = op.require_encodings()
    if x.rank > 4:
        return None
    windows = read_windows(op, x.shape[2:], weights.shape[2:])
    strides, is_dilated = [w.stride for w in windows], any(w.dilation > 1 for w in windows)
    is_usual = len({(w.kernel, w.stride) for w in windows}) == 1 and windows[0].kernel > 1
    # A depthwise stride may be 2 along a line, and 3 on an image.
    is_odd_depthwise = weights.shape[1] == 1 and not (is_usual and strides[0] < x.rank)
    is_dilated_wide = x.rank == 4 and is_dilated and count_bits(own) == 16
    if max(strides) == 1 or not (is_odd_depthwise or is_dilated_wide):
        return None
    y = op.again(x, weights, bias, strides=None, pads=list_pads(windows), auto_pad=None)
    for axis, stride in enumerate(strides, start=2):
        y = y.slice(axis, 0, y.shape[axis], stride)
    return y


@LAYERS.rule(
    "Conv",
    "its kernel is widened with a zero",
    fault="the NPU's 16-bit Conv overflows if it has a single weight for each channel",
)
def _widen_kernel(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    op.require_encodings(bits=16)
    if weights.size > weights.shape[0] or not _can_pad(weights):
        return None
    pads = list_pads(read_windows(op, x.shape[2:], weights.shape[2:]))
    pads[-1] += 1
    changes = {"pads": pads, "auto_pad": None, "dilations": None, "kernel_shape": None}
    return op.again(x, weights.pad([0], [1]), bias, **changes)


@LAYERS.rule(
    "AveragePool Conv",
    "kept apart from the Slice before it",
    fault="the NPU misplaces an image that was cropped from the result of another Conv",
)
def _fence_crop(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    own = x.require_encoding()
    earlier = list_steps_back(x, TRANSPARENT | traits.CLIPPING | traits.SLICES)
    if not earlier or find_origin(earlier[-1].operands[0]) not in _FILTERS:
        return None
    cuts = [step for step in earlier if step.op_type in traits.SLICES]
    if all(cut.shape[2:] == cut.operands[0].shape[2:] for cut in cuts):
        return None
    return op.again(round_to(copy(x), own), *others)


@LAYERS.rule(
    "PRelu",
    "written with Min, Mul and Add",
    fault="the NPU takes only one slope at 16 bits, and computes within the range of fp16",
)
def _prelu(op: Site, x: Tensor, slope: Tensor) -> Tensor | None:
    (own, result), slopes = op.require_encodings(), slope.require_encoding()
    is_moderate = _FAINTEST_INPUT <= measure_peak(own) <= WITHIN_FP16
    is_gentle = measure_peak(slopes) <= _STEEPEST_SLOPE
    if is_moderate and is_gentle and (count_bits(own) == 8 or slope.size == 1):
        return None
    negative = round_to(op("Min", x, store(op, 0, own)), own)
    # Relu overflows on its way to far coarser steps, and Add on its way to far finer ones.
    finer = min(own, result, key=lambda encoding: encoding.scale)
    return round_to(op("Relu", x), finer) + round_to(negative * slope, result)
