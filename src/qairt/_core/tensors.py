"""The tensors at a graph's boundary: their descriptions, and the casts that they allow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qairt._core.errors import ArgumentError
from qairt._core.preprocess import ImagePreprocess

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = Mapping[str, Array]
"""Arrays by tensor name."""
Dimension: TypeAlias = int | str | None
"""A size, the name of an open dimension, or None for an open one without a name."""


@dataclass(frozen=True)
class Quantization:
    """How integers of `dtype` stand for real values: real = (stored + offset) * scale."""

    scale: float
    offset: int
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class TensorSpec:
    """A graph input or output. `shape` is None when not even its rank is known."""

    name: str
    shape: tuple[Dimension, ...] | None
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    layout: str | None = None
    optional: bool = False
    preprocess: ImagePreprocess | None = None
    """How a picture becomes this input."""

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        if self.shape is None or not self.is_fixed:
            raise ValueError(f"{self} has open dimensions")
        return tuple(size for size in self.shape if isinstance(size, int))

    @property
    def nbytes(self) -> int:
        return math.prod(self.fixed_shape) * self.dtype.itemsize

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            own == size or not isinstance(own, int)
            for own, size in zip(self.shape, shape, strict=True)
        )

    def multiply_batch(self, multiplier: int) -> "TensorSpec":
        if multiplier == 1 or not self.shape or not isinstance(self.shape[0], int):
            return self
        return replace(self, shape=(self.shape[0] * multiplier, *self.shape[1:]))

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype}{format_shape(self.shape)}"


@dataclass(frozen=True)
class GraphSpec:
    """A graph's name and tensors, in order."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def merge_specs(name: str, graphs: Sequence[GraphSpec]) -> GraphSpec:
    """Describe one model's graphs as one, whose inputs are open where they differ."""

    def merge(same: Sequence[TensorSpec]) -> TensorSpec:
        shapes = [tensor.fixed_shape for tensor in same]
        if len(set(map(len, shapes))) > 1:
            return replace(same[0], shape=None)
        axes = zip(*shapes, strict=True)
        return replace(same[0], shape=tuple(s[0] if len(set(s)) == 1 else None for s in axes))

    inputs = zip(*(graph.inputs for graph in graphs), strict=True)
    return GraphSpec(name, tuple(map(merge, inputs)), graphs[0].outputs)


def copy_values(arrays: Values) -> dict[str, Array]:
    """Copy arrays that are used after their producer may have refilled them."""
    return {name: array.copy() for name, array in arrays.items()}


def format_shape(shape: tuple[Dimension, ...] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def cast_keeping_values(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """Cast an array, named `what` in errors, if no value changes. float64 may round to float32."""
    if array.dtype == dtype:
        return array
    if dtype.hasobject and array.dtype.kind in "US":
        return array.astype(dtype)
    # bfloat16 and its like are of kind V, as raw bytes and records are.
    if array.dtype.kind not in "biufV" or array.dtype.type is np.void or dtype.hasobject:
        raise ArgumentError(
            f"{what} has dtype {array.dtype}, but the model takes {dtype}. Pass {dtype}."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if array.dtype.kind == "f" and array.itemsize >= 4 and dtype == np.float32:
            lost = np.isinf(cast) & ~np.isinf(array)
        else:
            # Both ways, since a cast can wrap and wrap back, and a comparison can round.
            lost = (cast != array) | (cast.astype(array.dtype) != array)
            lost &= (array == array) | (cast == cast)
    if lost.any():
        raise ArgumentError(
            f"{what} has dtype {array.dtype}, but the model takes {dtype}, which cannot hold its "
            f"value {array[lost].flat[0]}. If that loss is fine, convert it with "
            f".astype('{dtype}')."
        )
    return cast


def to_numpy(value: Any) -> Array:
    """Give anything like an array as one. A PyTorch tensor may have a gradient, or be on a GPU."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    return np.asarray(value)
