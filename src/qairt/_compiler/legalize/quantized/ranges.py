"""Quantized operators that overflow on the NPU if their tensors are large, small or unlike."""

import math
from dataclasses import replace

import numpy as np

from qairt._compiler.legalize.operators.reductions import read_axes
from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._graph.encodings import WITHIN_FP16, count_bits, list_levels, measure_peak, span, widen
from qairt._graph.rounding import MAX_SCALE_RATIO, copy, look_up, multiply, requantize, round_to
from qairt._graph.rules import RuleSet, Site, Tensor

RANGES = RuleSet("fit-quantized-ranges")

# These may be computed in fp16. Scaling the input by k scales the result by k to this power.
_DEGREES = {
    **dict.fromkeys(["AveragePool", "LpPool", "ReduceL1", "ReduceL2", "Resize"], 1),
    "LpNormalization": 0,
    "ReduceSumSquare": 2,
}
_SQUARING = ("LpPool", "ReduceL2", "ReduceSumSquare")
_SAFE_PEAK = 64
_MIN_STEPS = 4
_ABOVE_ONE = 1.05
_FINEST_SOFTMAX_STEP = 2.0**-16


@RANGES.rule(
    "Softmax",
    "its input is given coarser steps",
    fault="the NPU's 16-bit Softmax is wrong when all its inputs are close to zero",
)
def _softmax(op: Site, x: Tensor) -> Tensor | None:
    own = x.require_encoding(bits=16)
    if own.scale >= _FINEST_SOFTMAX_STEP:
        return None
    return op.again(requantize(x, replace(own, scale=_FINEST_SOFTMAX_STEP)))


@RANGES.rule(
    "LogSoftmax ReduceLogSumExp",
    "computed from the largest element and its probability",
    fault="the NPU is wrong beyond fp16, for two classes, and for a result of a narrow range",
)
def _log_sum_exp(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    own, result = op.require_encodings()
    is_softmax = op.op_type == "LogSoftmax"
    chosen = [op.attribute("axis", -1) % x.rank] if is_softmax else read_axes(op, x, axes)
    count = math.prod(x.shape[axis] for axis in chosen)
    if count == 1 and not is_softmax:
        return copy(x).reshape(*op.outputs[0].shape)
    low, high = find_real_range(own)
    is_pair = is_softmax and count == 2 and count_bits(own) == 16
    is_narrow = is_softmax and own.scale > 8 * result.scale
    if high - low <= WITHIN_FP16 and not is_pair and not is_narrow:
        return None
    gaps, shares, sums, logs = (
        span(least, most, own.dtype)
        for least, most in ((low - high, 0), (0, 1), (0, count), (0, math.log(count + 1)))
    )
    largest = round_to(x.reduce("Max", chosen), own)
    shifted = round_to(x - largest, gaps)
    terms = round_to(look_up(shifted, np.exp(list_levels(gaps)), shares), shares)
    total = round_to(terms.reduce("Sum", chosen), sums)
    log = round_to(look_up(total, np.log(list_levels(sums).clip(1)), logs), logs)
    if not is_softmax:
        return (largest + log).reshape(*op.outputs[0].shape)
    if is_narrow:  # Sub would round the logarithm to the coarse steps of the other operand.
        shifted = round_to(look_up(shifted, list_levels(gaps), result), result)
    return shifted - log


@RANGES.rule("ReduceL2", "computed from the sum of squares")
def _add_squares(op: Site, x: Tensor, axes: Tensor | None) -> Tensor | None:
    if op.has_floats:
        return None
    own, result = map(widen, op.require_encodings())
    squares, sums = (span(0, measure_peak(each) ** 2, own.dtype) for each in (own, result))
    wide = requantize(x, own)
    total = round_to(wide * wide, squares).reduce(
        "Sum", read_axes(op, x, axes), op.attribute("keepdims", 1)
    )
    root = op("Sqrt", round_to(total, sums))
    return round_to(root, result) if count_bits(op.require_result_encoding()) == 8 else root


@RANGES.rule(" ".join(_DEGREES), "scaled to where fp16 holds what it computes")
def _scale_for_fp16(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    (own, result), degree = op.require_encodings(), _DEGREES[op.op_type]
    peak = max(measure_peak(own), measure_peak(result) ** (1 / degree) if degree else 0)
    least, most = (2**-3, 2**7) if op.op_type in _SQUARING else (2**-6, 2**13)
    if least <= peak <= most:
        return None
    factor = 2.0 ** round(math.log2(_SAFE_PEAK / peak))
    y = op.again(round_to(multiply(x, factor), replace(own, scale=own.scale * factor)), *others)
    if not degree:
        return y
    gain = factor**degree
    return multiply(round_to(y, replace(result, scale=result.scale * gain)), 1 / gain)


@RANGES.rule(
    "LpNormalization",
    "computed in a range that holds any result, and then converted",
    fault="the NPU's 16-bit kernel wraps around at the ends of its result's range",
)
def _lp_normalization(op: Site, x: Tensor) -> Tensor | None:
    _, result = op.require_encodings()
    if count_bits(result) == 8 or op.attribute("p", 2) != 2:
        return None
    return copy(round_to(op.again(x), span(-_ABOVE_ONE, _ABOVE_ONE, result.dtype)))


@RANGES.rule("Sum", "written as Add, with a range for each partial sum")
def _sum(op: Site, *terms: Tensor) -> Tensor | None:
    if len(terms) < 3:
        return None
    result = op.require_result_encoding()
    lows, highs = np.cumsum([find_real_range(x.require_encoding()) for x in terms], axis=0).T
    total = terms[0]
    for term, low, high in zip(terms[1:-1], lows[1:], highs[1:], strict=False):
        total = round_to(total + term, span(low, high, result.dtype))
    return total + terms[-1]


@RANGES.rule("Max Min", "taken two at a time, in the encoding of its result")
def _take_in_pairs(op: Site, first: Tensor, *others: Tensor) -> Tensor | None:
    _, result = op.require_encodings()
    if len(others) < 2:
        return None
    for other in others[:-1]:
        first = round_to(op.again(first, other), result)
    return op.again(first, others[-1])


@RANGES.rule(
    "Concat Max Min Where",
    "an input on a far other scale than its result is converted first",
    fault="the NPU overflows when it converts between such scales",
)
def _convert_distant(op: Site, *operands: Tensor) -> Tensor | None:
    result = op.require_result_encoding()

    def convert(x: Tensor) -> Tensor:
        own = x.encoding
        if not own or x.constant is not None:
            return x
        is_faint = measure_peak(own) < _MIN_STEPS * result.scale
        if is_faint or own.scale > MAX_SCALE_RATIO * result.scale:
            return round_to(look_up(x, list_levels(own), result), result)
        return x

    converted = list(map(convert, operands))
    return op.again(*converted) if op.nodes else None


@RANGES.rule(
    " ".join(traits.COMPARISONS),
    "compared in 16 bits",
    fault="the NPU compares 8-bit operands in the steps of the coarser one",
)
def _compare_wide(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    first, second = a.require_encoding(bits=8), b.require_encoding(bits=8)
    if max(first.scale / second.scale, second.scale / first.scale) <= _MIN_STEPS:
        return None
    return op.again(requantize(a, widen(first)), requantize(b, widen(second)))
