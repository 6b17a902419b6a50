"""How tensors are stored as integers, and the files in which AIMET records that.

The limits on a file's size and nesting are those of `text.py`.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._formats.text import read_config

BLOCK_SIZES = (16, 32, 64, 128)
LARGEST_FACTOR = 16
"""In LPBQ, 4 bits times a block's factor fit in 8."""

_SECTIONS = ("activation_encodings", "param_encodings")
_OFFSET_HINT = " AIMET's offset is the negative of ONNX's zero point."
_BIT_WIDTHS = (4, 8, 16, 32)
_WIDTH_KEYS = {"name", "bw", "bitwidth", "dtype", "enc_type", "is_sym", "is_symmetric"}
_EXPORT_AGAIN = "Export it again from AIMET, with an encoding version from 0.6.1 to 2.1.0."


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a tensor is stored: real = (stored + offset) * scale, with a value for each channel.

    Stored values are in [0, 2**bits).
    """

    bits: int
    scale: Array
    offset: Array
    fitted: Array | None = None
    """The steps that were chosen for one constant, in place of the nearest."""
    factors: Array | None = None
    """For weights in blocks: by channel and block, what a stored value is multiplied by."""

    @classmethod
    def of(cls, bits: int, scale: Any, offset: Any) -> "Encoding":
        scales = np.asarray(scale, np.float32).reshape(-1)
        return cls(bits, scales, np.broadcast_to(np.asarray(offset, np.int64), scales.shape))

    @property
    def symmetric(self) -> bool:
        return bool(np.all(self.offset == -(2 ** (self.bits - 1))))

    @property
    def range(self) -> tuple[float, float]:
        scale = self.scale.astype(np.float64)
        low, high = self.offset * scale, (self.offset + 2**self.bits - 1) * scale
        return float(low.min()), float(high.max())

    def steps(self, values: Array, axis: int | None) -> Array:
        """The nearest multiples of the scale, as counts, with the channels along `axis`."""
        if self.fitted is not None:
            return self.fitted.astype(np.float32)
        along = [-1 if index == axis else 1 for index in range(values.ndim)]
        lowest = self.offset.astype(np.float32).reshape(along)
        factors = self.spread_factors(values.shape, axis)
        steps = np.asarray(values / (self.scale.reshape(along) * factors))
        np.rint(steps, out=steps).clip(lowest, lowest + (2**self.bits - 1), out=steps)
        steps *= factors
        return steps

    def round_values(self, values: Array, axis: int | None) -> Array:
        return np.asarray(self.steps(values, axis) * self.spread_scales(values.shape, axis))

    def spread_scales(self, shape: tuple[int, ...], axis: int | None) -> Array:
        """Give the step of each element."""
        along = [-1 if index == axis else 1 for index in range(len(shape))]
        return np.broadcast_to(self.scale.reshape(along), shape)

    def spread_factors(self, shape: tuple[int, ...], axis: int | None) -> Array:
        """Give the factor of each element, or a single 1."""
        if self.factors is None or axis is None:
            return np.ones((), np.int8)
        rows = self.factors.repeat(shape[1 - axis] // self.factors.shape[1], 1)
        return rows.swapaxes(0, axis).reshape(shape)


class Blocks(NamedTuple):
    """A weight's encoding with a scale for each output channel and each `size` of its inputs."""

    bits: int
    size: int
    scales: Array
    offsets: Array
    axis: int | None = None
    """That of the blocks, if `scales` have the weight's axes. Else they go channel by channel."""
    channel_scales: Array | None = None
    """In LPBQ, the scales are whole multiples of these."""

    @property
    def is_lpbq(self) -> bool:
        return self.channel_scales is not None and self.bits <= 4

    def spread(self, shape: tuple[int, ...], channels: int) -> tuple[Array, Array]:
        """Give each element's scale and offset. Raises ValueError if they do not fit the shape."""
        axis = 1 - channels if self.axis is None else self.axis

        def spread_one(array: Array) -> Array:
            if self.axis is None:
                array = array.reshape(shape[channels], -1, *[1] * (len(shape) - 2))
                array = array.swapaxes(0, channels)
            return np.broadcast_to(array.repeat(self.size, axis), shape)

        return spread_one(self.scales), spread_one(np.broadcast_to(self.offsets, self.scales.shape))


class Width(NamedTuple):
    """An entry that leaves the range to calibration, or to a constant's own values."""

    bits: int
    symmetric: bool | None = None


GivenEncodings: TypeAlias = dict[str, Encoding | None]
"""By tensor name; None stands for a tensor that stays in floating point."""
Entries: TypeAlias = dict[str, Encoding | Width | None]


