"""Decides the encoding of every tensor, and remembers where each came from."""

from collections.abc import Container, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.quantized.functions import FIXED_RESULTS
from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._formats.encodings import Encoding, Width
from qairt._graph.graphs import get_constant, get_name
from qairt._graph.rounding import MAX_SCALE_RATIO
from qairt._quantization.calibration import Calibration
from qairt._quantization.exactness import list_stepped_groups
from qairt._quantization.layers import (
    NORMS,
    Constant,
    Layer,
    Network,
    TensorGroup,
    get_source_name,
    get_upper_limit,
)
from qairt._quantization.ranges import (
    NARROWEST_RANGE,
    encode_blocks,
    encode_range,
    encode_weight,
    encode_whole,
)
from qairt._quantization.recipe import Recipe

FILE = "file"
_OPERATOR_RANGES = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
# The NPU's 16-bit lookup tables have fixed output encodings.
_TABLE_ENCODINGS = {
    op_type: Encoding.of(16, fixed.scale, fixed.offset) for op_type, fixed in FIXED_RESULTS.items()
}
# A result of these has no finer detail than one step of its input.
_KEEPING_STEPS = frozenset({"Add", "ReduceSum", "Relu", "Sub"})
_MAX_REFINEMENT = 16


class Precision(NamedTuple):
    """The bits of a layer's weights and of its activations."""

    weights: int
    activations: int

    def at_least(self, other: "Precision") -> "Precision":
        return Precision(*map(max, self, other))


Widths = Mapping[Layer, Precision]
"""The precision of each layer. A layer that is absent stays in floating point."""


class Fit(NamedTuple):
    """A layer's weights as an algorithm has rounded them, and the bias that goes with those."""

    encoding: Encoding
    bias: Array | None


class Choice(NamedTuple):
    """An encoding with where it came from, the axis of its channels and the sign of its type."""

    encoding: Encoding
    origin: str
    axis: int | None = None
    signed: bool = False

    @property
    def dtype(self) -> ir.DataType:
        """Weights in blocks are written with their factors, and packed when they are compiled."""
        bits = self.encoding.bits if self.encoding.factors is None else 8
        return ir.DataType[f"{'' if self.signed else 'U'}INT{bits}"]

    def make_parameters(self) -> tuple[Array, Array]:
        """Make the scale and the zero point, as QuantizeLinear takes them."""
        bits, shape = self.encoding.bits, () if self.axis is None else (-1,)
        zero_point = -self.encoding.offset - (2 ** (bits - 1) if self.signed else 0)
        stored = zero_point.astype(self.dtype.numpy())
        return self.encoding.scale.reshape(shape), stored.reshape(shape)

    def coarsen_to(self, least: Array) -> "Choice":
        """Give the same choice, with no scale below `least`."""
        bits, scale, offset = self.encoding.bits, self.encoding.scale, self.encoding.offset
        if np.all(least <= scale):
            return self
        coarser = Encoding.of(bits, np.maximum(scale, least), offset)
        coarser = replace(coarser, factors=self.encoding.factors)
        if (fitted := self.encoding.fitted) is not None:
            steps = coarser.steps(self.encoding.round_values(fitted, self.axis), self.axis)
            coarser = replace(coarser, fitted=steps.astype(fitted.dtype))
        return self._replace(encoding=coarser)


def get_values(value: ir.Value) -> Array:
    values = get_constant(value)
    assert values is not None
    return values


def find_extremes(value: ir.Value) -> tuple[float, float]:
    values = get_values(value)
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if not np.isfinite([low, high]).all():
        raise ArgumentError(
            f"The constant {value.name!r} holds NaN or infinity, which no integer can stand for. "
            "Replace it with a finite value and export the model again."
        )
    return low, high


