"""Quantized functions of one element, whose kernels are right only for some encodings."""

import math

import numpy as np
import onnx_ir as ir

from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array, Quantization
from qairt._graph.encodings import WITHIN_FP16, count_bits, list_levels, measure_peak
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.rounding import MAX_SCALE_RATIO, copy, look_up, round_to
from qairt._graph.rules import RuleSet, Site, Tensor

FUNCTIONS = RuleSet("fit-quantized-ranges")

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
# These have no integer kernel. Where the chip can, it computes them in fp16, which is faster.
_WITHOUT_KERNEL = frozenset(
    "Acos Acosh Asin Asinh Atanh Cosh Erf Selu Shrink Sinh Softsign Tan ThresholdedRelu".split()
)
TABULATED = _WITHOUT_KERNEL | _SOUND_PEAKS.keys()
# The encodings in which the 16-bit kernels write, whatever the graph says.
FIXED_RESULTS = {
    "HardSigmoid": Quantization(2**-16, 0, np.dtype(np.uint16)),
    "Sigmoid": Quantization(2**-16, 0, np.dtype(np.uint16)),
    "Tanh": Quantization(2**-15, -32768, np.dtype(np.uint16)),
}


@FUNCTIONS.rule(
    " ".join([*_SOUND_PEAKS, "com.microsoft:Gelu"]),
    "looked up in a table of all its results",
    fault="the NPU's integer kernel is wrong over the range of this input",
)
def _tabulate(op: Site, x: Tensor) -> Tensor | None:
    own, result = op.require_encodings()
    least, most = _SOUND_PEAKS[op.op_type][count_bits(own) == 16]
    if least <= measure_peak(own) <= most:
        return None
    return look_up(x, _evaluate(op, list_levels(own)), result)


@FUNCTIONS.rule(" ".join(_WITHOUT_KERNEL), "looked up in a table of all its results")
def _tabulate_without_floats(op: Site, x: Tensor) -> Tensor | None:
    own, result = op.require_encodings()
    return None if op.has_floats else look_up(x, _evaluate(op, list_levels(own)), result)


def _evaluate(op: Site, values: Array) -> Array:
    """Compute the node's own function of the values, on the CPU."""
    x, y = (ir.val(name, ir.DataType.FLOAT, values.shape) for name in "xy")
    node = ir.Node(op.node.domain, op.op_type, [x], op.node.attributes.values(), outputs=[y])
    graph = ir.Graph([x], [y], nodes=[node], opset_imports=dict(op.model.opset_imports), name="f")
    (results,) = run_on_cpu(ir.Model(graph, ir_version=op.model.ir_version), [{"x": values}])
    return results["y"]


@FUNCTIONS.rule(
    "Pow",
    "looked up in a table of all its results",
    fault="the NPU's 16-bit Pow is wrong for most exponents",
)
def _power(op: Site, x: Tensor, exponent: Tensor) -> Tensor | None:
    own, result = op.require_encodings(bits=16)
    if (power := exponent.constant) is None or power.size > 1:
        return None
    if power.item() == 2:
        return (x * x).reshape(*op.outputs[0].shape)
    with np.errstate(all="ignore"):
        table = list_levels(own).astype(np.float64) ** power.item()
    return look_up(x, table, result).reshape(*op.outputs[0].shape)


@FUNCTIONS.rule(
    "Clip",
    "looked up in a table of all its results, or kept apart from the next node",
    fault="the NPU rounds or ignores its bounds",
)
def _clip(op: Site, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor | None:
    own, result = op.require_encodings()
    bounds = [bound.constant if bound else end for bound, end in ((low, -np.inf), (high, np.inf))]
    if bounds[0] is None or bounds[1] is None:
        return None
    least, most = find_real_range(result)
    # The NPU leaves the clipping to the ends of the result's range.
    is_sound = bounds[0] <= least + result.scale and most - result.scale <= bounds[1]
    if not is_sound or own.scale > MAX_SCALE_RATIO * result.scale:
        return look_up(x, list_levels(own).clip(bounds[0], bounds[1]), result)
    # Unless the range starts at zero, the compiler may exchange it for that of a later node.
    return copy(round_to(op.again(x, low, high), result)) if least else None


@FUNCTIONS.rule(
    " ".join(FIXED_RESULTS),
    "computed in the encoding that its kernel has, and then converted",
    fault="the NPU's 16-bit kernel ignores the encoding of its result",
)
def _convert_result(op: Site, x: Tensor) -> Tensor | None:
    result, fixed = op.require_encodings()[1], FIXED_RESULTS[op.op_type]
    is_ignored = result.dtype == fixed.dtype and result != fixed
    return copy(round_to(op.again(x), fixed)) if is_ignored else None
