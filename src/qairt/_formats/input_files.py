"""One input's data from a file: raw values, a NumPy array or an image."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array, TensorSpec, format_shape
from qairt._formats.pictures import IMAGE_SUFFIXES, read_picture

_FLOAT32 = np.dtype(np.float32)
_NPY_MAGIC = b"\x93NUMPY"
_TYPES_OF_WIDTH = {1: "uint8", 2: "float16 or uint16", 4: "float32 or int32", 8: "float64 or int64"}
_NATIVE_REMEDY = "set use_native_input_data (--use_native_input_files)"
_HEADER_CAUSE = "It has an .npy header: give it the suffix .npy, or write it with `array.tofile`."
_FLOAT64_CAUSE = (
    "Its values look like float64 data: write it as float32. If it is float32, use an .npy file."
)
_BYTES_CAUSE = (
    "Its values look like uint8 or other integer data: write it as float32, or "
    f"{_NATIVE_REMEDY}. If it is float32, use an .npy file."
)
_SAMPLED_VALUES = 4096


def read_input_file(path: Path, spec: TensorSpec, native: np.dtype[Any] | None = None) -> Array:
    """An array of `spec`'s shape, or of an equal part of it along dimension 0.

    Raw values are of the type `native`, or else float32.
    """
    suffix = path.suffix.lower()
    if native is None and spec.dtype.kind in "iu" and suffix not in IMAGE_SUFFIXES:
        # A model that takes integers is given them as they are.
        spec = replace(spec, quantization=None)
    try:
        if suffix == ".npy":
            return _read_npy(path, spec)
        if suffix in IMAGE_SUFFIXES:
            return read_picture(path, spec, native)
        return _read_raw(path, spec, native)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}.") from None


def _read_raw(path: Path, spec: TensorSpec, native: np.dtype[Any] | None) -> Array:
    dtype = _FLOAT32 if native is None else native
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(len(_NPY_MAGIC)) == _NPY_MAGIC:
            raise _make_size_error(path, spec, dtype, _HEADER_CAUSE)
        shape = _fit_shape(size / dtype.itemsize, spec)
        if shape is None:
            raise _make_size_error(path, spec, dtype)
        file.seek(0)
        array = np.fromfile(file, dtype).reshape(shape)
    if dtype == _FLOAT32 and (spec.dtype.kind == "f" or spec.quantization):
        _require_float32(array, path, spec)
    return array if native is not None else _from_float32(array, path, spec)


def _choose_raw_shape(spec: TensorSpec) -> list[int | None]:
    """Choose a raw file's shape: an open batch is 1, and the size gives one more dimension."""
    shape = [size if isinstance(size, int) else None for size in spec.shape or ()]
    if len(shape) > 1 and shape[0] is None:
        shape[0] = 1
    if spec.shape is None or shape.count(None) > 1:
        raise ArgumentError(
            f"a raw file cannot tell the open dimensions of input {spec}. Use .npy files, or fix "
            "the shape when converting."
        )
    return shape


