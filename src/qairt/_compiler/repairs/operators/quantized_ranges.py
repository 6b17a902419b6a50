"""Quantized operators that are right on the NPU only for some ranges of their tensors."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qairt._compiler.graphs import run_on_cpu
from qairt._compiler.repairs.operators.reductions import as_reduced, reduced_axes
from qairt._compiler.repairs.rewriting.rounding import (
    WITHIN_FP16,
    copy,
    count_bits,
    find_encoding,
    find_encodings,
    list_levels,
    measure_peak,
    measure_range,
    multiply,
    quantize,
    requantize,
    round_to,
    span,
    store,
)
from qairt._compiler.repairs.rewriting.rules import RuleSet
from qairt._compiler.repairs.rewriting.site import Site
from qairt._compiler.repairs.rewriting.tensor import Tensor
from qairt._formats.tensors import Array, Quantization

QUANTIZED_RANGES = RuleSet("fit-quantized-ranges")

_NEVER, _ALWAYS = (0.0, 0.0), (0.0, math.inf)
# The largest magnitude of the input must lie between these, at 8 bits and at 16. They were
# measured on the emulator; Erf and Softsign have no kernel, and are computed in fp16.
_SOUND_PEAKS = {
    "Ceil": (_ALWAYS, (1, math.inf)),
    "Elu": (_ALWAYS, (0.1, 1000)),
    "Erf": ((0.01, math.inf), (0.01, math.inf)),
    "Exp": (_ALWAYS, (0, WITHIN_FP16)),
    "Floor": (_ALWAYS, (1, math.inf)),
    "Gelu": (_ALWAYS, (1e-4, WITHIN_FP16)),
    "HardSigmoid": (_ALWAYS, (0, WITHIN_FP16)),
    "Log": (_ALWAYS, _NEVER),
    "Reciprocal": (_NEVER, _NEVER),
    "Sigmoid": (_ALWAYS, (0, WITHIN_FP16)),
    "Sin": (_ALWAYS, (0.1, math.inf)),
    "Softplus": (_ALWAYS, _NEVER),
    "Softsign": ((0.01, math.inf), (0.01, math.inf)),
    "Tanh": (_ALWAYS, (0.01, WITHIN_FP16)),
}
# The encodings in which the 16-bit kernels write, whatever the graph says.
FIXED_RESULTS = {
    "HardSigmoid": Quantization(2**-16, 0, np.dtype(np.uint16)),
    "Sigmoid": Quantization(2**-16, 0, np.dtype(np.uint16)),
    "Tanh": Quantization(2**-15, -32768, np.dtype(np.uint16)),
}
# These may be computed in fp16. Scaling the input by k scales the result by k to this power.
_DEGREES = {
    **dict.fromkeys(["AveragePool", "LpPool", "ReduceL1", "ReduceL2", "Resize"], 1),
    "LpNormalization": 0,
    "ReduceSumSquare": 2,
}
_SQUARING = ("LpPool", "ReduceL2", "ReduceSumSquare")
_SAFE_PEAK = 64
_MOST_SCALE_RATIO = 256
_FINEST_SOFTMAX_STEP = 2.0**-16


@QUANTIZED_RANGES.rule(
    " ".join([*_SOUND_PEAKS, "com.microsoft:Gelu"]),
    "looked up in a table of all its results",
    fault="the NPU's integer kernel is wrong over the range of this input",
)
def _function(op: Site, x: Tensor) -> Tensor | None:
    encodings = find_encodings(op)
    if not encodings:
        return None
    own, result = encodings
    least, most = _SOUND_PEAKS[op.op_type][count_bits(own) == 16]
    if least <= measure_peak(own) <= most:
        return None
    return _look_up(x, _evaluate(op, list_levels(own)), result)


@QUANTIZED_RANGES.rule(
    "Pow",
    "looked up in a table of all its results",
    fault="the NPU's 16-bit Pow is wrong for most exponents",
)
def _power(op: Site, x: Tensor, exponent: Tensor) -> Tensor | None:
    encodings, power = find_encodings(op), exponent.constant
    if not encodings or count_bits(encodings[0]) == 8 or power is None or power.size > 1:
        return None
    own, result = encodings
    if power.item() == 2:
        return (x * x).reshape(*op.outputs[0].shape)
    with np.errstate(all="ignore"):
        table = list_levels(own).astype(np.float64) ** power.item()
    return _look_up(x, table, result).reshape(*op.outputs[0].shape)


@QUANTIZED_RANGES.rule(
    "Clip",
    "looked up in a table of all its results, or kept apart from the next node",
    fault="the NPU rounds or ignores its bounds",
)
def _clip(
    op: Site, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor | None:
    bounds = [bound.constant if bound else end for bound, end in ((low, -np.inf), (high, np.inf))]
    if not (encodings := find_encodings(op)) or bounds[0] is None or bounds[1] is None:
        return None
    own, result = encodings
    least, most = measure_range(result)
    # The NPU leaves the clipping to the ends of the result's range.
    is_sound = bounds[0] <= least + result.scale and most - result.scale <= bounds[1]
    if not is_sound or own.scale > _MOST_SCALE_RATIO * result.scale:
        return _look_up(x, list_levels(own).clip(*bounds), result)
    # Unless the range starts at zero, the compiler may exchange it for that of a later node.
    return copy(round_to(op.again(x, low, high), result)) if least else None


def _evaluate(op: Site, values: Array) -> Array:
    """The node's own function of the values, on the CPU."""
    x, y = (ir.val(name, ir.DataType.FLOAT, values.shape) for name in "xy")
    node = ir.Node(op.node.domain, op.op_type, [x], op.node.attributes.values(), outputs=[y])
    graph = ir.Graph([x], [y], nodes=[node], opset_imports=dict(op.model.opset_imports), name="f")
    (results,) = run_on_cpu(ir.Model(graph, ir_version=op.model.ir_version), [{"x": values}])
    return results["y"]


