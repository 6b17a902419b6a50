"""The span of magnitudes that each tensor must hold for the samples to come out right.

The top is its peak. The bottom is the smallest magnitude whose digits still reach an output, found
for each sample by going back from the outputs. For most tensors that is about the sample's own
peak. For a divisor it is the smallest element, and for a term beside a larger one it is above the
peak, as for the product with a closed gate.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric import homogeneity
from qairt._compiler.legalize.numeric.masks import find_fed_masks, find_masked
from qairt._compiler.legalize.numeric.measuring import run_samples
from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX
from qairt._core.tensors import Array, Values
from qairt._graph.evaluation import find_peak
from qairt._graph.expressions import find_centred_axes, find_float_inputs, is_float
from qairt._graph.graphs import find_nodes, get_constant, get_name, get_op

# All magnitudes here are powers of two. fp16 ends at 16 and loses digits under -14; the rest is
# left as room for data that the samples did not show, and for a tensor's smaller elements.
_HIGHEST, _LOWEST = 14, -12
_AFTER_SHRINKING, _AFTER_GROWING = 11, -2
# Samples that lie too far apart for that take the room: a fifth of it at the top, up to here.
_SHARE_OF_THE_TOP, _LAST_RESORT = 0.2, 15.9
# The smallest element of a tensor needs no room below it.
_ROOM_BELOW = 2
# Within one sample, what is further under the peak is given up, to keep the room at the top.
_WIDEST_SPAN = 28
# A need this near the peak counts as the peak, or it would sink with each layer that it passes.
_NEAR_THE_PEAK = 6
# A convolution takes all under -14 for zero, so it needs this much more room below.
_FLUSHED_BITS = 4
# What looks like a mask may be data. Up to this size, it does no harm to rescale it.
_LARGEST_DATA = 2**22
# In deviations. The NPU's norms take the variance as a difference of squares, which then cancel.
_FARTHEST_MEAN = 100
# An element decides these however small it is, but needs none of its digits.
BY_SIGN = traits.COMPARISONS | {"Ceil", "Floor", "Sign"}
_DIGITS = 10
# Functions that are about proportional to a small input.
_THROUGH_ZERO = frozenset({"Atan", "Elu", "Gelu", "HardSwish", "Selu", "Sin", "Tanh"})


class Extent(NamedTuple):
    """The span of magnitudes that a tensor must hold, as powers of two. By default, of zeros."""

    low: float = math.inf
    high: float = -math.inf

    def join(self, other: "Extent") -> "Extent":
        return Extent(min(self.low, other.low), max(self.high, other.high))

    def shift(self, shift: float) -> "Extent":
        """Give the extent of the tensor divided by `2**shift`."""
        return Extent(self.low - shift, self.high - shift)

    def find_shift(self, reserve: float = 0) -> int:
        """Find its best shift, which leaves `reserve` bits at the top unused; 0 if it fits."""
        low, high = self.low, self.high + reserve
        if high <= _HIGHEST and low >= _LOWEST:
            return 0
        least, most = high - _AFTER_SHRINKING, low - _AFTER_GROWING
        if least <= most:
            return math.ceil(least) if least > 0 else math.floor(most)
        top = min(_AFTER_SHRINKING + (least - most) * _SHARE_OF_THE_TOP, _LAST_RESORT)
        return math.ceil(high - top)

    def find_room(self, is_shrinking: bool) -> float:
        """Find by how many bits the tensor can shrink, or else grow, and still fit."""
        return self.low - _LOWEST if is_shrinking else _HIGHEST - self.high


class _Sizes(NamedTuple):
    """The magnitudes that one sample shows in a tensor, without zeros and infinities."""

    smallest: float
    peak: float
    has_both_signs: bool


class Measurements(NamedTuple):
    """What the samples show of a graph."""

    extents: dict[ir.Value, Extent]
    """Of each float tensor, the constants among them."""
    masked: set[ir.Value]
    """The tensors that are large only by a mask, and may saturate."""
    off_centre: set[ir.Node]
    """The norms whose mean is too far above their deviation for the NPU's kernels."""


def measure(model: ir.Model, samples: Sequence[Values]) -> Measurements:
    graph = model.graph
    made = [value for node in graph for value in node.outputs if is_float(value)]
    variables = [*filter(is_float, graph.inputs), *made]
    read = dict.fromkeys(value for node in graph for value in find_float_inputs(node).values())
    constants = {v: _find_sizes(c) for v in read if (c := get_constant(v)) is not None}
    extents = dict.fromkeys([*constants, *variables], Extent())
    off_centre: set[ir.Node] = set()
    for tensors in run_samples(model, samples, list(map(get_name, made))):
        off_centre.update(node for node in graph if _is_off_centre(node, tensors))
        sizes = constants | {value: _find_sizes(tensors[get_name(value)]) for value in variables}
        needs = _find_needs(graph, sizes)
        for value, extent in extents.items():
            extents[value] = extent.join(Extent(needs[value], sizes[value].peak))
    convolutions = find_nodes(model, "Conv", "ConvTranspose")
    for value in {v for n in convolutions for v in (*n.inputs[:2], *n.outputs) if v in extents}:
        assert value is not None
        extents[value] = extents[value]._replace(low=extents[value].low - _FLUSHED_BITS)
    peaks = {value: 2 ** extents[value].high for value in variables}
    masked = find_masked(peaks, find_fed_masks(samples))
    masked -= {value for value in masked if FP16_MAX < peaks[value] < _LARGEST_DATA}
    return Measurements(extents, masked, off_centre)