class EncodingsFile(NamedTuple):
    """What a file says of each tensor."""

    entries: Entries
    blocks: dict[str, Blocks]
    is_exported: bool = False
    """Whether AIMET wrote it, which leaves out only the tensors that it kept in floats."""


def read_encodings(path: str | os.PathLike[str]) -> EncodingsFile:
    return parse_encodings(read_config(path), f"Encodings file '{path}'")


def parse_encodings(document: object, where: str) -> EncodingsFile:
    """Read any version. In 0.6.1 a section maps names to channels, and later it is a list."""
    if not isinstance(document, dict):
        raise ArgumentError(f"{where} does not hold a JSON object. {_EXPORT_AGAIN}")
    version = str(document.get("version", "0.6.1")).strip()
    if not version.startswith(("0.", "1.", "2.0", "2.1")):
        raise ArgumentError(f"{where} has version {version!r}, which is not read. {_EXPORT_AGAIN}")
    encodings: dict[str, Encoding | Blocks | Width | None] = {}
    is_as_onnx = version.startswith("2.")
    sections = ("encodings",) if is_as_onnx else _SECTIONS
    for section in sections:
        for name, entry in _list_entries(document.get(section), f"{where}: {section}"):
            if name in encodings:
                raise ArgumentError(f"{where} lists {name!r} twice. Remove one of the entries.")
            try:
                encodings[name] = (_parse_as_onnx if is_as_onnx else _parse_encoding)(entry)
            except ValueError as error:
                raise ArgumentError(f"{where}: the entry for {name!r} {error}") from None
    if not encodings:
        raise ArgumentError(f"{where} has nothing under {' or '.join(sections)}. {_EXPORT_AGAIN}")
    return EncodingsFile(
        {name: each for name, each in encodings.items() if not isinstance(each, Blocks)},
        {name: each for name, each in encodings.items() if isinstance(each, Blocks)},
        "producer" in document or "quantizer_args" in document,
    )


def _list_entries(section: object, where: str) -> Iterator[tuple[str, object]]:
    if isinstance(section, dict):
        yield from ((str(name), entry) for name, entry in section.items())
    elif isinstance(section, list):
        for index, entry in enumerate(section):
            if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                raise ArgumentError(f'{where}[{index}] has no "name". {_EXPORT_AGAIN}')
            yield entry["name"], entry
    elif section is not None:
        raise ArgumentError(f"{where} is neither an object nor a list. {_EXPORT_AGAIN}")


def _parse_as_onnx(entry: Any) -> Encoding | Blocks | None:
    """Read an entry of version 2, whose keys are those of ONNX's QuantizeLinear."""
    written = str(entry.get("output_dtype") if isinstance(entry, dict) else None).strip().lower()
    if written in ("float16", "float32"):
        return None
    if (found := re.fullmatch(r"(u?)int(4|8|16|32)", written)) is None:
        raise ValueError(f"has output_dtype {written!r}; expected int4 to int32, or float16.")
    bits, lowest = int(found[2]), 0 if found[1] else -(2 ** (int(found[2]) - 1))
    offsets = lowest - (_parse_array(entry, "y_zero_point") if entry.get("y_zero_point") else 0.0)
    channel_scales = None
    if isinstance(nested := entry.get("y_scale"), dict):
        channel_scales, factors = _parse_array(nested, "x_scale"), _parse_array(nested, "x")
        (axis,) = _parse_numbers(nested, "axis")
        scales = np.moveaxis(np.moveaxis(factors, int(axis), -1) * channel_scales, -1, int(axis))
    elif "per_block_int_scale" in entry:
        channel_scales = _parse_array(entry, "per_channel_float_scale")
        scales = _parse_array(entry, "per_block_int_scale") * channel_scales
    else:
        scales = _parse_array(entry, "y_scale")
    if np.size(offsets) not in (1, scales.size):
        raise ValueError(f"has {scales.size} scales but {np.size(offsets)} zero points.")
    _require_usable(scales, offsets, bits, "")
    if not entry.get("block_size"):
        return Encoding.of(bits, scales, np.ravel(offsets))
    size, axis = (_parse_numbers(entry, key)[0] for key in ("block_size", "axis"))
    return Blocks(bits, int(size), scales, np.asarray(offsets), int(axis), channel_scales)


def _parse_blocks(entry: dict[str, Any], is_lpbq: bool) -> Blocks:
    size = int(_parse_numbers(entry, "block_size")[0])
    bits = int(_parse_numbers(entry, "compressed_bw" if is_lpbq else "bw")[0])
    scales = _parse_array(entry, "scale").ravel()
    if not is_lpbq:
        _require_usable(scales, offsets := _parse_array(entry, "offset"), bits, _OFFSET_HINT)
        return Blocks(bits, size, scales, offsets)
    factors = _parse_array(entry, "per_block_int_scale")
    if factors.size % scales.size:
        raise ValueError(f"has {factors.size} per_block_int_scale for {scales.size} channels.")
    each, lowest = factors.reshape(scales.size, -1) * scales[:, None], np.array(-(2 ** (bits - 1)))
    _require_usable(each, lowest, bits, "")
    return Blocks(bits, size, each, lowest, channel_scales=scales)


