"""Follows a suspect output back through the layers, to the node where it first goes wrong."""

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._accuracy.defects import PROBABILITIES, Defect, find_defect
from qairt._accuracy.replay import find_scaling_op, replay
from qairt._accuracy.tolerances import FEW_ELEMENTS, INTEGERS, Tolerance
from qairt._compiler.legalize.numeric.masks import MASK_SIZE
from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX, FP16_SMALLEST_NORMAL, LARGEST_DIVISOR
from qairt._core.tensors import Array, Values
from qairt._graph.evaluation import EvaluationError, find_peak
from qairt._graph.graphs import get_constant, get_inputs, get_name, get_op

_STEPS = traits.ROUNDING | {"Sign", "Cast"}
# Operators that add up many terms, with the number of factors in each.
_SUMS = {"MatMul": 2, "Gemm": 2, "Conv": 2, "ReduceSum": 1}
# A float32 result this far under its inputs is the rounding error of a true zero.
_ZERO = 1e-5
_LARGEST_EXACT_ANGLE = 16.0
_OTHER_UNITS = "A model's inputs and outputs must fit in fp16: give them other units."


class Culprit(NamedTuple):
    """The node at which an output first goes wrong, and what to do about it."""

    node: ir.Node
    is_at_fault: bool
    """Whether it is wrong by itself, rather than the first where small errors have added up."""
    advice: str


