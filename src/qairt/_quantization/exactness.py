"""Keeps exact what feeds a comparison or an index, where half a step changes the answer wholly.

Whole numbers get an encoding that holds each of them, which works on every chip. Other values stay
in floating point from the model's inputs to the node that tests them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.graphs import constant_of, name_of, operator_of
from qairt._graph.rounding import WITHIN_FP16
from qairt._quantization.layers import Network, Signal
from qairt._quantization.ranges import Observed

_STEPS = traits.COMPARISONS | {"Ceil", "Floor", "Mod"}
# What lies behind any other operator is a measurement or a learned value, and inexact anyway.
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"}
    | {"Relu", "Round", "Sign", "Sub", "Where"}
)
_SMALL = 1e-3


class Exactness(NamedTuple):
    unrounded: set[ir.Node]
    """The nodes that read their inputs from before any rounding, and compute in floats."""
    warnings: list[str]


def list_tested_signals(network: Network) -> Iterator[Signal]:
    """The signals that a comparison, a cast to integers or another step function reads."""
    for node in network.model.graph:
        if operator_of(node) in _STEPS or _casts_to_integers(node):
            yield from _list_signals(network, node)


def keep_exact(network: Network, observed: Mapping[str, Observed], bits: int) -> Exactness:
    """Find what must stay in floating point if activations have `bits` bits."""
    found = Exactness(set(), [])
    for node in network.model.graph:
        if operator_of(node) != "Equal" and not _casts_to_integers(node):
            continue
        feeders = _trace_arithmetic(network, node)
        if feeders is None:
            continue
        signals = {signal for each in feeders for signal in _list_signals(network, each)}
        seen = [observed[signal.name] for signal in signals if signal.name in observed]
        if any(map(network.given_in, signals)) or len(seen) < len(signals):
            continue
        is_direct = feeders - network.movers == {node} and len(signals) == 1
        if is_direct and (seen[0].fits_whole_numbers(bits) or _compares_with_itself(node)):
            continue
        peaks = {signal: observed[signal.name].peak for signal in signals}
        unfit = [s for s, peak in peaks.items() if peak and not _SMALL <= peak <= WITHIN_FP16]
        # fp16 is still the best that a small input can get. Other layers may read the rest too.
        if all(peaks[signal] < _SMALL and not signal.producer for signal in unfit):
            found.unrounded.update(feeders)
        if unfit:
            worst = min(unfit, key=lambda signal: signal.name)
            found.warnings.append(
                f"The {node.op_type} {name_of(node)!r} needs exact values, but {worst.name!r} "
                f"reaches {peaks[worst]:.3g}, and the NPU keeps floats apart only from {_SMALL:g} "
                f"to {WITHIN_FP16:g}. Scale it into that range, or give the model integers."
            )
    return found


def _casts_to_integers(node: ir.Node) -> bool:
    target = node.outputs[0].dtype
    return operator_of(node) == "Cast" and target is not None and not target.is_floating_point()


def _compares_with_itself(node: ir.Node) -> bool:
    """Whether both operands are computed. Of one signal, they are rounded alike."""
    return len(node.inputs) == 2 and all(constant_of(value) is None for value in node.inputs)


def _list_signals(network: Network, node: ir.Node) -> list[Signal]:
    return [network.signal_of[value] for value in node.inputs if value in network.signal_of]


def _trace_arithmetic(network: Network, reader: ir.Node) -> set[ir.Node] | None:
    """The reader and the nodes that compute its floats, if all are plain arithmetic."""
    found, waiting = {reader}, [reader]
    while waiting:
        for value in waiting.pop().inputs:
            node = value.producer() if value and value.dtype == ir.DataType.FLOAT else None
            if node is None or node in found or operator_of(node) == "Cast":
                continue
            if node not in network.movers and operator_of(node) not in _ARITHMETIC:
                return None
            found.add(node)
            waiting.append(node)
    return found