def _parse_array(part: dict[str, Any], key: str) -> Array:
    """Read a number, or lists of them nested to any depth."""
    values = np.array(part.get(key), object)
    flat = _parse_numbers({key: values.ravel().tolist()} if key in part else {}, key)
    return np.array(flat, np.float64).reshape(values.shape if values.size else -1)


def _require_usable(scales: Any, offsets: Any, bits: int, hint: str) -> None:
    for scale in np.ravel(scales):
        if not 1e-37 < scale < 1e37:
            raise ValueError(f"has scale {scale:g}; expected a positive float32.")
    for offset in np.ravel(offsets):
        if offset != round(offset) or not -(2**bits) < offset <= 0:
            found = f"offset {offset:g}; expected a whole number from {1 - 2**bits} to 0.{hint}"
            raise ValueError(f"has {found}" if hint else "has a zero point that its type lacks.")


def _parse_encoding(entry: object) -> Encoding | Blocks | Width | None:
    parts: list[Any] = entry if isinstance(entry, list) else [entry]
    if not parts or not all(isinstance(part, dict) for part in parts):
        raise ValueError(f"is not an object or a list of objects. {_EXPORT_AGAIN}")
    first = parts[0]
    number_type = str(first.get("dtype", "int")).strip().lower()
    if number_type == "float":
        return None
    if number_type != "int":
        raise ValueError(f"has dtype {first['dtype']!r}; expected 'int' or 'float'.")
    kind = str(first.get("enc_type", "PER_TENSOR")).strip().upper()
    if kind in ("PER_BLOCK", "LPBQ"):
        return _parse_blocks(first, is_lpbq=kind == "LPBQ")
    if kind not in ("PER_TENSOR", "PER_CHANNEL"):
        raise ValueError(
            f"has enc_type {kind!r}. Expected PER_TENSOR, PER_CHANNEL, PER_BLOCK or LPBQ."
        )
    widths = {bits for part in parts for bits in _parse_numbers(part, "bw", "bitwidth")}
    if len(widths) != 1 or not widths <= set(_BIT_WIDTHS):
        found = " and ".join(f"{bits:g}" for bits in sorted(widths))
        raise ValueError(f"has bit width {found}; expected one of 4, 8, 16, or 32 for a bias.")
    bits = int(widths.pop())
    # Any other key may be a misspelt range, which calibration must not replace.
    if all(part.keys() <= _WIDTH_KEYS for part in parts):
        return Width(bits, _parse_symmetry(first))
    channels = [channel for part in parts for channel in _parse_channels(part, bits)]
    scales, offsets = zip(*channels, strict=True)
    _require_usable(scales, offsets, bits, _OFFSET_HINT)
    return Encoding.of(bits, scales, offsets)


def _parse_channels(part: dict[str, Any], bits: int) -> list[tuple[float, float]]:
    """Scale and offset of each channel. Files written by hand often give only min and max."""
    if "scale" in part or "min" not in part:
        scales, offsets = _parse_numbers(part, "scale"), _parse_numbers(part, "offset")
        if len(scales) != len(offsets):
            raise ValueError(f"has {len(scales)} scales but {len(offsets)} offsets.")
        return list(zip(scales, offsets, strict=True))
    low, high = min(0.0, *_parse_numbers(part, "min")), max(0.0, *_parse_numbers(part, "max"))
    if _parse_symmetry(part):
        half = 2 ** (bits - 1)
        return [(max(-low / half, high / (half - 1)), -half)]
    scale = (high - low) / (2**bits - 1)
    return [(scale, round(low / scale) if scale else 0)]


def _parse_symmetry(part: dict[str, Any]) -> bool | None:
    written = str(part.get("is_symmetric", part.get("is_sym"))).strip().lower()
    return {"true": True, "false": False}.get(written)


def _parse_numbers(part: dict[str, Any], *spellings: str) -> list[float]:
    key = next((key for key in spellings if key in part), None)
    if key is None:
        raise ValueError(f"has no {' or '.join(map(repr, spellings))}. {_EXPORT_AGAIN}")
    values = part[key] if isinstance(part[key], list) and part[key] else [part[key]]
    numbers = []
    for value in values:
        try:
            numbers.append(math.nan if isinstance(value, bool) else float(value))
        except (TypeError, ValueError, OverflowError):
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise ValueError(f"has {key} {value!r:.40}; expected a finite number.")
    return numbers