def _fit_shape(count: float, spec: TensorSpec) -> tuple[int, ...] | None:
    shape = _choose_raw_shape(spec)
    known = math.prod(size for size in shape if size is not None)
    if None in shape:
        fits = count > 0 and known > 0 and count % known == 0
        return tuple(int(count // known) if n is None else n for n in shape) if fits else None
    whole = tuple(size or 0 for size in shape)
    if count == known:
        return whole
    if whole and 0 < count < known and known % count == 0 and whole[0] % (known // count) == 0:
        return (int(whole[0] * count // known), *whole[1:])
    return None


def _require_float32(array: Array, path: Path, spec: TensorSpec) -> None:
    """Look at the values where a file of another type would have a fitting size too.

    One sample in float64 is as long as two in float32, four in uint8 are as long as one, and any
    length suits an open dimension.
    """
    shape = _choose_raw_shape(spec)
    is_open = None in shape
    values = array.ravel()[:_SAMPLED_VALUES]
    if (is_open or (shape and len(array) % 2 == 0)) and _looks_like_float64(values):
        raise _make_size_error(path, spec, _FLOAT32, _FLOAT64_CAUSE)
    if (is_open or (shape and shape[0] != len(array))) and _is_scattered(values):
        raise _make_size_error(path, spec, _FLOAT32, _BYTES_CAUSE)


def _is_scattered(values: Array) -> bool:
    """Tell whether values fall on every magnitude, as other bytes do when read as float32."""
    sizes = np.abs(values)
    # Infinities and the largest float are how masks are written.
    sizes = sizes[(sizes != 0) & ~(sizes >= np.finfo(np.float32).max)]
    return sizes.size >= 8 and bool(np.mean((sizes > 1e-17) & (sizes < 1e15)) < 0.8)


def _looks_like_float64(values: Array) -> bool:
    """Spot float64, whose high half reads as a modest float32, and its low half as noise or 0."""
    low, high = values[::2], values[1::2]
    sizes = np.abs(high[high != 0])
    if sizes.size < 16 or not ((sizes > 2**-4) & (sizes < 2**6)).all():
        return False
    return _is_scattered(low) or (not low.any() and np.unique(high).size > 8)


def _make_size_error(
    path: Path, spec: TensorSpec, dtype: np.dtype[Any], cause: str | None = None
) -> ArgumentError:
    size, shape = path.stat().st_size, _choose_raw_shape(spec)
    count = math.prod(1 if n is None else n for n in shape)
    return ArgumentError(
        f"{path} has {size:,} bytes, and input {spec.name!r} {format_shape(spec.shape)} needs "
        f"{'a multiple of ' if None in shape else ''}{count * dtype.itemsize:,} as {dtype}. "
        f"{cause or _guess_cause(size, count, spec, dtype)}"
    )


def _guess_cause(size: int, count: int, spec: TensorSpec, dtype: np.dtype[Any]) -> str:
    if size == 0:
        return "It is empty: write it again."
    shape = _choose_raw_shape(spec)
    one_sample = count // shape[0] if shape and shape[0] else count
    widths = [size / n for n in (count, one_sample) if n and None not in shape]
    width = next((int(w) for w in widths if w in _TYPES_OF_WIDTH and w != dtype.itemsize), None)
    if width is None:
        cause = "It holds another shape, or was cut short: check the code that wrote it."
    else:
        own = spec.quantization.dtype if spec.quantization else spec.dtype
        cause = f"It probably holds {_TYPES_OF_WIDTH[width]} data: write it as {dtype}"
        if width == own.itemsize:
            cause += f", or, if it is the graph's own {own}, {_NATIVE_REMEDY}"
        elif width == _FLOAT32.itemsize:
            cause += ", or do not ask for native inputs"
        cause += "."
    if widths and (times := widths[0] / dtype.itemsize).is_integer():
        cause += f" If it holds {times:.0f} inputs, split it into a file for each."
    return cause


def _from_float32(array: Array, path: Path, spec: TensorSpec) -> Array:
    if spec.quantization or spec.dtype == _FLOAT32:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
    if spec.dtype.kind == "f":
        lost = np.isfinite(array) & ~np.isfinite(converted)
    else:
        lost = converted != array
    if lost.any():
        raise ArgumentError(
            f"{path}, read as float32, holds {array[lost].flat[0]:g}, which input {spec} cannot "
            f"take. If the file holds {spec.dtype}, {_NATIVE_REMEDY}."
        )
    return converted


def _read_npy(path: Path, spec: TensorSpec) -> Array:
    try:
        # Mapping checks the header against the file's size before any memory is taken.
        array = np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # noqa: BLE001 (a damaged header raises many kinds)
        raise ArgumentError(
            f"{path} is not an .npy file of numbers ({error}). Write it with `numpy.save`; "
            "if it holds raw values, give it another suffix."
        ) from None
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    if spec.shape is None:
        return array
    for shape in (array.shape, (1, *array.shape)):
        if _fills(shape, spec):
            return array.reshape(shape)
    if spec.is_fixed and array.ndim <= 1 and array.size == math.prod(spec.fixed_shape):
        return array.reshape(spec.fixed_shape)
    permuted = spec.is_fixed and sorted(array.shape) == sorted(spec.fixed_shape[-array.ndim :])
    raise ArgumentError(
        f"{path} has shape {format_shape(array.shape)}, and input {spec.name!r} needs "
        f"{format_shape(spec.shape)}. "
        + ("Transpose it to the model's layout." if permuted else "Save it in that shape.")
    )


def _fills(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    wanted = spec.shape or ()
    return len(shape) == len(wanted) and all(
        not isinstance(needed, int)
        or size == needed
        or (axis == 0 and 0 < size < needed and needed % size == 0)
        for axis, (size, needed) in enumerate(zip(shape, wanted, strict=False))
    )
