"""Adds up a tensor's error over a stream of samples, and judges it."""

import numpy as np

from qairt._accuracy.compare.report import Difference
from qairt._accuracy.tolerances import LOST_DB, LOST_SHARE
from qairt._core.metrics import AxisSlices, Slice, measure_error, measure_slices, to_decibels
from qairt._core.tensors import Array

# Nearly every network has channels so faint that rounding erases them, and they do not matter.
_FAINT_SLICE = 0.1


class Tally:
    """The energy of one tensor's signal and error so far, as a whole and by slice."""

    def __init__(self) -> None:
        self._signal = self._noise = self._largest_error = 0.0
        self._shape: tuple[int, ...] | None = None
        self._slices: list[AxisSlices] = []

    def add(self, expected: Array, actual: Array) -> float:
        """Count one sample, and return its own SQNR."""
        if expected.shape != actual.shape:
            # A shape that depends on the data has come out differently: nothing of it is right.
            actual = np.full(expected.shape, np.inf)
        signal, error = measure_error(expected, actual)
        energies = float(np.sum(signal**2)), float(np.sum(error**2))
        self._signal += energies[0]
        self._noise += energies[1]
        self._largest_error = max(self._largest_error, float(error.max(initial=0)))
        found = {along.axis: along for along in measure_slices(signal, error)}
        if self._shape is None:
            self._shape, self._slices = signal.shape, list(found.values())
        else:
            # Only an axis that keeps its length has the same slices in every sample.
            self._slices = [
                AxisSlices(old.axis, old.signal + new.signal, old.noise + new.noise)
                for old in self._slices
                if (new := found.get(old.axis)) and new.signal.size == old.signal.size
            ]
        return float(to_decibels(*energies))

    @property
    def sqnr_db(self) -> float:
        return float(to_decibels(self._signal, self._noise))

    def find_worst_slice(self, joined: bool) -> Slice | None:
        """Find the worst slice that matters. In a `joined` tensor, faint parts matter too."""
        found = []
        for along in self._slices:
            matters = along.signal >= _FAINT_SLICE * along.signal.mean()
            lost = (along.signal > 0) & (along.sqnr_db < LOST_DB)
            if joined and lost.mean() >= LOST_SHARE:
                matters |= lost
            ratios = np.where(matters & (along.signal > 0), along.sqnr_db, np.inf)
            if ratios.min() < np.inf:
                found.append(Slice(along.axis, int(ratios.argmin()), float(ratios.min())))
        return min(found, key=lambda worst: worst.sqnr_db, default=None)

    def measure(self, joined: bool) -> Difference:
        return Difference(self.sqnr_db, self._largest_error, self.find_worst_slice(joined))


def is_lost(difference: Difference, least_db: float, slice_margin_db: float) -> bool:
    """Whether the whole is lost, or a slice that is also `slice_margin_db` worse than it."""
    whole_db, _, worst = difference
    least_slice_db = min(LOST_DB, whole_db - slice_margin_db)
    return whole_db < least_db or (worst is not None and worst.sqnr_db < least_slice_db)