def _look_up(x: Tensor, table: Array, result: Quantization) -> Tensor:
    """The entry of `table` for each element of `x`. It has one for each level, from the lowest."""
    own = find_encoding(x)
    assert own is not None
    lowest = int(np.iinfo(own.dtype).min) + own.offset
    counting = Quantization(1.0, lowest, np.dtype(f"uint{count_bits(own)}"))
    steps = multiply(requantize(x, replace(counting, scale=own.scale)), 1 / own.scale)
    # The NPU casts 8 bits as they are stored, and 16 bits only by the values that they stand for.
    if count_bits(own) == 8:
        index = quantize(steps, counting).cast(np.int32)
    else:
        index = round_to(steps, counting).cast(np.int32) - lowest
    return store(x.site, table, result).take(index)


@QUANTIZED_RANGES.rule(
    " ".join(FIXED_RESULTS),
    "computed in the encoding that its kernel has, and then converted",
    fault="the NPU's 16-bit kernel ignores the encoding of its result",
)
def _fixed_result(op: Site, x: Tensor) -> Tensor | None:
    encodings, fixed = find_encodings(op), FIXED_RESULTS[op.op_type]
    if not encodings or encodings[1].dtype != fixed.dtype or encodings[1] == fixed:
        return None
    return copy(round_to(op.again(x), fixed))


@QUANTIZED_RANGES.rule(
    "Softmax",
    "its input is given coarser steps",
    fault="the NPU's 16-bit Softmax is wrong when all its inputs are close to zero",
)
def _softmax(op: Site, x: Tensor) -> Tensor | None:
    own = find_encoding(x)
    if not own or count_bits(own) == 8 or own.scale >= _FINEST_SOFTMAX_STEP:
        return None
    return op.again(requantize(x, replace(own, scale=_FINEST_SOFTMAX_STEP)))


@QUANTIZED_RANGES.rule(
    "LogSoftmax ReduceLogSumExp",
    "computed from the largest element and its probability",
    fault="the NPU is wrong beyond fp16, for two classes, and for a result of a narrow range",
)
def _log_of_sum(op: Site, x: Tensor, axes: Tensor | None = None) -> Tensor | None:
    if not (encodings := find_encodings(op)):
        return None
    own = encodings[0]
    is_softmax = op.op_type == "LogSoftmax"
    chosen = [op.attribute("axis", -1) % x.rank] if is_softmax else reduced_axes(op, x, axes)
    count = math.prod(x.shape[axis] for axis in chosen)
    low, high = measure_range(own)
    is_pair = is_softmax and count == 2 and count_bits(own) == 16
    is_narrow = is_softmax and own.scale > 8 * encodings[1].scale
    if high - low <= WITHIN_FP16 and not is_pair and not is_narrow:
        return None
    gaps, shares, sums, logs = (
        span(least, most, own.dtype)
        for least, most in ((low - high, 0), (0, 1), (0, count), (0, math.log(count + 1)))
    )
    largest = round_to(x.reduce("Max", chosen), own)
    shifted = round_to(x - largest, gaps)
    terms = round_to(_look_up(shifted, np.exp(list_levels(gaps)), shares), shares)
    total = round_to(terms.reduce("Sum", chosen), sums)
    log = round_to(_look_up(total, np.log(list_levels(sums).clip(1)), logs), logs)
    return shifted - log if is_softmax else as_reduced(op, largest + log, x, chosen)


@QUANTIZED_RANGES.rule(" ".join(_DEGREES), "scaled to where fp16 holds what it computes")
def _scale_for_fp16(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    if not (encodings := find_encodings(op)):
        return None
    (own, result), degree = encodings, _DEGREES[op.op_type]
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


@QUANTIZED_RANGES.rule("Sum", "written as Add, with a range for each partial sum")
def _sum(op: Site, *terms: Tensor) -> Tensor | None:
    encodings = [encoding for term in terms if (encoding := find_encoding(term))]
    if len(terms) < 3 or len(encodings) < len(terms) or not (ends := find_encodings(op)):
        return None
    lows, highs = np.cumsum([measure_range(each) for each in encodings], axis=0).T
    total = terms[0]
    for term, low, high in zip(terms[1:-1], lows[1:], highs[1:], strict=False):
        total = round_to(total + term, span(low, high, ends[1].dtype))
    return total + terms[-1]


@QUANTIZED_RANGES.rule("Max Min", "taken two at a time, in the encoding of its result")
def _extreme_of_many(op: Site, first: Tensor, *others: Tensor) -> Tensor | None:
    if len(others) < 2 or not (encodings := find_encodings(op)):
        return None
    for other in others[:-1]:
        first = round_to(op.again(first, other), encodings[1])
    return op.again(first, others[-1])


@QUANTIZED_RANGES.rule(
    "Concat Max Min",
    "an input on a far other scale than its result is converted first",
    fault="the NPU overflows when it converts between such scales",
)
def _distant_operands(op: Site, *operands: Tensor) -> Tensor | None:
    if not (encodings := find_encodings(op)):
        return None
    result = encodings[1]

    def convert(x: Tensor) -> Tensor:
        own = find_encoding(x)
        if not own or x.constant is not None:
            return x
        if own.scale > _MOST_SCALE_RATIO * result.scale:
            return round_to(_look_up(x, list_levels(own), result), result)
        if measure_peak(own) < result.scale / 2:
            zero = store(op, 0, replace(own, scale=result.scale / measure_peak(own)))
            return round_to(x * zero, result)
        return x

    converted = list(map(convert, operands))
    return op.again(*converted) if op.nodes else None
