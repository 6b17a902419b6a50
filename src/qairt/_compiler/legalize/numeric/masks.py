"""Clamps the huge negative constants with which masks hide scores from a Softmax.

Minus infinity times zero is NaN, and one element of -3.4e38 stretches a quantized range until all
real scores round to one value. The nodes between the constant and the Softmax are copied rather
than changed, so any other reader of the mask still sees the source's numbers.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric.measuring import run_samples
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array, Values
from qairt._graph.builder import Builder, Tensor, build_on
from qairt._graph.expressions import get_scalar, is_float, match_multiple, match_scalar
from qairt._graph.graphs import (
    find_nodes,
    get_constant,
    get_input,
    get_inputs,
    get_name,
    get_op,
    get_producer,
    tidy,
)
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import find_site

MASK_SIZE = 1e4
"""The smallest magnitude that is taken for a mask: BERT's original -10000."""
# Two masks can be added without overflow, and a score under 8 vanishes beside one, so that a row
# that is wholly masked stays uniform as in float32.
_FP16_FLOOR = -30000.0
_UNMEASURED_FLOOR = -100.0
# Even -1000 leaves 8 bits no steps for the scores. So small a number is clamped only if measured.
_MEASURED_SIZE = 500.0
# A score this far under its row's best has a weight that 16 bits cannot hold.
_VANISHING = 12.0
_MARGIN_FOR_UNSEEN_DATA = 1.5

# For each operator, the inputs whose numbers reach its output unscaled. None stands for all.
_CARRIED: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(traits.MOVES | {"Cast", "CastLike", "Dropout", "Neg"}, (0,)),
    **dict.fromkeys(("Add", "Sub", "Sum", "Min", "Max", "Concat")),
    **dict.fromkeys(("Pad", "ScatterND", "ScatterElements"), (0, 2)),
    "Clip": (0, 1),
    "Where": (1, 2),
}
_SCORES_INPUT = {"Softmax": 0, "Attention": 3}


def _get_filling(value: ir.Value) -> Array | None:
    """Get the numbers in a constant, also in one whose shape is only known at run time."""
    if (node := get_producer(value, "ConstantOfShape")) and "value" in node.attributes:
        return node.attributes["value"].as_tensor().numpy()
    return get_constant(value)


def _is_mask_sized(value: ir.Value, size: float = MASK_SIZE) -> bool:
    contents = _get_filling(value) if value.dtype and value.dtype.is_floating_point() else None
    if contents is None or contents.size == 0:
        return False
    return bool(contents.min() <= -size or contents.max() >= size)


def _is_switch(value: ir.Value, is_enough: bool) -> bool:
    """Whether a tensor is a plain or inverted 0-or-1 mask, as far as the graph can tell.

    Any float input might be one. It counts only where `is_enough`: it is inverted, or it is about
    to be multiplied by a negative number.
    """
    op_type, inputs = get_op(value), get_inputs(value)
    if (contents := _get_filling(value)) is not None:
        return bool(np.isin(contents, (-1, 0, 1)).all())
    if value.dtype is not None and not value.dtype.is_floating_point():
        return True
    if op_type in traits.MOVES | {"Cast", "CastLike", "Neg"}:
        return _is_switch(inputs[0], is_enough)
    if op_type in ("Sub", "Add", "Mul", "Min", "Max", "Concat", "Where"):
        has_constant = any(get_constant(operand) is not None for operand in inputs)
        return all(_is_switch(operand, is_enough or has_constant) for operand in inputs)
    return value.is_graph_input() and is_enough


def applies_mask(value: ir.Value) -> bool:
    """Whether the node behind `value` puts a huge constant in some of its elements."""
    op_type, inputs = get_op(value), get_inputs(value)
    for index, operand in enumerate(inputs):
        contents = _get_filling(operand) if _is_mask_sized(operand) else None
        if contents is None or not np.isin(contents, (contents.min(), contents.max())).all():
            continue
        if op_type == "Mul":
            return _is_switch(inputs[1 - index], bool(contents.min() < 0))
        # Two numbers of which neither leaves a score as it is are data.
        if contents.min() != contents.max() and np.abs(contents).min() > 1:
            continue
        is_everywhere = contents.size == 1 and op_type in ("Add", "Sub", "Min", "Max", "Clip")
        return op_type in _CARRIED and not is_everywhere
    return False


def find_masked(peaks: Mapping[ir.Value, float], fed: Collection[str] = ()) -> set[ir.Value]:
    """Find the tensors, given in order with their measured peaks, that are large by a mask.

    `fed` names the inputs that are masks.
    """
    masked: set[ir.Value] = set()
    for value, peak in peaks.items():
        if peak > MASK_SIZE / 2:
            inherits = value.name in fed or not masked.isdisjoint(get_inputs(value))
            if inherits or (applies_mask(value) and not _scales_data(value, peaks)):
                masked.add(value)
    return masked


