"""Tells, in microseconds, whether a call is like those that were verified before."""

import math
import operator
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qairt._core.metrics import FP16_SMALLEST_NORMAL
from qairt._core.range_proof import Interval, RangeProof, measure_peak
from qairt._core.tensors import Array, Values

# How far outputs and watches may outgrow the verified ones: the most that the proof allows.
_HEADROOMS = (4.0, 2.0, 1.25, 1.0)
# A tensor this much fainter than any verified may have lost its digits.
_FAINTER = 1 / 16


class Reading(NamedTuple):
    """One call's tensors, in brief."""

    extremes: list[Interval]
    """Of each input, and then of each output."""
    peaks: list[float]
    floors: list[float]
    """The smallest magnitudes on their way into a Log or a division."""


class _Envelope(NamedTuple):
    extremes: list[Interval]
    peaks: list[float]
    faintest: list[float]


class Guard:
    """The range verified so far. Without a `proof`, only inputs and outputs count."""

    def __init__(self, proof: RangeProof | None) -> None:
        self._proof, self._watched = proof, proof.peaks if proof else ()
        self._verified: _Envelope | None = None
        self._allowed: _Envelope | None = None
        self._extending = threading.Lock()

    def read(self, inputs: Values, outputs: Values, watches: list[float]) -> Reading:
        extremes = [*map(_find_extremes, inputs.values()), *map(_find_extremes, outputs.values())]
        return Reading(extremes, watches[: len(self._watched)], watches[len(self._watched) :])

    def admits(self, reading: Reading) -> bool:
        if (allowed := self._allowed) is None:
            return False
        for (low, high), (least, most), faintest in zip(
            reading.extremes, allowed.extremes, allowed.faintest, strict=True
        ):
            if not (least <= low and high <= most) or _measure_size(low, high) < faintest:
                return False
        fits = all(map(operator.le, reading.peaks, allowed.peaks))
        return fits and all(floor >= FP16_SMALLEST_NORMAL for floor in reading.floors)

    def extend(self, reading: Reading, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Take in a call that passed, unless nothing can be proven for a range that holds it."""
        if np.isnan(reading.extremes).any() or np.isnan(reading.peaks).any():
            return
        sizes = [_measure_size(*ends) for ends in reading.extremes]
        with self._extending:
            verified = _merge(self._verified, _Envelope(reading.extremes, reading.peaks, sizes))
            given, results = verified.extremes[: len(inputs)], verified.extremes[len(inputs) :]
            for headroom in _HEADROOMS:
                peaks = [peak * headroom for peak in (*map(measure_peak, results), *verified.peaks)]
                ranges = [*given, *((-peak, peak) for peak in peaks)]
                named = dict(zip((*inputs, *outputs, *self._watched), ranges, strict=True))
                if self._proof is None or self._proof.holds(named):
                    faintest = [size * _FAINTER for size in verified.faintest]
                    self._verified = verified
                    self._allowed = _Envelope(ranges[: len(sizes)], peaks[len(outputs) :], faintest)
                    return


def _merge(old: _Envelope | None, new: _Envelope) -> _Envelope:
    if old is None:
        return new
    pairs = zip(old.extremes, new.extremes, strict=True)
    return _Envelope(
        [(min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs],
        list(map(max, old.peaks, new.peaks)),
        list(map(min, old.faintest, new.faintest)),
    )


def _measure_size(low: float, high: float) -> float:
    """Measure a tensor's spread, or the value of a uniform one. Zeros have no digits to lose."""
    return high - low or abs(high) or math.inf


def _find_extremes(array: Array) -> Interval:
    if not array.size:
        return 0.0, 0.0
    return float(np.minimum.reduce(array, None)), float(np.maximum.reduce(array, None))
