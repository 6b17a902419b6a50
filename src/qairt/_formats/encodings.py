"""How tensors are stored as integers, and the files in which AIMET records that.

The limits on a file's size and nesting are those of `text.py`.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._formats.text import read_config

_SECTIONS = ("activation_encodings", "param_encodings")
_BIT_WIDTHS = (4, 8, 16, 32)
_WIDTH_KEYS = {"name", "bw", "bitwidth", "dtype", "enc_type", "is_sym", "is_symmetric"}
_EXPORT_AGAIN = "Export it again from AIMET with encoding version 0.6.1 or 1.0.0."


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

    @classmethod
    def of(cls, bits: int, scale: Any, offset: Any) -> "Encoding":
        scales = np.asarray(scale, np.float32).reshape(-1)
        return cls(bits, scales, np.broadcast_to(np.asarray(offset, np.int64), scales.shape))

    @property
    def symmetric(self) -> bool:
        return bool(np.all(self.offset == -(2 ** (self.bits - 1))))

    @property
    def range(self) -> tuple[float, float]:
        low = self.offset * self.scale.astype(np.float64)
        return float(low.min()), float((low + (2**self.bits - 1) * self.scale).max())

    def steps(self, values: Array, axis: int | None) -> Array:
        """The nearest multiples of the scale, as counts, with the channels along `axis`."""
        if self.fitted is not None:
            return self.fitted.astype(np.float32)
        along = [-1 if index == axis else 1 for index in range(values.ndim)]
        lowest = self.offset.astype(np.float32).reshape(along)
        steps = np.asarray(values / self.scale.reshape(along))
        return np.rint(steps, out=steps).clip(lowest, lowest + (2**self.bits - 1), out=steps)

    def round_values(self, values: Array, axis: int | None) -> Array:
        return np.asarray(self.steps(values, axis) * self.spread_scales(values.shape, axis))

    def spread_scales(self, shape: tuple[int, ...], axis: int | None) -> Array:
        """Give the step of each element."""
        along = [-1 if index == axis else 1 for index in range(len(shape))]
        return np.broadcast_to(self.scale.reshape(along), shape)


class Width(NamedTuple):
    """An entry that leaves the range to calibration, or to a constant's own values."""

    bits: int
    symmetric: bool | None = None


GivenEncodings: TypeAlias = dict[str, Encoding | None]
"""By tensor name; None stands for a tensor that stays in floating point."""
Entries: TypeAlias = dict[str, Encoding | Width | None]


def read_encodings(path: str | os.PathLike[str]) -> Entries:
    return parse_encodings(read_config(path), f"Encodings file '{path}'")


def parse_encodings(document: object, where: str) -> Entries:
    """Read version 0.6.1, whose sections map names to channels, or 1.0.0, where they are lists."""
    if not isinstance(document, dict):
        raise ArgumentError(f"{where} does not hold a JSON object. {_EXPORT_AGAIN}")
    version = str(document.get("version", "0.6.1")).strip()
    if not version.startswith(("0.", "1.")):
        raise ArgumentError(f"{where} has version {version!r}, which is not read. {_EXPORT_AGAIN}")
    encodings: Entries = {}
    for section in _SECTIONS:
        for name, entry in _list_entries(document.get(section), f"{where}: {section}"):
            if name in encodings:
                raise ArgumentError(f"{where} lists {name!r} twice. Remove one of the entries.")
            try:
                encodings[name] = _parse_encoding(entry)
            except ValueError as error:
                raise ArgumentError(f"{where}: the entry for {name!r} {error}") from None
    if not encodings:
        raise ArgumentError(f"{where} has nothing under {' or '.join(_SECTIONS)}. {_EXPORT_AGAIN}")
    return encodings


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


def _parse_encoding(entry: object) -> Encoding | Width | None:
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
    if kind not in ("PER_TENSOR", "PER_CHANNEL"):
        raise ValueError(
            f"has enc_type {kind!r}, which is not supported. Export it PER_TENSOR or PER_CHANNEL."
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
    for scale, offset in channels:
        if not 1e-37 < scale < 1e37:
            raise ValueError(f"has scale {scale:g}; expected a positive float32.")
        if offset != round(offset) or not -(2**bits) < offset <= 0:
            raise ValueError(
                f"has offset {offset:g}; expected a whole number from {1 - 2**bits} to 0. "
                "AIMET's offset is the negative of ONNX's zero point."
            )
    return Encoding.of(bits, *zip(*channels, strict=True))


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