def _scales_data(value: ir.Value, peaks: Mapping[ir.Value, float]) -> bool:
    """Whether the samples show that what looks like a switch in a product is none."""
    return get_op(value) == "Mul" and any(peaks.get(x, 1) not in (0, 1) for x in get_inputs(value))


def find_fed_masks(samples: Sequence[Values]) -> set[str]:
    """Find the inputs that hold a mask with its constants already in it."""
    return {name for sample in samples for name, array in sample.items() if _holds_mask(array)}


def _may_carry(value: ir.Value) -> bool:
    return get_op(value) in _CARRIED or get_op(value) in ("Mul", "Div")


def _trace_scores(graph: ir.Graph) -> list[ir.Value]:
    """List in order the tensors from which a mask could reach a Softmax. No weight is read."""
    found: set[ir.Value | None] = set()
    for node in reversed(graph):
        result = node.outputs[0]
        if get_op(node) in _SCORES_INPUT or (result in found and _may_carry(result)):
            found.update(node.inputs)
    values = (*graph.initializers.values(), *graph.inputs, *(node.outputs[0] for node in graph))
    return [value for value in values if value in found]


def _factor_out(model: ir.Model, value: ir.Value, size: float) -> bool:
    """Rewrite `m * c - c` as `(m - 1) * c`, so that no two huge numbers have to cancel."""
    terms = get_inputs(value) if get_op(value) in ("Add", "Sub") else []
    for index, term in enumerate(terms):
        product, other = match_scalar(term, "Mul"), get_scalar(terms[1 - index])
        if product and other and size <= abs(other) == abs(product[1]) < math.inf:
            op, factor = find_site(model, value), product[1]
            switch = Tensor(op, product[0])
            one = switch.like(other / factor)
            op.replace([(op.again(one, switch) if index else op.again(switch, one)) * factor])
            return True
    return False


class _Goal(NamedTuple):
    """Which constants count as a mask, and the floor to which they are clamped."""

    floor: float
    size: float = MASK_SIZE
    """The smallest magnitude that is taken for a mask."""
    fed: Collection[str] = ()
    """The inputs that arrive with the constants of a mask in them."""
    is_exact: bool = False
    """Whether a mask that is above the floor is lowered to it."""


class _Clamp:
    """Gives each tensor that carries a mask a twin in which it adds no less than the floor."""

    def __init__(self, model: ir.Model, goal: _Goal) -> None:
        self._model = model
        self._floor, self._size, fed, self._is_exact = goal
        self._twins: dict[tuple[ir.Value, float, bool], ir.Value] = {}
        self._masked: set[ir.Value | None] = set()
        for value in _trace_scores(model.graph):
            is_fed = value.is_graph_input() and value.name in fed
            inherits = _may_carry(value) and not self._masked.isdisjoint(get_inputs(value))
            if is_fed or inherits or _is_mask_sized(value, self._size):
                self._masked.add(value)

    def make_twin(self, value: ir.Value, user: ir.Node, gain: float, is_term: bool) -> ir.Value:
        """Make the twin of a value scaled by `gain` and, with `is_term`, added to the scores."""
        key = (value, gain, is_term)
        if value in self._masked and key not in self._twins:
            if (contents := _get_filling(value)) is not None:
                self._twins[key] = self._clamp_constant(value, contents, user, gain)
            elif not value.is_graph_input():
                self._twins[key] = self._clamp_result(value, gain, is_term)
            elif is_term and gain > 0:
                fed = build_on(self._model, value, user)
                self._twins[key] = fed.at_least(self._floor / gain).insert()
        return self._twins.get(key, value)

    def _clamp_constant(
        self, value: ir.Value, contents: Array, user: ir.Node, gain: float
    ) -> ir.Value:
        signed = contents.astype(np.float64) * np.sign(gain)
        hidden = (signed <= -self._size) & (self._is_exact | (signed * abs(gain) < self._floor))
        # Large numbers that all differ are data, not a mask.
        if not hidden.any() or (hidden.all() and np.unique(contents).size > 2):
            return value
        floor = np.clip(self._floor / gain, -6e4, 6e4)
        clamped = np.where(hidden, floor, contents).astype(contents.dtype)
        if get_op(value) == "ConstantOfShape":
            return find_site(self._model, value).copy(get_inputs(value), value=ir.tensor(clamped))
        return Builder(self._model, user).constant(clamped).insert()

    def _clamp_result(self, value: ir.Value, gain: float, is_term: bool) -> ir.Value:
        op = find_site(self._model, value)
        node, inputs = op.node, list(op.node.inputs)
        for index, factor in self._find_factors(node, gain, is_term).items():
            if (operand := inputs[index]) is not None:
                joins = is_term or get_op(node) in ("Add", "Sub", "Sum", "Where", "Min")
                inputs[index] = self.make_twin(operand, node, gain * factor, joins)
        return value if inputs == list(node.inputs) else op.copy(inputs)

    def _find_factors(self, node: ir.Node, gain: float, is_term: bool) -> dict[int, float]:
        """Find the inputs of a node that may hold a mask, with their factors."""
        value = node.outputs[0]
        op_type, inputs = get_op(value), get_inputs(value)
        if op_type in _CARRIED:
            negated = {"Sub": 1, "Neg": 0}.get(op_type)
            indices = _CARRIED[op_type] or range(len(node.inputs))
            return {i: -1.0 if i == negated else 1.0 for i in indices if i < len(node.inputs)}
        multiple = match_multiple(value)
        if multiple and abs(multiple[1]) < self._size:
            return {inputs.index(multiple[0]): multiple[1]}
        if op_type != "Mul" or not is_term:
            return {}
        if product := match_scalar(value, "Mul"):
            # The switch is 1 or -1 where it hides, whichever makes the product negative.
            is_negative = product[1] * gain < 0
            if _is_switch(product[0], is_negative):
                return {1 - inputs.index(product[0]): 1.0 if is_negative else -1.0}
            return {}
        return {index: 1.0 for index in (0, 1) if _is_switch(inputs[1 - index], True)}


