"""Keeps tensors within fp16's range by storing them in other units, as measured on samples.

A tensor's `shift` says that it is stored divided by `2**shift`. Shifts follow from operator to
operator (a product adds them, a root halves one, a sum needs them equal), and end at the first
tensor that fits again.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qairt._compiler.graphs import constant_of, name_of, operator_of, tidy
from qairt._compiler.passes.pipeline import Pass, PassContext
from qairt._compiler.repairs.numeric.editing import Writer, replace
from qairt._compiler.repairs.numeric.expressions import MOVES, is_float, scalar_of
from qairt._compiler.repairs.numeric.masks import masked_among
from qairt._compiler.repairs.numeric.measuring import peak_of, peaks_on
from qairt._formats.source_map import TensorOrigin

# Peaks as powers of two. fp16 ends at 16 and loses digits under -14; the rest is left as room for
# data that the samples did not show, and for the smaller elements of a tensor.
_HIGHEST, _LOWEST = 14, -12
_AFTER_SHRINKING, _AFTER_GROWING = 11, -2
# The NPU multiplies by the reciprocal, which it flushes to zero from 2**14 on.
_HIGHEST_DIVISOR = 12

# Operators whose output scales as these inputs do, if they all scale alike. None stands for all.
_LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(MOVES, (0,)),
    **dict.fromkeys(("Abs", "Neg", "Relu", "LeakyRelu", "PRelu", "CumSum", "Resize", "TopK"), (0,)),
    **dict.fromkeys(("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"), (0,)),
    **{f"Reduce{kind}": (0,) for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2")},
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat", "Clip")),
    "Pad": (0, 2),
    "Where": (1, 2),
}
_WITH_EPSILON = [f"{kind}Normalization" for kind in ("Layer", "SimplifiedLayer", "RMS", "Instance")]
# Operators whose output stays the same when these inputs scale alike, and any epsilon with them.
_INVARIANT: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Sign", "LpNormalization", *_WITH_EPSILON), (0,)),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
}
# Operators that multiply powers of their inputs. A third input is a bias.
_POWERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose"), (1, 1)),
    "Div": (1, -1),
    "Reciprocal": (-1,),
    "Sqrt": (0.5,),
    "ReduceSumSquare": (2,),
}


def _shift_to_fit(size: float, highest: float = _HIGHEST) -> int:
    """The shift that a tensor with a peak of `2**size` needs; an unknown size is NaN."""
    if size > highest:
        return math.ceil(size - _AFTER_SHRINKING)
    return math.floor(size - _AFTER_GROWING) if size < _LOWEST else 0


def _powers_of(node: ir.Node) -> tuple[float, ...] | None:
    if operator_of(node) == "Pow":
        exponent = scalar_of(node.inputs[1])
        return (exponent,) if exponent else None
    return _POWERS.get(operator_of(node))


def _negligible(peaks: Mapping[ir.Value, float]) -> list[ir.Value]:
    """The tiny tensors that nothing magnifies again, such as the product with a closed gate.

    Their digits do not matter, and larger units would overflow on data that opens the gate.
    """
    tiny = dict.fromkeys((value for value, peak in peaks.items() if peak < 2.0**_LOWEST), False)
    for value in reversed(tiny):
        tiny[value] = any(tiny.get(user.outputs[0], _magnifies(user)) for user in value.consumers())
    return [value for value, matters in tiny.items() if not matters]


def _magnifies(node: ir.Node) -> bool:
    is_product = _powers_of(node) is not None and len(node.inputs) < 3
    return is_product or operator_of(node) in _INVARIANT or operator_of(node) == "Log"


class _Rescaler:
    def __init__(self, peaks: dict[ir.Value, float], context: PassContext) -> None:
        self._peaks, self._context = peaks | dict.fromkeys(_negligible(peaks), 0.0), context
        self._masked = masked_among(peaks)
        self._shifts: dict[ir.Value, float] = {}
        self._versions: dict[tuple[ir.Value, float], ir.Value] = {}

    def _size(self, value: ir.Value) -> float:
        """The peak as a power of two. Zeros and infinities tell nothing, and give NaN."""
        if value not in self._peaks:
            contents = constant_of(value) if is_float(value) else None
            self._peaks[value] = 0.0 if contents is None else peak_of(contents)
        peak = self._peaks[value]
        return math.log2(peak) if 0 < peak < math.inf else math.nan

    def _feed(self, node: ir.Node, index: int, shift: float) -> None:
        """Give `node` one of its inputs with this shift."""
        value = node.inputs[index]
        if value is None or shift == self._shifts.get(value, 0):
            return
        if (value, shift) not in self._versions:
            factor = 2.0 ** (self._shifts.get(value, 0) - shift)
            writer = Writer(value.producer() or node, value.dtype)
            if (contents := constant_of(value)) is not None:
                with np.errstate(over="ignore"):
                    version = writer.constant(contents.astype(np.float64) * factor)
            else:
                version = writer.times(value, factor)
            self._versions[value, shift] = version
        node.replace_input_with(index, self._versions[value, shift])

    def _common_shift(self, values: Sequence[ir.Value], sizes: Sequence[float]) -> float:
        """One shift that suits the largest of the tensors, and that some have already if it can."""
        size = max((size for size in sizes if not math.isnan(size)), default=math.nan)
        if _shift_to_fit(size) == 0:
            return 0
        present = (self._shifts[value] for value in values if value in self._shifts)
        return next((s for s in present if not _shift_to_fit(size - s)), _shift_to_fit(size))

    def _shifts_of_factors(
        self, factors: Sequence[ir.Value], powers: Sequence[float], result_size: float
    ) -> list[float]:
        sizes = [self._size(value) for value in factors]
        shifts = [self._shifts.get(value, 0) for value in factors]
        for index, value in enumerate(factors):
            is_divisor = powers[index] < 0
            if is_divisor or constant_of(value) is not None:
                highest = _HIGHEST_DIVISOR if is_divisor else _HIGHEST
                shifts[index] += _shift_to_fit(sizes[index] - shifts[index], highest)
        missing: float = _shift_to_fit(result_size - float(np.dot(powers, shifts)))
        step = math.copysign(1, missing)
        while missing * step > 0:
            # One bit at a time, from the factor that is then nearest to the middle of the range.
            moves = [step * math.copysign(1, power) for power in powers]
            distances = np.abs(np.array(sizes) - shifts - moves - 2)
            index = int(np.nan_to_num(distances, nan=np.inf).argmin())
            shifts[index] += moves[index]
            missing -= step * abs(powers[index])
        return shifts

    def _plan(self, node: ir.Node) -> tuple[dict[int, float], float]:
        """The shift of each input that should have one, and the shift of the result."""
        inputs = {i: value for i, value in enumerate(node.inputs) if value and is_float(value)}
        sizes, result = {i: self._size(value) for i, value in inputs.items()}, node.outputs[0]
        if not self._masked.isdisjoint([result, *inputs.values()]):
            return {}, 0
        if 0 not in inputs and operator_of(node) != "Where":
            return {}, 0
        # Early opsets keep bounds and fillings in attributes, which would not be scaled.
        if operator_of(node) in ("Clip", "Pad") and node.attributes.keys() - {"mode"}:
            return {}, 0
        if operator_of(node) in _LINEAR or operator_of(node) in _INVARIANT:
            data = [i for i in (_LINEAR | _INVARIANT)[node.op_type] or inputs if i in inputs]
            is_linear = operator_of(node) in _LINEAR
            # A constant bound may lie far outside the data, and then may as well saturate.
            is_bound = operator_of(node) in ("Max", "Min", "Clip") or not is_linear
            seen = [sizes[i] for i in data if not is_bound or constant_of(inputs[i]) is None]
            seen += [self._size(result)] * is_linear
            shift = self._common_shift([inputs[i] for i in data], seen)
            return dict.fromkeys(data, shift), shift if is_linear else 0
        if powers := _powers_of(node):
            factors = [inputs[index] for index in range(len(powers))]
            shifts = self._shifts_of_factors(factors, powers, self._size(result))
            shift = float(np.dot(powers, shifts))
            return dict(enumerate(shifts)) | ({2: shift} if 2 in inputs else {}), shift
        return {}, 0

    def _rescale_logarithm(self, node: ir.Node) -> bool:
        """Exp and Log turn a shift into an offset. Returns whether `node` was one that needs it."""
        value, result = node.inputs[0], node.outputs[0]
        if operator_of(node) == "Log" and value in self._shifts:
            writer = Writer(node)
            corrected = writer.add(
                "Add", writer.add("Log", value), self._shifts[value] * math.log(2)
            )
            replace(result, corrected)
            self._peaks[corrected] = self._peaks[result]
            return True
        if operator_of(node) == "Exp" and value and self._size(result) > _HIGHEST:
            shift = _shift_to_fit(self._size(result))
            self._feed(node, 0, 0)
            node.replace_input_with(0, Writer(node).add("Sub", node.inputs[0], shift * math.log(2)))
            self._settle(node, shift)
            return True
        return False

    def _settle(self, node: ir.Node, shift: float) -> None:
        """Record that the results of `node` have `shift`, and undo it where they fit without."""
        for result in filter(is_float, node.outputs):
            name, users, is_output = name_of(result), result.uses(), result.is_graph_output()
            fits = not _shift_to_fit(self._size(result))
            self._shifts[result] = shift
            result.name = f"{name}/scaled"
            if fits or is_output:
                restored = Writer(node, result.dtype).times(result, 2.0**shift)
                restored.name, self._peaks[restored] = name, self._peaks[result]
                self._versions[result, 0] = restored
                assert node.graph is not None
                for position, output in enumerate(node.graph.outputs):
                    if output is result:
                        node.graph.outputs[position] = restored
                for user, index in users if fits else ():
                    user.replace_input_with(index, restored)
            else:
                origin = self._context.renamed.pop(name, TensorOrigin(name))
                self._context.renamed[result.name] = origin._replace(scale=origin.scale * 2**shift)

    def rescale(self, node: ir.Node) -> None:
        peak = self._peaks.get(node.outputs[0], 0.0)
        if not self._rescale_logarithm(node):
            shifts, shift = self._plan(node)
            for index in range(len(node.inputs)):
                self._feed(node, index, shifts.get(index, 0))
            if operator_of(node) in _WITH_EPSILON and shifts.get(0):
                epsilon = node.attributes.get_float("epsilon", 1e-5) / 4 ** shifts[0]
                node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
            if shift == 0:
                if any(shifts.values()):
                    self._context.report(node, "its inputs are rescaled to fit in fp16")
                return
            self._settle(node, shift)
        self._context.report(node, f"rescaled to fit in fp16: the samples take it to {peak:.3g}")


def _rescale_measured(model: ir.Model, context: PassContext) -> None:
    nodes = list(model.graph)
    # A quantized graph has ranges of its own, and a branch or loop reads tensors unannounced.
    exempt = ("QuantizeLinear", "If", "Loop", "Scan")
    if not context.samples or any(operator_of(node) in exempt for node in nodes):
        return
    rescaler = _Rescaler(peaks_on(model, context.samples), context)
    for node in nodes:
        rescaler.rescale(node)
    tidy(model)


RESCALE_MEASURED = Pass("rescale-measured", _rescale_measured)
