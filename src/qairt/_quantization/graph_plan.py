"""Spells out the planner's decisions for every tensor of a graph, and for every use of one."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from qairt._graph.graphs import name_of
from qairt._quantization.biases import Bias, bias_of, encode_bias, with_room_for
from qairt._quantization.layers import NORMS, Layer, Signal
from qairt._quantization.plan import FILE, Choice, Planner, Precision, Widths
from qairt._quantization.ranges import symmetric

# Input scale times weight scale over output scale. Far below this, the NPU's result is noise.
_LEAST_MULTIPLIER = 2.0**-24
_NORM_BIAS_LEVELS = 2**20

Use: TypeAlias = tuple[str, int]
"""The name of a node, and the position of one of its inputs."""


@dataclass
class GraphPlan:
    """All that the writer of QuantizeLinear and DequantizeLinear nodes has to know."""

    activations: dict[str, Choice] = field(default_factory=dict)
    conversions: dict[Use, Choice] = field(default_factory=dict)
    """Where a node reads an activation in another encoding than it is stored in."""
    constants: dict[Use, Choice] = field(default_factory=dict)
    biases: dict[Use, Bias] = field(default_factory=dict)
    unrounded: set[str] = field(default_factory=set)
    """The nodes that read their inputs from before any rounding."""


def plan_graph(planner: Planner, widths: Widths) -> GraphPlan:
    plan = GraphPlan(unrounded=set(map(name_of, planner.unrounded)))
    for signal in planner.network.signals:
        if (bits := planner.stored_bits(signal, widths)) is not None:
            _plan_signal(plan, planner, signal, bits)
    for layer, precision in widths.items():
        read = _plan_reads(plan, planner, layer, widths)
        _plan_constants(plan, planner, layer, precision, read)
        if layer.activation and not planner.absorbs_activation(layer, precision.activations):
            output = plan.activations[layer.outputs[0].name]
            plan.activations[name_of(layer.node.outputs[0])] = output._replace(origin="shared")
    return plan


def _plan_signal(plan: GraphPlan, planner: Planner, signal: Signal, bits: int) -> None:
    choice = planner.of_signal(signal, bits)
    chosen_for = planner.network.given_in(signal) or signal.tensors[0]
    for value in signal.tensors:
        is_own = value is chosen_for or (
            choice.origin == FILE and value.name in planner.network.given
        )
        chosen = choice if is_own else choice._replace(origin="shared")
        if value.is_initializer() and not value.is_graph_input():
            for node, position in value.uses():
                if position == 0 and node in planner.network.movers:
                    plan.constants[name_of(node), 0] = chosen
        else:
            plan.activations[name_of(value)] = chosen


def _plan_reads(
    plan: GraphPlan, planner: Planner, layer: Layer, widths: Widths
) -> dict[int, Choice]:
    """Returns the encoding in which the layer reads each activation, by position."""
    read = {}
    for position, value in enumerate(layer.node.inputs):
        signal = planner.network.signal_of.get(value) if value is not None else None
        if value is None or signal not in layer.inputs or value.name not in plan.activations:
            continue
        assert signal is not None
        stored = plan.activations[name_of(value)]
        is_weight = position == 1 and layer.computed_weight is not None
        choice = _choose_read(planner, signal, widths[layer], is_weight)
        read[position] = choice
        if choice.signed or choice.encoding.bits != stored.encoding.bits:
            plan.conversions[layer.name, position] = choice
    return read


def _choose_read(planner: Planner, signal: Signal, precision: Precision, is_weight: bool) -> Choice:
    if not is_weight:
        return planner.of_signal(signal, precision.activations)
    if precision.weights < 16:
        # Else the NPU would narrow it itself, and the CPU's result would not show that.
        return planner.of_signal(signal, 8)
    limits = np.array(planner.of_signal(signal, 16).encoding.range, np.float32)
    return Choice(symmetric(limits, 16, None), "shared", signed=True)


def _plan_constants(
    plan: GraphPlan, planner: Planner, layer: Layer, precision: Precision, read: dict[int, Choice]
) -> None:
    for constant in layer.constants:
        if constant.role != "bias":
            choice = planner.of_constant(layer, constant, precision)
            plan.constants[layer.name, constant.position] = choice
    first, second = ((layer.name, position) for position in (0, 1))
    data, weight = read.get(0) or plan.constants.get(first), plan.constants.get(second)
    if data is None or not (layer.weight or layer.bias):
        return
    is_norm = layer.node.op_type in NORMS
    if weight is not None and not is_norm:
        output = planner.of_signal(layer.outputs[0], precision.activations)
        least = _LEAST_MULTIPLIER * output.encoding.scale / data.encoding.scale.astype(np.float64)
        weight = plan.constants[second] = weight.coarsen_to(least)
    if layer.bias is None:
        return
    values = bias_of(planner, layer, layer.bias, weight)
    if is_norm:
        # A norm's result does not grow with its input, so the steps of its bias must not either.
        scale = np.array([(np.abs(values).max() or 1) / _NORM_BIAS_LEVELS], np.float32)
    else:
        if weight is not None:
            weight = plan.constants[second] = with_room_for(values, weight, data.encoding.scale)
        scale = data.encoding.scale * (weight or read[1]).encoding.scale
    plan.biases[layer.name, layer.bias.position] = encode_bias(values, scale)