def _clamp(model: ir.Model, context: PassContext, goal: _Goal) -> bool:
    """Clamp the masks, and report that. Returns whether any was factored, which is not reported."""
    factored = [_factor_out(model, value, goal.size) for value in _trace_scores(model.graph)]
    clamp = _Clamp(model, goal)
    for node in find_nodes(model, *_SCORES_INPUT):
        index = _SCORES_INPUT[node.op_type]
        if (scores := get_input(node, index)) and is_float(scores):
            clamped = clamp.make_twin(scores, node, 1.0, is_term=node.op_type == "Attention")
            if clamped is not scores:
                node.replace_input_with(index, clamped)
                context.report(node, f"the constant of its mask is clamped to {goal.floor:g}")
    return any(factored)


def _measure_lead(scores: Array, node: ir.Node, floor: float) -> float:
    """Measure how far a hidden score, unmasked, would lie above its row's best visible one."""
    axis = node.attributes.get_int("axis", -1)
    hidden = scores < floor / 2
    best_hidden = np.where(hidden, scores - floor, -np.inf).max(axis)
    best_visible = np.where(hidden, -np.inf, scores).max(axis)
    rows = np.isfinite(best_visible)
    return float((best_hidden[rows] - best_visible[rows]).max(initial=-np.inf))


def _measure_goal(model: ir.Model, samples: Sequence[Values]) -> _Goal:
    """Find the goal with the floor nearest to zero that hides the samples' masked scores."""
    fed = find_fed_masks(samples)
    probe, trial, floor = model.clone(), PassContext(), -MASK_SIZE + 1
    if samples:
        _clamp(probe, trial, _Goal(floor, _MEASURED_SIZE, fed, is_exact=True))
        tidy(probe)
    clamped = {applied.node for applied in trial.applied}
    nodes = [node for node in probe.graph if node.name in clamped]
    if not nodes or any(get_op(node) != "Softmax" for node in nodes):
        return _Goal(_UNMEASURED_FLOOR, fed=fed)
    readers = {get_name(node.inputs[0]): node for node in nodes if node.inputs[0] is not None}
    lead, width = -math.inf, 0.0
    for tensors in run_samples(probe, samples, list(readers)):
        for name, node in readers.items():
            scores = tensors[name].astype(np.float64)
            lead = max(lead, _measure_lead(scores, node, floor))
            width = max(width, float(np.abs(scores[scores > floor / 2]).max(initial=0.0)))
    # Other data may hide other positions, or these samples none, so the scores' size counts too.
    depth = math.ceil(_MARGIN_FOR_UNSEEN_DATA * max(lead, width) + _VANISHING)
    return _Goal(-float(depth), _MEASURED_SIZE, fed)


def _holds_mask(array: Array) -> bool:
    """Whether the large numbers of a tensor are all one and the same, and negative."""
    large = array[np.abs(array) >= MASK_SIZE] if array.dtype.kind == "f" else ()
    return len(large) > 0 and bool(np.min(large) == np.max(large) < 0)


@make_pass("clamp-masks")
def clamp_masks(model: ir.Model, context: PassContext) -> bool:
    return _clamp(model, context, _Goal(_FP16_FLOOR))


@make_pass("clamp-masks")
def clamp_masks_for_integers(model: ir.Model, context: PassContext) -> bool:
    return _clamp(model, context, _measure_goal(model, context.samples))
