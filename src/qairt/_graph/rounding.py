"""Builds quantized tensors within a rewrite, so that its new nodes run on integers too."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array, Quantization
from qairt._graph.builder import Builder, Tensor
from qairt._graph.encodings import find_quantizer_after, get_dequantizer
from qairt._graph.graphs import MICROSOFT, read_encoding
from qairt._graph.inference import NoMatchError
from qairt._graph.site import Site

WITHIN_FP16 = 6e4
"""Some integer kernels compute in fp16, and hold no larger magnitude."""
MAX_SCALE_RATIO = 256
"""A conversion to steps that are finer by more than this may overflow."""
_MAX_AXES = 4
_FIRST_OPSET_WITH_16_BITS = 21


def find_encoding(x: Tensor) -> Quantization | None:
    """The encoding that a tensor was dequantized from, if it has one scale and 8 or 16 bits."""
    found = read_encoding(get_dequantizer(x.value), "DequantizeLinear")
    return found if found and found.dtype.itemsize <= 2 and x.dtype == np.float32 else None


def require_encoding(x: Tensor, bits: int | None = None) -> Quantization:
    """A tensor's encoding. A rule ends here, with no match, if it has none or one of other bits."""
    found = find_encoding(x)
    if found is None or bits not in (None, count_bits(found)):
        raise NoMatchError
    return found


def require_result_encoding(op: Site) -> Quantization:
    found = read_encoding(find_quantizer_after(op.node.outputs[0]), "QuantizeLinear")
    if found is None:
        raise NoMatchError
    return found


def require_encodings(op: Site, bits: int | None = None) -> tuple[Quantization, Quantization]:
    """The encodings of the first input, which must have `bits` bits, and of the result."""
    assert op.inputs[0] is not None
    return require_encoding(op.inputs[0], bits), require_result_encoding(op)


def count_bits(encoding: Quantization) -> int:
    return 8 * encoding.dtype.itemsize


def list_levels(encoding: Quantization) -> Array:
    """Every value that the encoding holds, from the lowest."""
    stored = np.iinfo(encoding.dtype)
    steps = np.arange(stored.min, stored.max + 1) + encoding.offset
    return np.asarray(steps.astype(np.float32) * np.float32(encoding.scale))


def measure_peak(encoding: Quantization) -> float:
    return max(map(abs, find_real_range(encoding)))


def span(low: float, high: float, dtype: np.dtype[Any]) -> Quantization:
    """The encoding whose levels cover a range that holds zero."""
    stored = np.iinfo(dtype)
    scale = float(np.float32((high - low) / (stored.max - stored.min)))
    return Quantization(scale, round(low / scale) - stored.min, dtype)


def quantize(x: Tensor, encoding: Quantization) -> Tensor:
    """The integers that stand for the result of a new node."""
    return _add_quantizer(x.builder, "QuantizeLinear", x, encoding)


def round_to(x: Tensor, encoding: Quantization) -> Tensor:
    """The result of a new node, quantized and dequantized."""
    return _add_quantizer(x.builder, "DequantizeLinear", quantize(x, encoding), encoding)


def store(op: Builder, values: ArrayLike, encoding: Quantization) -> Tensor:
    """A constant in an encoding. Values beyond its range saturate, and NaN becomes zero."""
    limits = np.iinfo(encoding.dtype)
    steps = np.rint(np.nan_to_num(np.asarray(values, np.float64) / encoding.scale))
    stored = op.constant((steps - encoding.offset).clip(limits.min, limits.max), encoding.dtype)
    return _add_quantizer(op, "DequantizeLinear", stored, encoding)


def multiply(x: Tensor, factor: float) -> Tensor:
    """A quantized tensor times a positive number. The result has yet to be rounded."""
    encoding = require_encoding(x)
    # The 16-bit kernel loses precision unless the factor takes the highest level.
    step = factor / np.iinfo(encoding.dtype).max
    return x.builder("Mul", x, store(x.builder, factor, Quantization(step, 0, encoding.dtype)))


def copy(x: Tensor) -> Tensor:
    """A quantized tensor, through a node that no optimizer drops. It has yet to be rounded."""
    return x + store(x.builder, 0, require_encoding(x))


def widen(encoding: Quantization) -> Quantization:
    """The 16-bit encoding of the same range."""
    return span(*find_real_range(encoding), np.dtype(np.uint16))


def requantize(x: Tensor, encoding: Quantization) -> Tensor:
    """A quantized tensor in another encoding."""
    own = find_encoding(x)
    if own is None or own == encoding:
        return x
    if (contents := x.constant) is not None:
        return store(x.builder, contents, encoding)
    # ONNX Runtime would merge two pairs of quantizers of one type that nothing separates.
    return round_to(copy(x) if own.dtype == encoding.dtype else x, encoding)


def look_up(x: Tensor, table: Array, result: Quantization) -> Tensor:
    """The entry of `table` for each element of `x`. It has one for each level, from the lowest."""
    own = require_encoding(x)
    if x.rank > _MAX_AXES:
        flat = round_to(x.reshape(-1), own)
        return round_to(look_up(flat, table, result), result).reshape(*x.shape)
    lowest = int(np.iinfo(own.dtype).min) + own.offset
    counting = Quantization(1.0, lowest, np.dtype(f"uint{count_bits(own)}"))
    steps = multiply(requantize(x, replace(counting, scale=own.scale)), 1 / own.scale)
    # The NPU casts 8 bits as they are stored, and 16 bits only by the values that they stand for.
    if count_bits(own) == 8:
        index = quantize(steps, counting).cast(np.int32)
    else:
        index = round_to(steps, counting).cast(np.int32) - lowest
    return store(x.builder, table, result).take(index)


def _add_quantizer(op: Builder, op_type: str, x: Tensor, encoding: Quantization) -> Tensor:
    is_standard = op.opset >= _FIRST_OPSET_WITH_16_BITS or count_bits(encoding) == 8
    scale = op.constant(encoding.scale, np.float32)
    zero_point = op.constant(-encoding.offset, encoding.dtype)
    return op.add(op_type, [x, scale, zero_point], {}, domain="" if is_standard else MICROSOFT)[0]