class Chooser:
    """Chooses encodings at any width, from the file first and else from what was observed."""

    def __init__(
        self,
        network: Network,
        calibration: Calibration,
        recipe: Recipe,
        unrounded: Set[ir.Node],
        ranges: Mapping[str, tuple[float, float]],
        fits: Mapping[str, Fit],
        headroom: float = 1.0,
    ) -> None:
        self._ranges, self.fits, self._headroom = ranges, fits, headroom
        self.network, self.recipe, self.unrounded = network, recipe, unrounded
        self.observed, self.means = calibration.observed, calibration.means
        self._stepped = list_stepped_groups(network)
        self._known: dict[tuple[object, ...], Choice] = {}

    def recalibrate(self, calibration: Calibration) -> "Chooser":
        """Give a chooser for the same layers, which has seen other samples."""
        rest = self.recipe, self.unrounded, self._ranges, self.fits, self._headroom
        return Chooser(self.network, calibration, *rest)

    def choose_widths(self) -> dict[Layer, Precision]:
        widths: dict[Layer, Precision] = {}
        for layer in self.network.layers:
            weights = self._choose_weight_bits(layer)
            activations = self._choose_bits(layer, widths)
            if weights and activations and layer.node not in self.unrounded:
                # There are no kernels for weights that are wider than the activations.
                widths[layer] = Precision(weights, max(activations, weights if layer.weight else 0))
        return widths

    def _choose_bits(self, layer: Layer, widths: Widths) -> int | None:
        """Choose the bits that the file gives the output; else the recipe's, or the inputs'."""
        if any(self.network.find_given(s) and not self.network.get_given(s) for s in layer.inputs):
            return None
        for group in layer.outputs or layer.inputs:
            if self.network.find_given(group) is not None:
                given = self.network.get_given(group)
                return given.bits if given else None
        if asked := next(filter(None, map(self._find_asked_bits, layer.outputs)), None):
            return asked
        if self.observed:
            return self.recipe.activation_bits
        return max((self.find_bits(group, widths) or 8 for group in layer.inputs), default=8)

    def _choose_weight_bits(self, layer: Layer) -> int | None:
        if layer.weight is None:
            return max(self.recipe.weight_bits, 8)
        if (name := layer.weight.source_name) in self.network.given:
            given = self.network.given[name]
            return given.bits if given else None
        least = 8 if layer.weight.axis is None else 4
        if asked := self.network.asked.get(name):
            return _require_width(name, asked, range(least, 17))
        return max(self.recipe.weight_bits, least)

    def _find_asked_bits(self, group: TensorGroup) -> int | None:
        asked = self.network.get_asked(group)
        return asked and _require_width(get_source_name(group.tensors[0]), asked, (8, 16))

    def is_pinned(self, layer: Layer) -> bool:
        """Whether the encodings file decides the width of the layer's output."""
        network = self.network
        return any(network.find_given(group) or network.get_asked(group) for group in layer.outputs)

    def select_free(self, widths: Widths) -> set[Layer]:
        """Select the layers whose width the encodings file leaves open."""
        return {layer for layer in widths if not self.is_pinned(layer)}

    def find_bits(self, group: TensorGroup, widths: Widths) -> int | None:
        """Find the width in which a group is written; None for floating point."""
        given = self.network.get_given(group)
        if self.network.find_given(group) is None and (asked := self._find_asked_bits(group)):
            return asked
        if group.producer is not None and group.producer in widths:
            return given.bits if given else widths[group.producer].activations
        readers = [widths[reader].activations for reader in group.readers if reader in widths]
        if self.network.find_given(group) is not None:
            return given.bits if given else None
        if group.producer is None and not group.readers:
            return self.recipe.activation_bits
        return max(readers, default=None)

    def has_range(self, group: TensorGroup) -> bool:
        return (
            self.network.get_given(group) is not None
            or group.name in self.observed
            or (group.floored is not None and self.has_range(group.floored))
            or group.tensors[0].is_initializer()
            or (group.producer is not None and group.producer.node.op_type in _OPERATOR_RANGES)
        )

    def encode_group(self, group: TensorGroup, bits: int) -> Choice:
        if (group, bits) not in self._known:
            self._known[group, bits] = self._choose_for_group(group, bits)
        return self._known[group, bits]

    def _choose_for_group(self, group: TensorGroup, bits: int) -> Choice:
        op_type = group.producer.node.op_type if group.producer else ""
        if bits == 16 and op_type in _TABLE_ENCODINGS:
            return Choice(_TABLE_ENCODINGS[op_type], "operator")
        if given := self.network.get_given(group):
            if given.bits not in (8, 16) or given.scale.size > 1:
                raise ArgumentError(
                    f"The encoding given for {group.name!r} has {given.bits} bits and "
                    f"{given.scale.size} scale(s), but an activation takes 8 or 16 bits and one "
                    "scale. Export the encodings again with AIMET's configuration for HTP."
                )
            return Choice(given if given.bits == bits else encode_range(*given.range, bits), FILE)
        if op_type in _OPERATOR_RANGES:
            return Choice(encode_range(*_OPERATOR_RANGES[op_type], bits), "operator")
        if group.floored:
            return self.encode_group(group.floored, bits)._replace(origin="shared")
        if seen := self.observed.get(group.name):
            if (asked := self.network.get_asked(group)) and asked.symmetric:
                limits = np.array(seen.choose_range(self.recipe, bits), np.float32)
                return Choice(encode_weight(limits, bits, None), "calibration")
            if seen.fits_whole_numbers(bits) and (seen.peak or group in self._stepped):
                return Choice(encode_whole(seen.low, seen.high, bits), "calibration")
            clipped = self._ranges.get(group.name) if bits == 8 else None
            low, high = clipped or seen.choose_range(self.recipe, bits)
            if bits == 16 and self._may_outgrow(group):
                low, high = low * self._headroom, high * self._headroom
            if (least := self._find_least_span(group)) > high - low:
                low, high = (low, low + least) if high > 0 or low == 0 else (-least, 0)
            # Steps of a power of two keep 2 and 2.5 exact, for at most one of the 16 bits.
            is_binary = bits == 16 and group in self._stepped and 1 <= high - low < 2**14
            encode = encode_whole if is_binary else encode_range
            return Choice(encode(low, high, bits), "calibration")
        return Choice(encode_range(*find_extremes(group.tensors[0]), bits), "values")

    def _may_outgrow(self, group: TensorGroup) -> bool:
        """Whether a range may be stretched: a ReLU6 that it stands in for would be lost."""
        activation = group.producer and group.producer.activation
        return not (activation and get_upper_limit(activation)) and group not in self._stepped

    def _find_least_span(self, group: TensorGroup) -> float:
        """Find a result's narrowest range: with far finer steps than its inputs, it overflows."""
        layer = group.producer
        seen = [self.observed.get(each.name) for each in layer.inputs] if layer else []
        spans = [(each.high - each.low) or NARROWEST_RANGE for each in seen if each]
        if layer is None or not spans:
            return 0
        if layer.node.op_type in _KEEPING_STEPS:
            return min(spans) / _MAX_REFINEMENT
        if layer.weight and layer.node.op_type not in NORMS:
            largest = max(map(abs, find_extremes(layer.weight.value)))
            return spans[0] * largest / 2**7 / MAX_SCALE_RATIO
        return 0

    def absorbs_activation(self, layer: Layer, bits: int) -> bool:
        """Whether the ends of the output's range do all that the Relu or Clip would."""
        assert layer.activation is not None
        encoding = self.encode_group(layer.outputs[0], bits).encoding
        low, high = encoding.range
        limit = get_upper_limit(layer.activation)
        return low == 0 and (limit is None or high < limit + float(encoding.scale[0]) / 2)

    def encode_constant(self, layer: Layer, constant: Constant, precision: Precision) -> Choice:
        """Choose the encoding of a weight or an operand."""
        bits = precision.weights if constant.role == "weight" else precision.activations
        if shared := self._share_with_compared(layer, constant, bits):
            return shared
        fit = self.fits.get(layer.name)
        if fit and constant.role == "weight" and fit.encoding.bits == bits:
            return _fit_weight(constant, fit.encoding, "fitted")
        key = (constant, layer.node.op_type, bits)
        if key not in self._known:
            self._known[key] = self._choose_for_constant(layer, constant, bits)
        return self._known[key]

    def _share_with_compared(self, layer: Layer, constant: Constant, bits: int) -> Choice | None:
        """Give a constant the encoding of what it is compared with, so equal values stay equal."""
        is_free = constant.source_name not in self.network.given
        if layer.node.op_type not in traits.COMPARISONS or not layer.inputs or not is_free:
            return None
        choice = self.encode_group(layer.inputs[0], bits)
        encoding, values = choice.encoding, get_values(constant.value)
        step = encoding.scale[0]
        error = np.abs(encoding.round_values(values, None) - values).max()
        seen = self.observed.get(layer.inputs[0].name)
        # Whole numbers are exact, and a threshold between two must not be rounded onto one.
        allowed = 0 if seen and seen.fits_whole_numbers(bits) else step / 2
        return choice._replace(origin="shared") if error <= allowed else None

    def _choose_for_constant(self, layer: Layer, constant: Constant, bits: int) -> Choice:
        op_type = layer.node.op_type
        if given := self.network.given.get(constant.source_name):
            return _take_from_file(constant, given, signed=op_type not in NORMS or given.bits == 16)
        encoding = encode_range(*find_extremes(constant.value), bits)
        if op_type == "Pow" and constant.position == 1:
            # An exponent of 1.9999 turns a negative base into NaN. A power of two keeps 2 exact.
            step = 2 ** np.ceil(np.log2(encoding.scale * 1.01))
            encoding = Encoding.of(bits, step, np.floor(encoding.range[0] / step))
        if constant.role != "weight" or (op_type in NORMS and bits == 8):
            return Choice(encoding, "values")
        values, axis = (
            get_values(constant.value),
            constant.axis if self.recipe.per_channel else None,
        )
        if bits == 4 and axis is not None and (size := layer.fit_blocks(self.recipe.block_size)):
            return _fit_weight(constant, encode_blocks(values, axis, size), "values")
        return _fit_weight(constant, encode_weight(values, bits, axis), "values")


