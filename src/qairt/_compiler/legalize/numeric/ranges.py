"""Keeps tensors within fp16's range by storing them in other units, as measured on samples.

A tensor's `shift` says that it is stored divided by `2**shift`. Shifts follow from operator to
operator (a product adds them, a root halves one, a sum needs them equal), and end at the first
tensor that fits again.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric import homogeneity
from qairt._compiler.legalize.numeric.extents import Extent, Measurements, measure
from qairt._compiler.legalize.numeric.refinements import refine
from qairt._compiler.legalize.numeric.scaling import multiply_in_steps
from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX
from qairt._core.source_map import TensorOrigin
from qairt._graph.builder import build_on
from qairt._graph.expressions import find_float_inputs, is_float
from qairt._graph.graphs import find_nodes, get_constant, get_name, get_op, replace_output, tidy
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import Site

# The NPU multiplies by the reciprocal, which it flushes to zero from 2**14 on.
_RESERVE_OF_A_DIVISOR = 2
# What these leave out of their result may as well saturate.
_CHOOSING = ("Clip", "Max", "Min", "Where")


class _Rescaler:
    """Goes through a graph in order, and gives each tensor a shift with which it fits."""

    def __init__(self, model: ir.Model, context: PassContext, measured: Measurements) -> None:
        self._model, self._context = model, context
        self._extents, self._masked = measured.extents, measured.masked
        self._shifts: dict[ir.Value, float] = {}
        self._versions: dict[tuple[ir.Value, float], ir.Value] = {}

    def _feed(self, node: ir.Node, index: int, shift: float) -> None:
        """Give `node` one of its inputs with this shift."""
        value = node.inputs[index]
        if value is None or shift == self._shifts.get(value, 0):
            return
        if (value, shift) not in self._versions:
            factor = 2.0 ** (self._shifts.get(value, 0) - shift)
            x = build_on(self._model, value, value.producer() or node)
            if (contents := get_constant(value)) is not None:
                scaled = x.like((contents.astype(np.float64) * factor).clip(-FP16_MAX, FP16_MAX))
            else:
                scaled = multiply_in_steps(x, factor)
            self._versions[value, shift] = scaled.insert()
        node.replace_input_with(index, self._versions[value, shift])

    def _choose_shift(self, node: ir.Node, data: Sequence[ir.Value]) -> float:
        """Choose one shift that suits a node's data, and that some of it has already if it can."""
        if get_op(node) in homogeneity.INVARIANT:
            # A constant that is compared with may lie far outside the data.
            seen = [self._extents[value] for value in data if get_constant(value) is None]
            extent = max(seen, key=lambda each: each.high, default=Extent())
        else:
            results = [self._extents[value] for value in node.outputs if is_float(value)]
            terms = [] if node.op_type in _CHOOSING else data
            tops = [Extent(high=self._extents[value].high) for value in terms]
            extent = functools.reduce(Extent.join, results + tops, Extent())
        best = extent.find_shift()
        present = (self._shifts[value] for value in data if value in self._shifts)
        return best and next((s for s in present if not extent.shift(s).find_shift()), best)

    def _shift_factors(
        self, factors: Sequence[ir.Value], powers: Sequence[float], result: Extent
    ) -> list[float]:
        extents = [self._extents[value] for value in factors]
        shifts = [self._shifts.get(value, 0) for value in factors]
        for index, value in enumerate(factors):
            if powers[index] < 0 or get_constant(value) is not None:
                reserve = _RESERVE_OF_A_DIVISOR if powers[index] == -1 else 0
                shifts[index] += extents[index].shift(shifts[index]).find_shift(reserve)

        def find_room(index: int) -> float:
            extent = extents[index].shift(shifts[index])
            if powers[index] == -1:
                extent = extent._replace(high=extent.high + _RESERVE_OF_A_DIVISOR)
            return extent.find_room(is_shrinking=step * powers[index] > 0)

        missing: float = result.shift(float(np.dot(powers, shifts))).find_shift()
        step = math.copysign(1, missing)
        while missing * step > 0:
            # One bit at a time, from the factor that can best spare it.
            index = max(range(len(factors)), key=find_room)
            if missing < 0 and abs(powers[index]) > -missing:
                break  # To grow too far could overflow.
            shifts[index] += step * math.copysign(1, powers[index])
            missing -= step * abs(powers[index])
        return shifts

    def _plan(self, node: ir.Node) -> tuple[dict[int, float], float]:
        """Plan the shift of each input that should have one, and the shift of the result."""
        operator, inputs, result = get_op(node), find_float_inputs(node), node.outputs[0]
        huge = [value for value in inputs.values() if 2 ** self._extents[value].high > FP16_MAX]
        if not self._masked.isdisjoint([result, *huge]):
            return {}, 0
        if (1 if operator == "Where" else 0) not in inputs:
            return {}, 0
        if operator in homogeneity.LINEAR or operator in homogeneity.INVARIANT:
            data = homogeneity.find_scaling_inputs(node)
            shift = self._choose_shift(node, list(data.values()))
            return dict.fromkeys(data, shift), shift if operator in homogeneity.LINEAR else 0
        if powers := homogeneity.get_powers(node):
            factors = [inputs[index] for index in range(len(powers))]
            shifts = self._shift_factors(factors, powers, self._extents[result])
            shift = float(np.dot(powers, shifts))
            return dict(enumerate(shifts)) | ({2: shift} if 2 in inputs else {}), shift
        return {}, 0

    def _rescale_logarithm(self, node: ir.Node) -> bool:
        """Turn the shift of an Exp or a Log into an offset. Returns whether `node` needed that."""
        result = node.outputs[0]
        extent = self._extents.get(result, Extent())
        if get_op(node) == "Log" and (value := node.inputs[0]) in self._shifts:
            op = Site(self._model, node)
            corrected = op.again(*op.inputs) + self._shifts[value] * math.log(2)
            op.replace([corrected])
            self._extents[corrected.value] = extent
            return True
        if get_op(node) == "Exp" and (shift := extent.find_shift()):
            self._feed(node, 0, 0)
            lowered = build_on(self._model, result, node).operands[0] - shift * math.log(2)
            node.replace_input_with(0, lowered.insert())
            self._settle(node, shift)
            return True
        return False

    def _settle(self, node: ir.Node, shift: float) -> None:
        """Record that the results of `node` have `shift`, and undo it where they fit without."""
        for result in filter(is_float, node.outputs):
            name, users, is_output = get_name(result), result.uses(), result.is_graph_output()
            fits = not self._extents[result].find_shift()
            self._shifts[result] = shift
            result.name = f"{name}/scaled"
            if fits or is_output:
                restored = multiply_in_steps(build_on(self._model, result, node), 2**shift).insert()
                restored.name, self._extents[restored] = name, self._extents[result]
                self._versions[result, 0] = restored
                replace_output(self._model.graph, result, restored)
                for user, index in users if fits else ():
                    user.replace_input_with(index, restored)
            else:
                origin = self._context.renamed.pop(name, TensorOrigin(name))
                self._context.renamed[result.name] = origin._replace(scale=origin.scale * 2**shift)

    def rescale(self, node: ir.Node) -> None:
        """Shift a node's inputs and results as they need."""
        peak = 2 ** self._extents.get(node.outputs[0], Extent()).high
        if not self._rescale_logarithm(node):
            shifts, shift = self._plan(node)
            for index in range(len(node.inputs)):
                self._feed(node, index, shifts.get(index, 0))
            if get_op(node) in traits.NORMS and shifts.get(0):
                epsilon = node.attributes.get_float("epsilon", 1e-5) / 4 ** shifts[0]
                node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
            if shift == 0:
                if any(shifts.values()):
                    self._context.report(node, "its inputs are rescaled to fit in fp16")
                return
            self._settle(node, shift)
        self._context.report(node, f"rescaled to fit in fp16: the samples take it to {peak:.3g}")


@make_pass("rescale-measured")
def rescale_measured(model: ir.Model, context: PassContext) -> None:
    # A quantized graph has ranges of its own, and a branch or loop reads tensors unannounced.
    if not context.samples or find_nodes(model, "QuantizeLinear", *traits.CONTROL_FLOW):
        return
    measured = measure(model, context.samples)
    if refine(model, context, measured):
        tidy(model)
        measured = measure(model, context.samples)
    rescaler = _Rescaler(model, context, measured)
    for node in list(model.graph):
        rescaler.rescale(node)
