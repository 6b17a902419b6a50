"""Reads the QuantizeLinear and DequantizeLinear nodes of a graph, and what their encodings hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array, Quantization
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_constant, get_inputs, get_op, get_producer

WITHIN_FP16 = 6e4
"""Some integer kernels compute in fp16, and hold no larger magnitude."""


def get_dequantizer(value: ir.Value | None) -> ir.Node | None:
    return get_producer(value, "DequantizeLinear")


def get_quantizer(value: ir.Value) -> ir.Node | None:
    """Get the QuantizeLinear through which all users read the value."""
    users = value.consumers()
    return users[0] if users and all(get_op(user) == "QuantizeLinear" for user in users) else None


def find_quantizer_after(value: ir.Value) -> ir.Node | None:
    """Find the QuantizeLinear of a node's result, even behind an activation that it absorbs."""
    user = get_only_user(value) if get_op(value) in traits.ABSORBING else None
    if user and get_op(user) in traits.CLIPPING and user.inputs[0] is value:
        value = user.outputs[0]
    return get_quantizer(value)


def has_one_scale(node: ir.Node) -> bool:
    scale = get_constant(node.inputs[1])
    return scale is not None and scale.size == 1


def is_symmetric(value: ir.Value) -> bool:
    """Whether a tensor is dequantized from integers in which 0 stands for zero."""
    node = get_dequantizer(value)
    zero_points = [get_constant(each) for each in node.inputs[2:] if each] if node else [None]
    return all(each is not None and not each.any() for each in zero_points)


def dequantize(value: ir.Value) -> Array | None:
    """Give the floats that a constant stands for, if it is quantized by tensor or by channel."""
    node = get_dequantizer(value)
    if node is None or node.attributes.get_int("block_size"):
        return None
    arrays = list(map(get_constant, get_inputs(node)))
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return None
    stored, scale, zero = (*known, np.zeros(1))[:3]
    shape = [1] * stored.ndim
    if scale.size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    steps = stored.astype(np.float64) - zero.astype(np.float64).reshape(shape)
    return np.asarray(steps * scale.reshape(shape), scale.dtype)


def move_channels(
    dequantizer: ir.Node, move: Callable[[Array], Array]
) -> tuple[Array, Array, int] | None:
    """Give the integers, scales and axis of symmetric weights, after rearranging or padding them.

    None unless each channel still has an index of its own along one axis.
    """
    stored, scale = map(get_constant, dequantizer.inputs[:2])
    if stored is None or scale is None or dequantizer.attributes.get_int("block_size"):
        return None
    if not is_symmetric(dequantizer.outputs[0]):
        return None
    along = [1] * stored.ndim
    along[dequantizer.attributes.get_int("axis", 1)] = -1
    scales = move(np.broadcast_to(scale.reshape(along), stored.shape))
    for axis in range(scales.ndim):
        own = scales.max(tuple(set(range(scales.ndim)) - {axis}), keepdims=True)
        if own.all() and ((scales == own) | (scales == 0)).all():
            return move(stored), own.reshape(-1), axis
    return None


def count_bits(encoding: Quantization) -> int:
    return 8 * encoding.dtype.itemsize


def list_levels(encoding: Quantization) -> Array:
    """List every value that the encoding holds, from the lowest."""
    stored = np.iinfo(encoding.dtype)
    steps = np.arange(stored.min, stored.max + 1) + encoding.offset
    return np.asarray(steps.astype(np.float32) * np.float32(encoding.scale))


def measure_peak(encoding: Quantization) -> float:
    return max(map(abs, find_real_range(encoding)))


def span(low: float, high: float, dtype: np.dtype[Any]) -> Quantization:
    """Give the encoding whose levels cover a range that holds zero."""
    stored = np.iinfo(dtype)
    scale = float(np.float32((high - low) / (stored.max - stored.min)))
    return Quantization(scale, round(low / scale) - stored.min, dtype)


def widen(encoding: Quantization) -> Quantization:
    """Give the 16-bit encoding of the same range."""
    return span(*find_real_range(encoding), np.dtype(np.uint16))
