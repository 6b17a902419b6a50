"""How far a tensor is from its reference, as a whole and slice by slice.

A NaN or an infinity is exact where the reference has the same, and infinitely wrong elsewhere.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qairt._core.tensors import Array

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
# The NPU multiplies by the reciprocal, which it flushes to zero for anything larger.
LARGEST_DIVISOR = 16384.0
# A part of a quantized tensor that has fewer levels than this is mostly lost.
FEWEST_LEVELS = 16
# Fewer elements than this say little about a slice's signal or noise.
_SMALLEST_SLICE = 4


class Slice(NamedTuple):
    """The elements with one index along one axis, such as a channel."""

    axis: int
    position: int
    sqnr_db: float

    def __str__(self) -> str:
        return f"index {self.position} of axis {self.axis}"


class AxisSlices(NamedTuple):
    """One figure for each index of an axis."""

    axis: int
    signal: Array
    noise: Array

    @property
    def sqnr_db(self) -> Array:
        """The ratio of signal to noise in each slice."""
        return to_decibels(self.signal, self.noise)


def measure_error(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Give the reference's finite part, and the size of each element's error, as float64."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    if expected.shape != actual.shape:
        raise ValueError(f"Cannot compare shape {actual.shape} with shape {expected.shape}.")
    with np.errstate(invalid="ignore"):
        error = np.abs(actual - expected)
    if np.isfinite(error).all():
        return expected, error
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    error = np.where(same, 0.0, np.where(np.isfinite(error), error, np.inf))
    return np.where(np.isfinite(expected), expected, 0.0), error


def to_decibels(signal: Array | float, noise: Array | float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(noise == 0, np.inf, 10 * (np.log10(signal) - np.log10(noise)))


def measure_sqnr(expected: Array, actual: Array) -> float:
    """Measure signal to noise: `inf` when exact, 0 when the error is as large as the signal."""
    signal, error = measure_error(expected, actual)
    return float(to_decibels(np.sum(signal**2), np.sum(error**2)))


def measure_slices(signal: Array, error: Array) -> Iterator[AxisSlices]:
    """Measure the energy of signal and error in each slice, for each axis worth slicing."""
    signal, error = signal**2, error**2
    for axis, size in enumerate(signal.shape):
        if size > 1 and signal.size >= size * _SMALLEST_SLICE:
            others = tuple(other for other in range(signal.ndim) if other != axis)
            yield AxisSlices(axis, signal.sum(others), error.sum(others))
