"""Keeps exact what feeds a comparison or an index, where half a step changes the answer wholly.

Whole numbers get an encoding that holds each of them, which works on every chip. Other values stay
in floating point from the model's inputs to the node that tests them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qairt._compiler.graphs import constant_of, name_of, operator_of
from qairt._compiler.quantization.layers import COMPARISONS, Network, Signal
from qairt._compiler.quantization.ranges import Observed
from qairt._compiler.repairs.rewriting.rounding import WITHIN_FP16

_STEPS = COMPARISONS | {"Ceil", "Floor", "Mod"}
# What lies behind any other operator is a measurement or a learned value, and inexact anyway.
_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"}
    | {"Relu", "Round", "Sign", "Sub", "Where"}
)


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
        if all(_fits_fp16(signal, observed[signal.name].peak) for signal in signals):
            found.unrounded.update(feeders)
        else:
            found.warnings.append(
                f"The {node.op_type} {name_of(node)!r} needs exact values, but they are rounded: "
                "they are too large or too small for the NPU's fp16. Scale them to between "
                "0.001 and 60,000, or make the model's input an integer."
            )
    return found


def _fits_fp16(signal: Signal, peak: float) -> bool:
    # Small numbers lose digits in fp16, which matters more in what other layers may read too.
    return peak == 0 or (1e-3 if signal.producer else 1e-6) <= peak <= WITHIN_FP16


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
            node = value.producer() if value in network.signal_of and value else None
            if node is None or node in found or operator_of(node) == "Cast":
                continue
            if node not in network.movers and operator_of(node) not in _ARITHMETIC:
                return None
            found.add(node)
            waiting.append(node)
    return found
