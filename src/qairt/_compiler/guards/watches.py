"""Adds watches to a float graph: readings of the few tensors whose range no proof gives.

A watch costs a pass over its tensor, so one is placed only where bounds alone would pass fp16's
range. Placing them assumes typical sizes; the proof is later made with the sizes that were read.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qairt._compiler.guards.bounds import list_bounds
from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX, FP16_SMALLEST_NORMAL, LARGEST_DIVISOR
from qairt._core.range_proof import (
    UNBOUNDED,
    WATCHES,
    Bound,
    Interval,
    RangeProof,
    measure_floor,
    measure_peak,
    narrow,
)
from qairt._formats.manifest import Binding
from qairt._graph.builder import Builder, Tensor
from qairt._graph.expressions import (
    get_only_user,
    get_scalar,
    is_float,
    look_behind,
    match_multiple,
)
from qairt._graph.graphs import (
    get_constant,
    get_inputs,
    get_name,
    get_op,
    get_shape,
    get_spec,
    tidy,
)
from qairt._graph.passes import PassContext, run_passes
from qairt._graph.weights import fold_batch_norms

_TYPICAL: Interval = (-16.0, 16.0)
# From here fp16 rounds an angle by a sixtieth of a radian.
_LARGEST_ANGLE = 64.0
# From here it puts one number in a hundred on the other side of a whole one.
_LARGEST_ROUNDED = 16.0
_MAGNIFYING = traits.DIVIDING | {"Log", "Sign", "LpNormalization"}


def add_watches(model: ir.Model) -> tuple[RangeProof, list[Binding]]:
    """Add the watches. Returns the proof, and the binding of the new output if there is one."""
    # ONNX Runtime folds these too, unless a watch is in between.
    run_passes(model, [fold_batch_norms], PassContext())
    placer = _Placer(model.graph)
    for node in model.graph:
        placer.visit(node)
    proof = RangeProof(
        list(placer.bounds.values()),
        list(map(get_name, placer.peaks)),
        list(map(get_name, placer.floors)),
    )
    if not (placer.peaks or placer.floors):
        return proof, []
    builder = Builder(model, model.graph[-1])
    readings = [
        *(_read(Tensor(builder, value), "Max") for value in placer.peaks),
        *(_read(Tensor(builder, value), "Min") for value in placer.floors),
    ]
    output = builder.concat(readings, 0).insert()
    output.name = WATCHES
    model.graph.outputs.append(output)
    tidy(model)
    return proof, [Binding(get_spec(output), WATCHES, debug_only=True)]


class _Placer:
    """Goes through a graph in order, and picks the tensors to watch where bounds do not hold."""

    def __init__(self, graph: ir.Graph) -> None:
        self.peaks: dict[ir.Value, None] = {}
        self.floors: dict[ir.Value, None] = {}
        # Integers that enter a graph's arithmetic are nearly always a mask.
        self._known = {get_name(v): _TYPICAL if is_float(v) else (0.0, 1.0) for v in graph.inputs}
        # Inputs and outputs are read on the host.
        self._observed = {get_name(value) for value in (*graph.inputs, *graph.outputs)}
        self.bounds = {name: Bound(name, "within", (), UNBOUNDED) for name in self._known}

    def visit(self, node: ir.Node) -> None:
        bounds = [bound for bound in list_bounds(node) if bound.tensor not in self.bounds]
        self.bounds |= {bound.tensor: bound for bound in bounds}
        self._compute(bounds)
        for value in _list_magnified(node):
            self._require_floor(value)
        for value, ceiling in _list_ceilings(node):
            self._require_ceiling(value, ceiling)
        self._compute(bounds)
        for output in filter(is_float, node.outputs):
            user = get_only_user(output)
            # What saturates below zero is cut off, and a watch after the Relu needs no Abs.
            if user is None or get_op(user) != "Relu":
                self._watch_a_cheaper_operand(output, bounds)
                self._require_ceiling(output, FP16_MAX)

    def _compute(self, bounds: list[Bound]) -> None:
        for bound in bounds:
            observed = _TYPICAL if bound.tensor in self._observed else UNBOUNDED
            self._known[bound.tensor] = narrow(bound.compute(self._known), observed)

    def _watch_a_cheaper_operand(self, output: ir.Value, bounds: list[Bound]) -> None:
        """Watch a rectified or smaller operand, if that keeps the output in range."""
        if measure_peak(self._known[get_name(output)]) <= FP16_MAX:
            return
        for value in sorted(filter(is_float, get_inputs(output)), key=_estimate_cost):
            name = get_name(value)
            if name in self._observed or _estimate_cost(value) >= _estimate_cost(output):
                continue
            before, self._known[name] = self._known[name], narrow(self._known[name], _TYPICAL)
            self._compute([bound for bound in bounds if bound.tensor != name])
            if measure_peak(self._known[get_name(output)]) <= FP16_MAX:
                self._watch(value)
                return
            self._known[name] = before
            self._compute(bounds)

    def _watch(self, value: ir.Value) -> None:
        self.peaks[value] = None
        self._observed.add(name := get_name(value))
        self._known[name] = narrow(self._known[name], _TYPICAL)

    def _require_ceiling(self, value: ir.Value, ceiling: float) -> None:
        bound = self.bounds[name := get_name(value)]
        self.bounds[name] = bound._replace(ceiling=min(ceiling, bound.ceiling))
        if measure_peak(self._known[name]) > ceiling and _estimate_cost(value) < math.inf:
            self._watch(value)

    def _require_floor(self, value: ir.Value) -> None:
        name = get_name(value)
        # No watch can read a tensor whose shape is open.
        if measure_floor(self._known[name]) >= FP16_SMALLEST_NORMAL or get_shape(value) is None:
            self.bounds[name] = self.bounds[name]._replace(floor=FP16_SMALLEST_NORMAL)
        elif get_constant(value) is None:
            self.floors[value] = None


def _list_magnified(node: ir.Node) -> Iterator[ir.Value]:
    """List the tensors whose smallest elements decide the node's result."""
    given = get_inputs(node)
    inverts = get_op(node) == "Pow" and (get_scalar(given[1]) or -1) < 0
    if not (inverts or get_op(node) in _MAGNIFYING):
        return
    value = last = given[1] if get_op(node) == "Div" else given[0]
    if not is_float(value):
        return
    yield value
    # A root or a factor can lift a number that has already lost its digits.
    while (multiple := match_multiple(value)) or get_op(value) in traits.MOVES | {"Sqrt"}:
        value = multiple[0] if multiple else get_inputs(value)[0]
    if value is not last:
        yield value


