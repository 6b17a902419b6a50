"""Judges one tensor against its reference: is the difference more than its precision explains?"""

from typing import NamedTuple

import numpy as np

from qairt._accuracy.tolerances import FAR_WORSE_DB, FP16, LOST_DB, LOST_SHARE, Tolerance
from qairt._core import operator_traits as traits
from qairt._core.metrics import measure_error, measure_slices, measure_sqnr
from qairt._core.tensors import Array

PROBABILITIES = frozenset({"Softmax", "Sigmoid"})
# Operators whose output holds each element of their first input once, rounded or bounded at most.
KEEPS_ELEMENTS = traits.REARRANGING | traits.QUANTIZERS | {"Clip"}
# After these a probability is still one.
KEEPS_SCALE = KEEPS_ELEMENTS | traits.SLICES | {"Gather", "ReduceMax", "ReduceMean", "TopK"}

# An error this far under the peak is no loss, whatever the slice held.
_NEGLIGIBLE = 1e-3
# Stands for minus infinity in a masked tensor, on either side.
_MASKED_IN_FLOAT32, _MASKED_IN_FP16 = -1e30, -1e4


class Defect(NamedTuple):
    """A difference from the reference that the tensor's precision does not explain."""

    description: str
    is_severe: bool = True
    """Too large to pass, even if no single layer is at fault."""


def _clear_masked(expected: Array, actual: Array) -> tuple[Array, Array]:
    masked = (expected <= _MASKED_IN_FLOAT32) & (actual <= _MASKED_IN_FP16)
    return np.where(masked, 0.0, expected), np.where(masked, 0.0, actual)


def _find_lost_slices(signal: Array, error: Array, whole_db: float) -> str | None:
    faint = _NEGLIGIBLE * min(1.0, np.abs(signal).max())
    for along in measure_slices(signal, error):
        count = signal.shape[along.axis]
        lost = along.sqnr_db < min(LOST_DB, whole_db - FAR_WORSE_DB)
        lost &= along.noise > faint**2 * signal.size / count
        if lost.mean() < LOST_SHARE:
            continue
        # A channel that is nearly always zero, as after a Relu, has little to lose.
        lost &= np.moveaxis(signal != 0, along.axis, 0).reshape(count, -1).mean(1) > 0.5
        if lost.mean() >= LOST_SHARE:
            return (
                f"{lost.sum()} of the {count} slices along axis {along.axis} are lost, from index "
                f"{lost.argmax()} on, although the whole has {whole_db:.0f} dB"
            )
    return None


def _has_flat_rows(expected: Array, actual: Array) -> bool:
    """Whether a Softmax has lost its scores, and weighs all that is not masked alike."""
    if actual.ndim == 0:
        return False
    top, shown = actual.max(-1, keepdims=True), actual > 0
    is_flat = np.all((actual == top) | ~shown) and np.all(shown.sum(-1) >= 3)
    lowest = np.where(shown, expected, np.inf).min(-1)
    return bool(is_flat and np.any(expected.max(-1) > 1.5 * lowest))


def _describe_worst(expected: Array, actual: Array, error: Array) -> str:
    index = np.unravel_index(error.argmax(), error.shape)
    place = f" at {[int(i) for i in index]}" if error.size > 1 else ""
    return f"{actual[index].item():.6g} for {expected[index].item():.6g}{place}"


def find_defect(
    expected: Array, actual: Array, tolerance: Tolerance, operator: str = ""
) -> Defect | None:
    """Judge a tensor against its reference. `operator` is the one that gave it its scale."""
    if expected.shape != actual.shape:
        return Defect(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")
    if np.array_equal(expected, actual):
        return None
    if expected.dtype.kind in "iub":
        differs = expected != actual
        example = _describe_worst(expected, actual, differs)
        return Defect(f"{differs.sum()} of {differs.size} elements differ ({example})")
    expected, actual = _clear_masked(expected.astype(np.float64), actual.astype(np.float64))
    signal, error = measure_error(expected, actual)
    largest, peak = error.max(), np.abs(signal).max()
    if largest == 0 or (operator == "Sigmoid" and largest < FP16.sigmoid_error):
        return None
    if signal.size >= 4 and actual.min() == actual.max() and signal.std() > 0.02 * peak:
        span = f"{signal.min():.3g} to {signal.max():.3g}"
        return Defect(f"every element is {actual.max():.3g}, for {span}")
    if operator == "Sigmoid" and largest < tolerance.sigmoid_error:
        return None
    if operator == "Softmax" and _has_flat_rows(expected, actual):
        example = _describe_worst(expected, actual, error)
        return Defect(f"the probabilities of each row are all alike, with {example}")
    whole_db = measure_sqnr(expected, actual)
    if operator not in PROBABILITIES and (lost := _find_lost_slices(signal, error, whole_db)):
        return Defect(lost)
    if whole_db >= tolerance.quiet_db and largest / peak <= tolerance.largest_error:
        return None
    description = f"SQNR {whole_db:.1f} dB, with {_describe_worst(expected, actual, error)}"
    return Defect(description, is_severe=whole_db < tolerance.failing_db)
