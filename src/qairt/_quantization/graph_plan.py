"""Spells out the chosen encodings for every tensor of a graph, and for every use of one."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from qairt._graph.graphs import get_name
from qairt._quantization.biases import Bias, correct_bias, encode_bias, make_room_for
from qairt._quantization.layers import NORMS, Layer, TensorGroup
from qairt._quantization.plan import FILE, Choice, Chooser, Precision, Widths
from qairt._quantization.ranges import encode_weight

# Input scale times weight scale over output scale. Far below this, the NPU's result is noise.
_MIN_MULTIPLIER = 2.0**-24
_NORM_BIAS_LEVELS = 2**20

Use: TypeAlias = tuple[str, int]
"""The name of a node, and the position of one of its inputs."""


@dataclass
class EncodingPlan:
    """All that the writer of QuantizeLinear and DequantizeLinear nodes has to know."""

    activations: dict[str, Choice] = field(default_factory=dict)
    conversions: dict[Use, Choice] = field(default_factory=dict)
    """Where a node reads an activation in another encoding than it is stored in."""
    constants: dict[Use, Choice] = field(default_factory=dict)
    biases: dict[Use, Bias] = field(default_factory=dict)
    unrounded: set[str] = field(default_factory=set)
    """The nodes that read their inputs from before any rounding."""


def plan_graph(chooser: Chooser, widths: Widths) -> EncodingPlan:
    plan = EncodingPlan(unrounded=set(map(get_name, chooser.unrounded)))
    for group in chooser.network.groups:
        if (bits := chooser.find_bits(group, widths)) is not None:
            _plan_group(plan, chooser, group, bits)
    for layer, precision in widths.items():
        _plan_layer(plan, chooser, layer, precision)
        if layer.activation and not chooser.absorbs_activation(layer, precision.activations):
            output = plan.activations[layer.outputs[0].name]
            plan.activations[get_name(layer.node.outputs[0])] = output._replace(origin="shared")
    return plan


def _plan_group(plan: EncodingPlan, chooser: Chooser, group: TensorGroup, bits: int) -> None:
    choice = chooser.encode_group(group, bits)
    chosen_for = chooser.network.find_given(group) or group.tensors[0]
    for value in group.tensors:
        is_given = choice.origin == FILE and value.name in chooser.network.given
        chosen = choice if value is chosen_for or is_given else choice._replace(origin="shared")
        if value.is_initializer() and not value.is_graph_input():
            for node, position in value.uses():
                if position == 0 and node in chooser.network.movers:
                    plan.constants[get_name(node), 0] = chosen
        else:
            plan.activations[get_name(value)] = chosen


def _plan_reads(
    plan: EncodingPlan, chooser: Chooser, layer: Layer, precision: Precision
) -> dict[int, Choice]:
    """Plan the conversions of a layer's activations. Returns what it reads, by position."""
    read = {}
    for position, value in enumerate(layer.node.inputs):
        if value is None or (stored := plan.activations.get(get_name(value))) is None:
            continue
        if (group := chooser.network.group_at.get(value)) is None or group not in layer.inputs:
            continue
        is_weight = position == 1 and layer.computed_weight is not None
        choice = read[position] = _choose_read(chooser, group, precision, is_weight)
        if choice.signed or choice.encoding.bits != stored.encoding.bits:
            plan.conversions[layer.name, position] = choice
    return read


def _choose_read(
    chooser: Chooser, group: TensorGroup, precision: Precision, is_weight: bool
) -> Choice:
    if not is_weight:
        return chooser.encode_group(group, precision.activations)
    if precision.weights < 16:
        # Else the NPU would narrow it itself, and the CPU's result would not show that.
        return chooser.encode_group(group, 8)
    limits = np.array(chooser.encode_group(group, 16).encoding.range, np.float32)
    return Choice(encode_weight(limits, 16, None), "shared", signed=True)


def _plan_layer(plan: EncodingPlan, chooser: Chooser, layer: Layer, precision: Precision) -> None:
    read = _plan_reads(plan, chooser, layer, precision)
    for constant in layer.constants:
        if constant.role != "bias":
            choice = chooser.encode_constant(layer, constant, precision)
            plan.constants[layer.name, constant.position] = choice
    first, second = ((layer.name, position) for position in (0, 1))
    data, weight = read.get(0) or plan.constants.get(first), plan.constants.get(second)
    if data is None or not (layer.weight or layer.bias):
        return
    is_norm = layer.node.op_type in NORMS
    if weight is not None and not is_norm:
        output = chooser.encode_group(layer.outputs[0], precision.activations)
        least = _MIN_MULTIPLIER * output.encoding.scale / data.encoding.scale.astype(np.float64)
        weight = plan.constants[second] = weight.coarsen_to(least)
    if layer.bias is None:
        return
    values = correct_bias(chooser, layer, layer.bias, weight)
    if is_norm:
        # A norm's result does not grow with its input, so the steps of its bias must not either.
        scale = np.array([(np.abs(values).max() or 1) / _NORM_BIAS_LEVELS], np.float32)
    else:
        if weight is not None:
            weight = plan.constants[second] = make_room_for(values, weight, data.encoding.scale)
        scale = data.encoding.scale * (weight or read[1]).encoding.scale
    plan.biases[layer.name, layer.bias.position] = encode_bias(values, scale)
