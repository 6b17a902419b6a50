"""Interval arithmetic, by which a few observed tensors prove that no other leaves fp16's range."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from qairt._core.metrics import FP16_SMALLEST_NORMAL

Interval: TypeAlias = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)
WATCHES = "open_qairt_watches"
"""The output that holds a reading for each watch."""


def measure_peak(interval: Interval) -> float:
    return max(-interval[0], interval[1])


def measure_floor(interval: Interval) -> float:
    """The smallest magnitude in an interval."""
    return max(interval[0], -interval[1], 0.0)


def _take_magnitude(a: Interval) -> Interval:
    return measure_floor(a), measure_peak(a)


def _multiply(a: Interval, b: Interval) -> Interval:
    products = [x * y if x and y else 0.0 for x in a for y in b]
    return min(products), max(products)


def _invert(a: Interval) -> Interval:
    """The reciprocals of an interval. A check of its own catches divisors too small for fp16."""
    largest = 1 / max(measure_floor(a), FP16_SMALLEST_NORMAL)
    if a[0] > 0 or a[1] < 0:
        smallest = min(1 / measure_peak(a), largest)
        return (smallest, largest) if a[0] > 0 else (-largest, -smallest)
    return -largest, largest


def _weigh(a: Interval, positive: float, negative: float) -> Interval:
    """Sums of products, whose positive and negative weights add up to these at most."""
    below, above = min(a[0], 0.0), max(a[1], 0.0)
    high = _multiply((below, above), (positive, positive))
    low = _multiply((below, above), (-negative, -negative))
    return high[0] + low[0], high[1] + low[1]


def _raise(a: Interval, exponent: float) -> Interval:
    if exponent < 0:
        return _raise(_invert(a), -exponent)
    try:
        low, high = measure_floor(a) ** exponent, measure_peak(a) ** exponent
    except OverflowError:
        return UNBOUNDED
    return (-high, high) if exponent % 2 == 1 and a[0] < 0 else (low, high)


def _combine(
    low: Callable[[Iterable[float]], float], high: Callable[[Iterable[float]], float]
) -> Callable[..., Interval]:
    def rule(*each: Interval) -> Interval:
        return low(a[0] for a in each), high(a[1] for a in each)

    return rule


def _exponentiate(a: Interval) -> Interval:
    # Past 709 Python raises.
    return math.exp(min(a[0], 700)), math.exp(min(a[1], 700))


_RULES: dict[str, Callable[..., Interval]] = {
    "within": lambda low, high: (low, high),
    "hull": _combine(min, max),
    "max": _combine(max, max),
    "min": _combine(min, min),
    "add": _combine(sum, sum),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": _multiply,
    "shift": lambda a, low, high: (a[0] + low, a[1] + high),
    "scale": lambda a, low, high: _multiply(a, (low, high)),
    "invert": _invert,
    "weigh": _weigh,
    "raise": _raise,
    "abs": _take_magnitude,
    "exp": _exponentiate,
}


class Bound(NamedTuple):
    """How a tensor's interval follows from those of others, and what it must stay within."""

    tensor: str
    rule: str
    operands: Sequence[str] = ()
    numbers: Sequence[float] = ()
    ceiling: float = math.inf
    floor: float = 0.0

    def compute(self, known: Mapping[str, Interval]) -> Interval:
        operands = (known.get(name, UNBOUNDED) for name in self.operands)
        low, high = _RULES[self.rule](*operands, *self.numbers)
        # Infinity minus infinity.
        return (low, high) if low <= high else UNBOUNDED


def narrow(computed: Interval, observed: Interval) -> Interval:
    low, high = max(computed[0], observed[0]), min(computed[1], observed[1])
    return (low, high) if low <= high else observed


class RangeProof(NamedTuple):
    """A graph's bounds in order. `WATCHES` reads the largest magnitudes, then the smallest."""

    bounds: Sequence[Bound]
    peaks: Sequence[str]
    floors: Sequence[str]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "RangeProof":
        bounds, peaks, floors = fields
        return cls([Bound(*bound) for bound in bounds], peaks, floors)

    def holds(self, observed: Mapping[str, Interval]) -> bool:
        """Whether every tensor fits while the inputs, outputs and watches keep to `observed`."""
        known = dict(observed)
        for bound in self.bounds:
            interval = narrow(bound.compute(known), observed.get(bound.tensor, UNBOUNDED))
            if measure_peak(interval) > bound.ceiling or measure_floor(interval) < bound.floor:
                return False
            known[bound.tensor] = interval
        return True
