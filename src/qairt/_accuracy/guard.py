"""Tells, in microseconds, whether a call is like those that were verified before."""

import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

from qairt._formats.accuracy import FP16_SMALLEST_NORMAL
from qairt._formats.range_proof import Interval, RangeProof, measure_peak
from qairt._formats.tensors import Array

# How far outputs and watches may outgrow the verified ones: the most that the proof allows.
_HEADROOMS = (4.0, 2.0, 1.25, 1.0)
# A tensor this much fainter than any verified may have lost its digits.
_FAINTER = 1 / 16


class Reading(NamedTuple):
    """The extremes of one call's tensors."""

    inputs: dict[str, Interval]
    results: dict[str, Interval]
    """Of the outputs and the watched tensors."""
    sizes: dict[str, float]
    """The spread of each input and output, or the value of a uniform one."""
    floor: float
    """The smallest magnitude on its way into a Log or a division."""


class _Envelope(NamedTuple):
    verified: Reading
    allowed: dict[str, Interval]


class Guard:
    """The range verified so far. Without a `proof`, only inputs and outputs count."""

    def __init__(self, proof: RangeProof | None) -> None:
        self._proof = proof
        self._envelope: _Envelope | None = None
        self._extending = threading.Lock()

    def read(
        self, inputs: Mapping[str, Array], outputs: Mapping[str, Array], watches: list[float]
    ) -> Reading:
        given = {name: _find_extremes(array) for name, array in inputs.items()}
        results = {name: _find_extremes(array) for name, array in outputs.items()}
        sizes = {name: high - low or abs(high) for name, (low, high) in (given | results).items()}
        peaks = self._proof.peaks if self._proof else ()
        results |= {name: (-peak, peak) for name, peak in zip(peaks, watches, strict=False)}
        return Reading(given, results, sizes, min(watches[len(peaks) :], default=math.inf))

    def admits(self, reading: Reading) -> bool:
        envelope = self._envelope
        if envelope is None or not reading.floor >= FP16_SMALLEST_NORMAL:
            return False
        for name, (low, high) in (reading.inputs | reading.results).items():
            least, most = envelope.allowed[name]
            if not (least <= low and high <= most):
                return False
        faintest = envelope.verified.sizes
        return not any(0 < size < faintest[name] * _FAINTER for name, size in reading.sizes.items())

    def extend(self, reading: Reading) -> None:
        """Take in a call that passed, unless nothing can be proven for a range that holds it."""
        if any(
            math.isnan(end) for ends in (reading.inputs | reading.results).values() for end in ends
        ):
            return
        with self._extending:
            sizes = {name: size or math.inf for name, size in reading.sizes.items()}
            merged = reading._replace(sizes=sizes)
            if self._envelope is not None:
                merged = _merge(self._envelope.verified, merged)
            for headroom in _HEADROOMS:
                peaks = {
                    name: measure_peak(ends) * headroom for name, ends in merged.results.items()
                }
                allowed = {name: (-peak, peak) for name, peak in peaks.items()} | merged.inputs
                if self._proof is None or self._proof.holds(allowed):
                    self._envelope = _Envelope(merged, allowed)
                    return


def _merge(old: Reading, new: Reading) -> Reading:
    inputs, results = (
        {n: (min(low, other[n][0]), max(high, other[n][1])) for n, (low, high) in one.items()}
        for one, other in ((old.inputs, new.inputs), (old.results, new.results))
    )
    sizes = {name: min(size, new.sizes[name]) for name, size in old.sizes.items()}
    return Reading(inputs, results, sizes, min(old.floor, new.floor))


def _find_extremes(array: Array) -> Interval:
    return (float(array.min()), float(array.max())) if array.size else (0.0, 0.0)
