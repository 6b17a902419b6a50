"""Quantizes and dequantizes on the host, exactly as ONNX's QuantizeLinear and its inverse do."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qairt._core.tensors import Array, Quantization, TensorSpec, Values

# From here ONNX Runtime's single pass beats numpy's several by more than its call costs.
_MIN_KERNEL_SIZE = 1 << 16


def quantize(real: Array, encoding: Quantization) -> Array:
    real = real.astype(np.float32, copy=False)
    if _suits_kernel(real, encoding):
        return _run("QuantizeLinear", real, encoding)
    limits = np.iinfo(encoding.dtype)
    # A mask of the lowest float overflows to infinity, which is clipped like any other value.
    with np.errstate(over="ignore"):
        steps = np.rint(real / np.float32(encoding.scale))
    steps = steps.astype(_choose_exact_float(encoding), copy=False)
    return np.asarray(np.clip(steps - encoding.offset, limits.min, limits.max), encoding.dtype)


def dequantize(stored: Array, encoding: Quantization) -> Array:
    if _suits_kernel(stored, encoding):
        return _run("DequantizeLinear", stored, encoding)
    real = stored.astype(_choose_exact_float(encoding))
    real += encoding.offset
    real *= np.float32(encoding.scale)
    return real.astype(np.float32, copy=False)


def find_real_range(encoding: Quantization) -> tuple[float, float]:
    """The lowest and the highest real value that an encoding holds."""
    stored, offset, scale = np.iinfo(encoding.dtype), encoding.offset, encoding.scale
    return (stored.min + offset) * scale, (stored.max + offset) * scale


def _choose_exact_float(encoding: Quantization) -> type[np.floating[Any]]:
    return np.float32 if encoding.dtype.itemsize <= 2 else np.float64


def _suits_kernel(array: Array, encoding: Quantization) -> bool:
    if array.size < _MIN_KERNEL_SIZE or encoding.dtype.itemsize > 2:
        return False
    limits = np.iinfo(encoding.dtype)
    return bool(limits.min <= -encoding.offset <= limits.max)


def _run(op_type: str, array: Array, encoding: Quantization) -> Array:
    feed = {
        "x": array,
        "scale": np.array(encoding.scale, np.float32),
        "zero": np.array(-encoding.offset, encoding.dtype),
    }
    result: Array = _load_kernel(op_type, encoding.dtype.name).run(None, feed)[0]
    return result


@functools.cache
def _load_kernel(op_type: str, stored: str) -> Any:
    import onnxruntime

    model = Path(__file__).with_name("kernels") / f"{op_type}_{stored}.onnx"
    options = onnxruntime.SessionOptions()
    # One thread: others would compete with the model, and would not survive a fork.
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.read_bytes(), options, ["CPUExecutionProvider"])


def dequantize_outputs(values: Values, outputs: Iterable[TensorSpec]) -> dict[str, Array]:
    """Give the real numbers of the outputs that a model itself gives as quantized integers."""
    stored = (t for t in outputs if t.name in values and values[t.name].dtype.kind in "iu")
    real = {t.name: dequantize(values[t.name], t.quantization) for t in stored if t.quantization}
    return {**values, **real}
