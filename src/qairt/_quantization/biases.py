"""Biases, which the NPU adds as 32-bit integers in steps of input scale times weight scale."""

from typing import NamedTuple

import numpy as np

from qairt._core.tensors import Array
from qairt._formats.encodings import Encoding
from qairt._graph.graphs import get_name
from qairt._quantization.layers import Constant, Layer
from qairt._quantization.plan import FILE, Choice, Chooser, find_extremes, get_values
from qairt._quantization.ranges import encode_range


class Bias(NamedTuple):
    """A bias as it is stored: its integers, and their encoding."""

    steps: Array
    choice: Choice


def encode_bias(values: Array, scale: Array) -> Bias:
    """Round a bias to steps of `scale`, which has one size, or one for each value."""
    limits = np.iinfo(np.int32)
    steps = np.rint(values.astype(np.float64) / scale).clip(limits.min, limits.max)
    encoding, axis = Encoding.of(32, scale, limits.min), 0 if scale.size > 1 else None
    return Bias(np.asarray(steps, np.int32), Choice(encoding, "derived", axis, signed=True))


def find_averaged_input(layer: Layer) -> str | None:
    """Find the input whose mean, channel by channel, a correction of this layer's bias needs."""
    if layer.node.op_type not in ("Conv", "Gemm") or not (layer.weight and layer.bias):
        return None
    data, attributes = layer.node.inputs[0], layer.node.attributes
    is_plain = attributes.get_float("alpha", 1.0) == 1 and not attributes.get_int("transA", 0)
    return get_name(data) if data is not None and layer.inputs and is_plain else None


def correct_bias(chooser: Chooser, layer: Layer, bias: Constant, weight: Choice | None) -> Array:
    """Correct a bias for the weight's rounding, and give it as floats as coarse as asked."""
    values = get_values(bias.value)
    limits = find_extremes(bias.value)
    mean = chooser.means.get(find_averaged_input(layer) or "")
    if weight and weight.origin == "fitted":
        values = np.asarray(chooser.fits[layer.name].bias)
        limits = float(values.min()), float(values.max())
    elif layer.weight and weight and weight.origin != FILE and mean is not None:
        values = values - _compute_mean_shift(layer.weight, weight, mean)
        limits = float(values.min()), float(values.max())
    encoding = chooser.network.given.get(bias.source_name)
    asked = chooser.network.asked.get(bias.source_name)
    if encoding is None and (bits := asked.bits if asked else chooser.recipe.bias_bits) < 32:
        encoding = encode_range(*limits, bits)
    if encoding is not None and encoding.bits < 32 and encoding.scale.size in (1, values.size):
        values = encoding.round_values(values, axis=0)
    return values.astype(np.float32)


def _compute_mean_shift(weight: Constant, choice: Choice, mean: Array) -> Array:
    """Compute each output's mean error: a weight's errors add up over inputs of one sign."""
    values = get_values(weight.value)
    error = np.moveaxis(
        choice.encoding.round_values(values, choice.axis) - values, weight.axis or 0, 0
    )
    error = error.reshape(*error.shape[:2], -1).sum(axis=2)
    groups = mean.size // error.shape[1]
    by_group = error.reshape(groups, -1, error.shape[1]) @ mean.reshape(groups, -1, 1)
    return np.asarray(by_group.reshape(-1))


def make_room_for(bias: Array, weight: Choice, input_scale: Array) -> Choice:
    """Coarsen the channels whose steps are so fine that the bias would not fit in 32 bits."""
    is_by_channel = weight.encoding.scale.size == bias.size
    peak = np.abs(bias).reshape(-1) if is_by_channel else np.abs(bias).max()
    # Half the range is left for the sum of products.
    return weight.coarsen_to(peak / (input_scale.astype(np.float64) * 2**30))
