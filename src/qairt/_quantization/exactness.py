"""Keeps exact what feeds a comparison or an index, where half a step changes the answer wholly.

Whole numbers get an encoding that holds each of them, which works on every chip. Other values stay
in floating point from the model's inputs to the node that tests them.
"""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.encodings import WITHIN_FP16
from qairt._graph.graphs import get_constant, get_name, get_op
from qairt._graph.site import ADDED_BY
from qairt._quantization.layers import Layer, Network, TensorGroup
from qairt._quantization.ranges import Observed

_STEPS = traits.COMPARISONS | {"Ceil", "Floor", "Mod", "Round"}
# What lies behind any other operator is a measurement or a learned value, and inexact anyway.
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"}
    | {"Relu", "Round", "Sign", "Sub", "Where"}
)
_SMALL = 1e-3


def list_tested_groups(
    network: Network, steps: Iterable[Layer], bits: int
) -> Iterator[TensorGroup]:
    """List the tensors in which whole numbers are kept exact.

    They are what a step function reads, the `steps` of decompositions, which may compute
    positions, and inputs, where 16 bits leave room for it.
    """
    for layer in steps:
        yield from layer.outputs
    if bits == 16:
        yield from (group for group in network.groups if group.tensors[0].is_graph_input())
    yield from list_stepped_groups(network)


def list_stepped_groups(network: Network) -> set[TensorGroup]:
    """List what a step function reads, and what plain arithmetic computes that from."""
    found: set[TensorGroup] = set()
    for node in reversed(network.model.graph):
        is_before = get_op(node) in _ARITHMETIC and network.group_at.get(node.outputs[0]) in found
        if is_before or get_op(node) in _STEPS or _casts_to_integers(node):
            found.update(_list_groups(network, node))
    return found


def keep_exact(
    network: Network, observed: Mapping[str, Observed], bits: int
) -> tuple[set[ir.Node], list[str]]:
    """Find the nodes that must compute on unrounded floats, and warn where even that fails."""
    unrounded, warnings = set(), []
    for node in network.model.graph:
        # A decomposition tests only values that it has made whole.
        if ADDED_BY in node.meta or (get_op(node) != "Equal" and not _casts_to_integers(node)):
            continue
        feeders = _trace_arithmetic(network, node)
        if feeders is None:
            continue
        groups = {group for each in feeders for group in _list_groups(network, each)}
        seen = [observed[group.name] for group in groups if group.name in observed]
        if any(map(network.find_given, groups)) or len(seen) < len(groups):
            continue
        is_direct = feeders - network.movers == {node} and len(groups) == 1
        if is_direct and (seen[0].fits_whole_numbers(bits) or _compares_with_itself(node)):
            continue
        peaks = {group: observed[group.name].peak for group in groups}
        unfit = [s for s, peak in peaks.items() if peak and not _SMALL <= peak <= WITHIN_FP16]
        # fp16 is still the best that a small input can get. Other layers may read the rest too.
        if all(peaks[group] < _SMALL and not group.producer for group in unfit):
            unrounded.update(feeders)
        if unfit:
            worst = min(unfit, key=lambda group: group.name)
            warnings.append(
                f"The {node.op_type} {get_name(node)!r} needs exact values, but {worst.name!r} "
                f"reaches {peaks[worst]:.3g}, and the NPU keeps floats apart only from {_SMALL:g} "
                f"to {WITHIN_FP16:g}. Scale it into that range, or give the model integers."
            )
    return unrounded, warnings


def _casts_to_integers(node: ir.Node) -> bool:
    target = node.outputs[0].dtype
    return get_op(node) == "Cast" and target is not None and not target.is_floating_point()


def _compares_with_itself(node: ir.Node) -> bool:
    """Whether both operands are computed. Of one group, they are rounded alike."""
    return len(node.inputs) == 2 and all(get_constant(value) is None for value in node.inputs)


def _list_groups(network: Network, node: ir.Node) -> list[TensorGroup]:
    return [network.group_at[value] for value in node.inputs if value in network.group_at]


def _trace_arithmetic(network: Network, reader: ir.Node) -> set[ir.Node] | None:
    """Find the reader and the nodes that compute its floats, if all are plain arithmetic."""
    found, waiting = {reader}, [reader]
    while waiting:
        for value in waiting.pop().inputs:
            node = value.producer() if value and value.dtype == ir.DataType.FLOAT else None
            if node is None or node in found or get_op(node) == "Cast":
                continue
            if node not in network.movers and get_op(node) not in _ARITHMETIC:
                return None
            found.add(node)
            waiting.append(node)
    return found