def _list_ceilings(node: ir.Node) -> Iterator[tuple[ir.Value, float]]:
    """List the operands that must stay smaller than fp16's range."""
    given = get_inputs(node)
    if get_op(node) in traits.DIVIDING and is_float(given[-1]):
        yield given[-1], LARGEST_DIVISOR
    elif get_op(node) in ("Sin", "Cos"):
        yield given[0], _LARGEST_ANGLE
    elif get_op(node) in traits.ROUNDING:
        yield given[0], _LARGEST_ROUNDED


def _is_rectified(value: ir.Value) -> bool:
    return get_op(look_behind(value, traits.MOVES | {"MaxPool"})) in ("Relu", "Abs", "Exp")


def _estimate_cost(value: ir.Value) -> float:
    shape = get_shape(value)
    if shape is None or 0 in shape or get_constant(value) is not None:
        return math.inf
    return math.prod(shape) * (1 if _is_rectified(value) else 2)


def _read(x: Tensor, reduction: str) -> Tensor:
    """Read the largest or the smallest magnitude of a tensor, as one float32."""
    x = x.cast(np.float32)
    x = x if _is_rectified(x.value) else abs(x)
    if x.rank > 4:
        x = x.reshape(-1, *x.shape[-3:])
    if x.rank == 4 and 1 < math.prod(x.shape[2:]) < x.size:
        # Over a picture's rows and columns first, it takes a third of the cycles.
        x = x.reduce(reduction, (2, 3))
    if x.size > 1:
        x = x.reduce(reduction, range(x.rank))
    # A copy, so that a watched tensor of one element keeps its name.
    return x.builder("Identity", x.reshape(1))
