"""The tensors of a TFLite file: their types, their encodings and their stored contents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from qairt._core.tensors import Array, Quantization
from qairt._frontends.onnx_reader import MAX_ELEMENTS

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()
}
_READ = "bool complex64 float16 float32 int4 int8 int16 int32 int64 uint8".split()
# Two GiB of floats. One flipped bit in a size would otherwise take all the memory.
_MAX_COMPUTED = 1 << 29


class UnknownFormError(Exception):
    """An operator has a type or an option that is not translated. The text completes "has ..."."""


@dataclass(eq=False)
class Operand:
    """One tensor. A computed one is held as real numbers, in one layout or in both."""

    name: str
    dtype: np.dtype[Any]
    scales: Array | None = None
    zero_points: Array | None = None
    axis: int = 0
    """The axis along which there are several scales."""
    stored: Array | None = None
    forms: dict[bool, ir.Value] = field(default_factory=dict)
    """By whether the channels come first. The one that was computed leads."""

    @property
    def encoding(self) -> Quantization | None:
        if self.scales is None or self.zero_points is None:
            return None
        if self.scales.size > 1:
            raise UnknownFormError(f"a scale for each channel of the computed {self.name!r}")
        return Quantization(float(self.scales[0]), -int(self.zero_points[0]), self.dtype)


def require_size(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) >= _MAX_COMPUTED:
        raise ValueError(
            f"{name!r} would have the shape {list(shape)}, and under {_MAX_COMPUTED:,} elements "
            "are expected"
        )


def read_operand(tensor: Any, name: str, contents: Array | None) -> Operand:
    kind = _TYPE_NAMES.get(tensor.type, f"number {tensor.type}")
    is_stored_only = kind in ("float16", "int4") and contents is None
    if kind not in _READ or is_stored_only:
        raise UnknownFormError(f"the tensor {name!r} of the type {kind}")
    operand = Operand(name, np.dtype({"float16": "float32", "int4": "int8"}.get(kind, kind)))
    given = tensor.quantization
    if given is not None and given.details is not None:
        raise UnknownFormError(f"{name!r} quantized by blocks or in a way of its own")
    is_scaled = operand.dtype.kind in "iu" and (operand.dtype.itemsize < 4 or contents is not None)
    if is_scaled and given is not None and given.scale is not None and np.any(given.scale):
        operand.scales, operand.axis = np.asarray(given.scale, np.float32), given.quantizedDimension
        zero_points = [0] if given.zeroPoint is None else given.zeroPoint
        operand.zero_points = np.resize(zero_points, operand.scales.shape)
    shape = () if tensor.shape is None else tuple(map(int, tensor.shape))
    if contents is not None or tensor.isVariable:
        if not 0 <= np.prod(shape, dtype=float) <= MAX_ELEMENTS:
            raise ValueError(f"{name!r} has the shape {list(shape)}")
        values = np.zeros(shape) if contents is None else _unpack(contents, kind)
        if tensor.sparsity is not None:
            values = _densify(values, shape, tensor.sparsity)
        count = int(np.prod(shape))
        operand.stored = values.reshape(-1)[:count].reshape(shape).astype(operand.dtype, copy=False)
    return operand


def _unpack(contents: Array, kind: str) -> Array:
    if kind != "int4":
        return contents.view(kind)
    signed = contents.view(np.int8)
    return np.stack([(signed << 4) >> 4, signed >> 4], axis=-1)


def _densify(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Expand weights that are stored by levels, each of them dense or in compressed rows."""
    coordinates: list[Array] = []
    count = 1
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            lengths, own = np.full(count, level.denseSize), np.tile(range(level.denseSize), count)
        else:
            lengths = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray(level.arrayIndices.values, np.int64)
        coordinates, count = [*(np.repeat(each, lengths) for each in coordinates), own], len(own)
    by_axis = dict(zip(map(int, sparsity.traversalOrder), coordinates, strict=True))
    levels = dict(zip(map(int, sparsity.traversalOrder), sparsity.dimMetadata, strict=True))
    for inner, axis in enumerate(
        () if sparsity.blockMap is None else sparsity.blockMap, len(shape)
    ):
        by_axis[axis] = by_axis[axis] * levels[inner].denseSize + by_axis[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = values.reshape(-1)[:count]
    return dense
