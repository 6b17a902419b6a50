"""Chooses the range of a tensor from what calibration saw, and the encoding for a range."""

from dataclasses import dataclass, replace

import numpy as np

from qairt._core.tensors import Array
from qairt._formats.encodings import LARGEST_FACTOR, Encoding
from qairt._quantization.recipe import Recipe

BINS = 4096
# Keeps the scale of a tensor that was always zero usable in the NPU's fixed-point arithmetic.
NARROWEST_RANGE = 1e-4
_FRACTIONS = np.geomspace(1, 1 / 16, 33)
_WEIGHT_FRACTIONS = np.linspace(1, 0.4, 13, dtype=np.float32)


@dataclass
class Observed:
    """The values that a tensor took. The range always holds zero, as an encoding must."""

    low: float = 0.0
    high: float = 0.0
    counts: Array | None = None
    """Over `BINS` equal parts of the range. Zeros are left out: every encoding keeps them."""
    is_whole: bool = False
    """Whether all values were whole numbers. It is looked at only where that matters."""
    magnitudes: float = 0.0
    size: int = 0

    def measure_size(self) -> float:
        """Give the mean magnitude of the values that are not zero."""
        return self.magnitudes / max(self.size, 1)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def fits_whole_numbers(self, bits: int) -> bool:
        return self.is_whole and self.high - self.low < 2**bits

    def widen(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)

    def count(self, values: Array) -> None:
        if self.high > self.low:
            # Positions rather than values: float32 cannot tell the bins of a tiny range apart.
            positions = (values[values != 0].astype(np.float64) - self.low) / (self.high - self.low)
            bins = (positions * BINS).astype(np.intp).clip(0, BINS - 1)
            counts = np.bincount(bins, minlength=BINS)
            self.counts = counts if self.counts is None else self.counts + counts

    def choose_range(self, recipe: Recipe, bits: int) -> tuple[float, float]:
        if self.counts is None or not self.counts.any():
            return self.low, self.high
        edges = np.linspace(self.low, self.high, BINS + 1)
        if recipe.method == "percentile":
            return _cut_percentile(self.counts, edges, recipe.percentile)
        if recipe.method == "entropy":
            return _minimize_divergence(self.counts, edges, bits)
        return _minimize_error(self.counts, edges, bits)


def _cut_percentile(counts: Array, edges: Array, percentile: float) -> tuple[float, float]:
    cumulative = np.cumsum(counts)
    tail = cumulative[-1] * (100 - percentile) / 200
    first = np.searchsorted(cumulative, tail, side="right")
    last = np.searchsorted(cumulative, cumulative[-1] - tail)
    return float(edges[first]), float(edges[last + 1])


def _minimize_error(counts: Array, edges: Array, bits: int) -> tuple[float, float]:
    """Find the range for which clipping and rounding together add the least noise."""
    centres = (edges[:-1] + edges[1:]) / 2
    lows, highs = edges[0] * _FRACTIONS[:, None], edges[-1] * _FRACTIONS[:, None]
    below = np.maximum(lows - centres, 0) ** 2 @ counts
    above = np.maximum(centres - highs, 0) ** 2 @ counts
    rounding = ((highs.T - lows) / (2**bits - 1)) ** 2 / 12 * counts.sum()
    low, high = divmod(int(np.argmin(below[:, None] + above + rounding)), len(_FRACTIONS))
    return float(lows[low, 0]), float(highs[high, 0])


def _minimize_divergence(counts: Array, edges: Array, bits: int) -> tuple[float, float]:
    """Find the range whose levels lose the least information: the smallest KL divergence."""
    best, least = (0, BINS), np.inf
    for limit in max(-edges[0], edges[-1]) * _FRACTIONS:
        first = int(np.searchsorted(edges, -limit))
        last = int(np.searchsorted(edges, limit, side="right")) - 1
        kept = counts[first:last].astype(np.float64)
        if kept.size < 2**bits or not kept.any():
            break
        clipped = kept.copy()
        clipped[0] += counts[:first].sum()
        clipped[-1] += counts[last:].sum()
        used = clipped > 0
        level = (np.arange(kept.size) * 2**bits // kept.size)[used]
        # Each level spreads its count over its used bins; half a count stands in for none.
        spread = np.maximum(np.bincount(level, kept[used]), 0.5)[level] / np.bincount(level)[level]
        actual, coded = clipped[used] / clipped.sum(), spread / clipped.sum()
        divergence = float(actual @ np.log(actual / coded))
        if divergence < least:
            best, least = (first, last), divergence
    return float(edges[best[0]]), float(edges[best[1]])


def encode_range(low: float, high: float, bits: int) -> Encoding:
    """Choose the encoding whose levels span a range, stretched to hold zero."""
    low, high = min(low, 0), max(high, 0)
    scale = (high - low) / (2**bits - 1)
    if scale < np.finfo(np.float32).tiny:
        return Encoding.of(bits, NARROWEST_RANGE / (2**bits - 1), 0)
    return Encoding.of(bits, scale, round(low / scale))


def encode_whole(low: float, high: float, bits: int) -> Encoding:
    """Choose the finest encoding of a range in which every whole number is exact."""
    scale = 2.0 ** np.ceil(np.log2(max(high - low, 1) / (2**bits - 1)))
    return Encoding.of(bits, scale, round(low / scale))


def encode_weight(weight: Array, bits: int, axis: int | None) -> Encoding:
    """Choose the encoding of a weight, with a scale for each index of `axis` if one is given."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    top = 2 ** (bits - 1) - 1
    peak = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))
    # A dead channel takes a scale that is small beside the others', yet far from zero.
    scale = np.maximum(peak, (peak.max() or 1) * 1e-4) / top
    if bits == 4:
        # With 16 levels, clipping the largest values costs less than the coarse steps they force.
        def measure_noise(step: Array) -> Array:
            error = np.rint(weight / step).clip(-top - 1, top) * step - weight
            return np.asarray(np.square(error, out=error).sum(others, keepdims=True))

        noises = [measure_noise(scale * fraction) for fraction in _WEIGHT_FRACTIONS]
        scale = scale * _WEIGHT_FRACTIONS[np.argmin(noises, axis=0)]
    return Encoding.of(bits, scale, -top - 1)


def encode_blocks(weight: Array, axis: int, size: int) -> Encoding:
    """Choose 4-bit steps for each `size` inputs of a channel, as multiples of the channel's."""
    blocks = weight.swapaxes(0, axis).reshape(-1, size)
    own = encode_weight(blocks, 4, 0).scale.reshape(weight.shape[axis], -1)
    scale = own.max(1, keepdims=True) / LARGEST_FACTOR
    factors = np.rint(own / scale).clip(1).astype(np.int8)
    return replace(Encoding.of(4, scale, -8), factors=factors)