class Layers:
    """Every tensor of one inference, as the float model and as the accelerator computed it."""

    def __init__(
        self,
        model: ir.Model,
        inputs: Values,
        expected: Values,
        actual: Values,
        tolerance: Tolerance,
    ) -> None:
        self._model, self._inputs, self._tolerance = model, inputs, tolerance
        self._values = ir.convenience.create_value_mapping(model.graph)
        self._expected = {**inputs, **expected}
        self._actual = {
            name: array
            for name, array in actual.items()
            if name in expected and array.shape == expected[name].shape
        }

    @functools.cached_property
    def _replayed(self) -> Values:
        try:
            return replay(self._model, self._inputs, self._actual)
        except EvaluationError:
            # A wrong layer can be an invalid input to the next, such as an index out of range.
            return self._expected

    def _get_reference(self, value: ir.Value) -> Array | None:
        return self._expected.get(get_name(value), get_constant(value))

    def _find_defect(self, value: ir.Value, references: Values) -> Defect | None:
        if value.name not in self._actual or value.name not in references:
            return None
        expected, actual = references[value.name], self._actual[value.name]
        if any(user.op_type == "Softmax" for user in value.consumers()):
            # Masked scores would drown the others, and their exact size does not matter.
            visible = (expected > -MASK_SIZE / 2) | (actual > -MASK_SIZE / 2)
            expected, actual = expected[visible], actual[visible]
        return find_defect(expected, actual, self._tolerance, find_scaling_op(value))

    def _trace_defects(self, start: ir.Value) -> dict[ir.Value, bool]:
        """Give the unbroken chain of suspect tensors up to `start`, and whether each begins it."""
        chain: dict[ir.Value, bool] = {}
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if value not in chain:
                before = self._list_visible(value)
                bad = [other for other in before if self._find_defect(other, self._expected)]
                chain[value] = not bad
                waiting += bad
        return chain

    def _list_visible(self, value: ir.Value) -> list[ir.Value]:
        """List the inputs of the node behind `value`, looking through tensors fused away."""
        visible, seen, waiting = [], set(), get_inputs(value)
        while waiting:
            other = waiting.pop()
            if other not in seen:
                seen.add(other)
                if other.name in self._actual:
                    visible.append(other)
                else:
                    waiting += get_inputs(other)
        return visible

    def _is_near_tie(self, value: ir.Value) -> bool:
        """Whether a node that decides only decided otherwise where the choice was close."""
        node, op_type = value.producer(), get_op(value)
        arguments = [self._get_reference(operand) for operand in get_inputs(value)]
        data = arguments[0] if arguments else None
        if node is None or data is None or data.dtype.kind != "f" or not np.isfinite(data).all():
            return False
        expected, actual = self._expected[get_name(value)], self._actual[get_name(value)]
        close = self._tolerance.near_tie * (np.ptp(data) if data.size > 1 else find_peak(data))
        if op_type in traits.RANKING and actual.dtype.kind == "i":
            axis = node.attributes.get_int("axis", -1 if op_type == "TopK" else 0)
            if not 0 <= actual.min() <= actual.max() < data.shape[axis]:
                return False
            best, chosen = (
                np.take_along_axis(
                    data, i if i.ndim == data.ndim else np.expand_dims(i, axis), axis
                )
                for i in (expected, actual)
            )
            return bool(np.abs(best - chosen).max() <= close)
        # An Equal is meant for exact values, so no closeness excuses it.
        if op_type in traits.COMPARISONS - {"Equal"} and arguments[1] is not None:
            return bool(np.abs(data - arguments[1])[expected != actual].max(initial=0) <= close)
        if op_type in _STEPS:
            differs = expected != actual
            error = np.abs(expected.astype(np.float64) - actual).max()
            return bool(differs.mean() <= 5 * self._tolerance.near_tie and error <= 2)
        return False

    def _is_explained(self, value: ir.Value) -> bool:
        """Whether a node with good inputs may give this suspect result without being wrong."""
        if self._is_near_tie(value):
            return True
        expected, actual = self._expected[get_name(value)], self._actual[get_name(value)]
        if self._tolerance.precision == INTEGERS.precision and get_op(value) in PROBABILITIES:
            # Ordinary noise in the scores moves a probability a long way.
            return not self._find_defect(value, self._replayed) and actual.min() < actual.max()
        if expected.size < FEW_ELEMENTS and (term := self._measure_term(value)):
            # One sum in a hundred is a hundredth of the usual size, and still has the usual error.
            return bool(np.abs(actual - expected).max() <= self._tolerance.near_tie * term)
        size = self._measure_inputs(value)
        is_zero = expected.dtype.kind == "f" and find_peak(expected) <= _ZERO * size
        cancels = get_op(value) in ("Add", "Sub", "ReduceSum", "ReduceMean")
        return is_zero and cancels and find_peak(actual) <= self._tolerance.near_tie * size / 4

    def _measure_term(self, value: ir.Value) -> float:
        """Measure the size of the terms, if `value` is a sum of many."""
        given = get_inputs(value)
        if get_op(value) == "Add":
            return max(map(self._measure_term, given))
        arrays = [self._get_reference(operand) for operand in given[: _SUMS.get(get_op(value), 0)]]
        floats = [a for a in arrays if a is not None and a.dtype.kind == "f" and a.size]
        if not arrays or len(floats) < len(arrays):
            return 0.0
        return math.prod(float(np.sqrt(np.mean(np.square(a, dtype=float)))) for a in floats)

    def _measure_inputs(self, value: ir.Value) -> float:
        arrays = map(self._get_reference, get_inputs(value))
        floats = [array for array in arrays if array is not None and array.dtype.kind == "f"]
        return max(map(find_peak, floats), default=0)

    def _advise(self, value: ir.Value) -> str:
        size, inputs = self._measure_inputs(value), get_inputs(value)
        expected = self._expected[get_name(value)]
        peak = find_peak(expected.astype(np.float64))
        if self._tolerance.precision == INTEGERS.precision:
            is_scores = any(user.op_type == "Softmax" for user in value.consumers())
            if max(size, peak) >= (MASK_SIZE if is_scores else 1e9):
                return (
                    f"A value of {max(size, peak):.3g} stretches its range. `qairt.convert` clamps "
                    "a mask that leads to a Softmax, if it does the quantizing; give any other "
                    "mask a constant just below the data, such as -100."
                )
            return (
                "Calibrate on data like this input, or give the layer more bits with "
                "`act_precision=16` or `target_sqnr_db`."
            )
        if expected.dtype.kind in "iu" and peak >= 2**31:
            return f"It reaches {peak:.6g}, and integers have 32 bits there. Run it on the CPU."
        if np.isnan(expected).any():
            return "The CPU gives NaN here, and the NPU has none. Check the inputs."
        rescale = "Give `qairt.convert` typical `samples`, so that it is rescaled."
        if max(size, peak) > FP16_MAX:
            outside = [v for v in (*inputs, value) if v.is_graph_input() or v.is_graph_output()]
            peaks = (find_peak(self._expected[get_name(v)].astype(float)) for v in outside)
            rescale = _OTHER_UNITS if max(peaks, default=0) > FP16_MAX else rescale
            return f"It reaches {max(size, peak):.6g}, and fp16 ends at {FP16_MAX:.0f}. {rescale}"
        divisor = self._get_reference(inputs[-1]) if get_op(value) in traits.DIVIDING else None
        if divisor is not None and find_peak(divisor) > LARGEST_DIVISOR:
            return f"It divides by {find_peak(divisor):.6g}, too much for the NPU's fp16. {rescale}"
        if 0 < peak < FP16_SMALLEST_NORMAL:
            rescale = _OTHER_UNITS if value.is_graph_output() else rescale
            return f"It stays under {peak:.3g}, where fp16 runs out of digits. {rescale}"
        if get_op(value) in ("Sin", "Cos") and size > _LARGEST_EXACT_ANGLE:
            return (
                f"Its angles reach {size:.4g}, which fp16 rounds by up to {size / 2048:.2g}. "
                "Compute this part on the host, and give its result to the model as an input."
            )
        return "`qairt.compare` shows the error layer by layer."

    def is_suspect(self, tensor: str) -> bool:
        value = self._values.get(tensor)
        return bool(value and self._find_defect(value, self._expected))

    def find_culprit(self, tensor: str) -> Culprit | None:
        """Find the first bad node behind a suspect tensor; None if close decisions explain it."""
        chain = self._trace_defects(self._values[tensor])
        ordered = [value for node in self._model.graph for value in node.outputs if value in chain]
        open_ended = [value for value in ordered if not self._is_explained(value)]
        at_fault = [value for value in open_ended if self._find_defect(value, self._replayed)]
        beginnings = [value for value in open_ended if chain[value]]
        for value in at_fault or beginnings:
            if node := value.producer():
                return Culprit(node, bool(at_fault), self._advise(value))
        return None