def _is_off_centre(node: ir.Node, tensors: Values) -> bool:
    axes = find_centred_axes(node)
    data = tensors.get(get_name(node.inputs[0])) if axes and node.inputs[0] else None
    if data is None:
        return False
    with np.errstate(all="ignore"):
        variance = data.var(axes, np.float64) + node.attributes.get_float("epsilon", 1e-5)
        return bool((np.abs(data.mean(axes, np.float64)) > _FARTHEST_MEAN * variance**0.5).any())


def _find_sizes(array: Array) -> _Sizes:
    magnitudes = np.abs(array)
    peak = find_peak(magnitudes)
    if not 0 < peak < math.inf:
        peak = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
    if peak == 0:
        return _Sizes(math.inf, -math.inf, False)
    smallest = magnitudes.min(initial=peak, where=magnitudes > 0)
    return _Sizes(math.log2(smallest), math.log2(peak), bool(array.min() < 0 < array.max()))


def _find_needs(graph: ir.Graph, sizes: Mapping[ir.Value, _Sizes]) -> dict[ir.Value, float]:
    """Find the magnitude at which each tensor must still have all its digits, for one sample."""
    needs: dict[ir.Value, float] = collections.defaultdict(lambda: math.inf)

    def require(value: ir.Value, need: float) -> None:
        smallest, peak, _ = sizes[value]
        least = max(min(smallest + _ROOM_BELOW, peak), peak - _WIDEST_SPAN)
        if peak > -math.inf:
            needs[value] = min(needs[value], max(need, least))

    for value in filter(is_float, graph.outputs):
        if value in sizes:
            require(value, sizes[value].peak)
    for node in reversed(graph):
        # Indices and decisions always matter.
        need = min(needs[value] if is_float(value) else -math.inf for value in node.outputs)
        if need < math.inf:
            for value, own in _pass_back(node, need, sizes):
                require(value, own)
    return needs


def _pass_back(
    node: ir.Node, need: float, sizes: Mapping[ir.Value, _Sizes]
) -> Iterator[tuple[ir.Value, float]]:
    """Find what a node needs of its inputs, if its result is needed down to `need`."""
    operator, inputs, result = get_op(node), find_float_inputs(node), node.outputs[0]
    powers = homogeneity.get_powers(node)
    if powers and all(index in inputs for index in range(len(powers))):
        factors = [inputs[index] for index in range(len(powers))]
        is_mixed = operator in traits.PRODUCTS and any(sizes[v].has_both_signs for v in factors)
        own = _share_among(need, sizes[result], [sizes[v] for v in factors], powers, is_mixed)
        yield from zip(factors, own, strict=True)
        yield from ((value, need) for index, value in inputs.items() if index >= len(powers))
    elif operator in BY_SIGN:
        yield from ((v, min(sizes[v].peak, sizes[v].smallest + _DIGITS)) for v in inputs.values())
    elif operator == "PRelu" and len(inputs) == 2:
        yield inputs[0], need - max(sizes[inputs[1]].peak, 0)
        yield inputs[1], max(need - sizes[inputs[0]].peak, sizes[inputs[1]].peak)
    elif operator in homogeneity.LINEAR or operator in homogeneity.INVARIANT:
        data = homogeneity.find_scaling_inputs(node)
        for index, value in inputs.items():
            is_term = operator in homogeneity.LINEAR and operator != "TopK" and index in data
            yield value, need if is_term else sizes[value].peak
    elif operator == "Log":
        yield from ((value, -math.inf) for value in inputs.values())
    else:
        own_need = min(need, 0) if operator in _THROUGH_ZERO else 0
        yield from ((value, own_need) for value in inputs.values())


def _share_among(
    need: float, result: _Sizes, factors: list[_Sizes], powers: tuple[float, ...], is_mixed: bool
) -> Iterator[float]:
    """Give the need of each factor. A sum of mixed signs gains nothing from smaller elements."""
    if is_mixed or need > result.peak - _NEAR_THE_PEAK:
        need = max(need, result.peak)
    slack = max(need - result.peak, 0)
    gains = [p * (f.peak if p > 0 else f.smallest) for f, p in zip(factors, powers, strict=True)]
    for index, (factor, power) in enumerate(zip(factors, powers, strict=True)):
        others = sum(gain for other, gain in enumerate(gains) if other != index)
        if not math.isfinite(others + result.peak):
            yield factor.peak
        elif power < 0:
            yield factor.smallest + slack
        else:
            yield min((need - others) / power, factor.peak + slack)