def _require_width(name: str, asked: Width, allowed: Container[int]) -> int:
    if asked.bits not in allowed:
        listed = " or ".join(str(bits) for bits in (4, 8, 16) if bits in allowed)
        raise ArgumentError(
            f"The encodings ask for {asked.bits} bits for {name!r}, but the NPU takes {listed} "
            "for it. Change that entry."
        )
    return asked.bits


def _fit_weight(weight: Constant, encoding: Encoding, origin: str) -> Choice:
    if encoding.bits == 4 and weight.axis is not None:
        # The NPU takes 4 bits only channel by channel.
        channels = get_values(weight.value).shape[weight.axis]
        each = Encoding.of(4, np.broadcast_to(encoding.scale, channels), -8)
        encoding = replace(encoding, scale=each.scale, offset=each.offset)
    axis = weight.axis if encoding.scale.size > 1 or encoding.bits == 4 else None
    return Choice(encoding, origin, axis, signed=encoding.symmetric)


def _take_from_file(constant: Constant, given: Encoding, signed: bool) -> Choice:
    shape, count = get_values(constant.value).shape, given.scale.size
    channels = 1 if constant.axis is None else shape[constant.axis]
    problem = ""
    if count not in (1, channels):
        problem = f"has {count} channels, but the tensor, of shape {list(shape)}, takes {channels}"
    elif (count > 1 or given.bits == 4) and not given.symmetric:
        problem = "is asymmetric, but the NPU needs per-channel and 4-bit weights symmetric"
    elif given.bits == 32 or (given.bits == 4 and constant.axis is None):
        problem = f"has {given.bits} bits, which the NPU does not take for this {constant.role}"
    if problem:
        raise ArgumentError(
            f"The encoding given for {get_name(constant.value)!r} {problem}. "
            "Export the encodings again from this model, with AIMET's configuration for HTP."
        )
    is_signed_weight = signed and constant.role == "weight"
    return _fit_weight(constant, given, FILE) if is_signed_weight else Choice(given, FILE)
