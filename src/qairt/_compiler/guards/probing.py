"""Finds how large a float graph's inputs can be before fp16's saturation changes its outputs.

The graph runs on the CPU twice, as it is and with the NPU's limits written into it, on dense
inputs of growing size. It is an estimate: inputs of another pattern may overflow sooner.
"""

import decimal
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX, LARGEST_DIVISOR, measure_sqnr
from qairt._core.range_proof import Interval
from qairt._core.tensors import Array, Values
from qairt._graph.builder import build_on
from qairt._graph.evaluation import CpuSession, EvaluationError, fit_input, open_on_cpu
from qairt._graph.expressions import is_float
from qairt._graph.graphs import get_name, get_op, get_shape, has_open_result, is_random, tidy
from qairt._graph.site import Site

# Sizes as powers of two, from fp16's smallest normal number to well past its largest.
_LOWEST, _HIGHEST, _RESOLUTION = -14.0, 18.0, 1 / 32
_UNCHANGED_DB = 40.0
# Probing each side of each input takes time. More inputs than this grow together only.
_MAX_PROBED_ALONE = 4


def find_safe_ranges(model: ir.Model, samples: Sequence[Values]) -> dict[str, Interval]:
    """Find the range of each float input that has one. It includes the values of `samples`."""
    floats = [get_name(value) for value in model.graph.inputs if is_float(value)]
    if not floats or not len(model.graph) or not all(map(_can_probe, model.graph)):
        return {}
    try:
        with (
            open_on_cpu(model, optimize=True) as exact,
            open_on_cpu(_saturate(model), optimize=True) as saturating,
        ):
            ranges = _Prober(exact, saturating, _make_base(model, samples)).probe_all(floats)
    except EvaluationError:
        # Such as an operator that only the NPU has. The manifest then shows no range.
        return {}
    for sample in samples:
        for name, (low, high) in ranges.items():
            ranges[name] = (
                min(low, float(sample[name].min(initial=0))),
                max(high, float(sample[name].max(initial=0))),
            )
    return {name: found for name, found in ranges.items() if found != (-math.inf, math.inf)}


def _can_probe(node: ir.Node) -> bool:
    """Whether huge inputs are safe to try: they must decide no size, nor how long a loop runs."""
    return not (has_open_result(node) or get_op(node) in traits.CONTROL_FLOW or is_random(node))


def _saturate(model: ir.Model) -> ir.Model:
    """Make a copy whose floats end where fp16 does, and whose large divisors give zero."""
    model = model.clone()
    for node in list(model.graph):
        if get_op(node) in traits.DIVIDING and is_float(node.outputs[0]):
            op = Site(model, node)
            divisor = op.outputs[0].operands[-1]
            op.replace([op.where(abs(divisor) > LARGEST_DIVISOR, 0, op.again(*op.inputs))])
    for value in [*model.graph.inputs, *(v for node in model.graph for v in node.outputs)]:
        if is_float(value):
            build_on(model, value).clip(-FP16_MAX, FP16_MAX).interpose(value)
    tidy(model)
    return model


def _make_base(model: ir.Model, samples: Sequence[Values]) -> dict[str, Array]:
    """Make what the inputs hold while another is probed. 1 is a valid index and an open mask."""
    base = {}
    for value in model.graph.inputs:
        name, shape = get_name(value), get_shape(value) or ()
        plain = _make_pattern(shape) if is_float(value) else np.ones(shape)
        base[name] = fit_input(samples[0][name] if samples else plain, value)
    return base


def _make_pattern(shape: tuple[int, ...]) -> Array:
    """Make a fixed pattern of numbers above 0, up to 1."""
    pattern = 1 - np.random.default_rng(0).random(shape)
    return np.asarray(pattern / np.max(pattern, initial=1e-9))


def _bisect(is_safe: Callable[[float], bool], low: float, high: float) -> float | None:
    """Find the largest safe number between two; None if even `low` is not."""
    if is_safe(high):
        return high
    if not is_safe(low):
        return None
    while high - low > _RESOLUTION:
        middle = (low + high) / 2
        low, high = (middle, high) if is_safe(middle) else (low, middle)
    return low


class _Prober:
    """Searches for the sizes of inputs at which an exact and a saturating session part."""

    def __init__(self, exact: CpuSession, saturating: CpuSession, base: dict[str, Array]) -> None:
        self._exact, self._saturating, self._base = exact, saturating, base

    def _is_safe(self, changed: Values) -> bool:
        with np.errstate(over="ignore"):
            fitted = {n: np.asarray(a, self._base[n].dtype) for n, a in changed.items()}
        inputs = self._base | fitted
        pairs = zip(self._exact(inputs).values(), self._saturating(inputs).values(), strict=True)
        # A huge negative number is a mask, for which fp16's lowest does as well.
        return all(
            measure_sqnr(np.where(a < np.float32(-1e30), b, a), b) >= _UNCHANGED_DB
            for a, b in pairs
            if a.dtype.kind in "biuf" and a.size
        )

    def probe_all(self, names: Sequence[str]) -> dict[str, Interval]:
        sizes = dict.fromkeys(names, (_HIGHEST, _HIGHEST))
        if len(names) <= _MAX_PROBED_ALONE:
            sizes = {name: (self._probe(name, -1), self._probe(name, 1)) for name in names}
        return {
            name: (-math.inf if low > -math.inf and self._is_mask(name) else low, high)
            for name, (low, high) in self._shrink_together(sizes).items()
        }

    def _is_mask(self, name: str) -> bool:
        """Whether the lowest float does no harm among zeros, in even places or in odd ones."""
        shape = self._base[name].shape
        is_odd = np.arange(math.prod(shape)).reshape(shape) % 2 == 1
        lowest = np.finfo(self._base[name].dtype).min
        probes = [{name: np.where(at, lowest, 0).astype(lowest.dtype)} for at in (is_odd, ~is_odd)]
        outputs = (array for probe in probes for array in self._exact(self._base | probe).values())
        is_absorbed = all(
            np.abs(a).max(initial=0) <= FP16_MAX for a in outputs if a.dtype.kind == "f"
        )
        return is_absorbed and all(map(self._is_safe, probes))

    def _probe(self, name: str, sign: int) -> float:
        """Find the largest safe size of one input, on one side of zero."""
        pattern = sign * _make_pattern(self._base[name].shape)

        def is_safe(size: float) -> bool:
            return self._is_safe({name: pattern * 2**size})

        # Small inputs can overflow too, as divisors, so the search starts from the ordinary size.
        found = _bisect(is_safe, 0, _HIGHEST)
        found = _bisect(is_safe, _LOWEST, 0) if found is None else found
        return _HIGHEST if found is None else found

    def _shrink_together(self, sizes: Mapping[str, tuple[float, float]]) -> dict[str, Interval]:
        """Narrow ranges that are safe alone until they are together, as in a product."""
        highest = max(map(max, sizes.values()))
        caps = dict.fromkeys(sizes, min(highest, 0))

        def apply(caps: Mapping[str, float]) -> dict[str, Interval]:
            return {
                name: (-(2 ** min(below, caps[name])), 2 ** min(above, caps[name]))
                for name, (below, above) in sizes.items()
            }

        def lift(names: Sequence[str]) -> None:
            def is_safe(cap: float) -> bool:
                return self._are_safe(apply(caps | dict.fromkeys(names, cap)))

            found = _bisect(is_safe, caps[names[0]], highest)
            caps.update(dict.fromkeys(names, highest if found is None else found))

        lift(list(sizes))
        # An input that had no part in the overflow can go further.
        for name in sizes if 1 < len(sizes) <= _MAX_PROBED_ALONE else ():
            lift([name])
        return {
            n: (_round_limit(low), _round_limit(high)) for n, (low, high) in apply(caps).items()
        }

    def _are_safe(self, ranges: Mapping[str, Interval]) -> bool:
        patterns = {name: _make_pattern(self._base[name].shape) for name in ranges}
        signed = {name: low + (high - low) * patterns[name] for name, (low, high) in ranges.items()}
        positive = {name: high * patterns[name] for name, (_, high) in ranges.items()}
        return self._is_safe(signed) and self._is_safe(positive)


def _round_limit(limit: float) -> float:
    """Round to three digits, towards zero."""
    if abs(limit) >= 2**_HIGHEST:
        return math.copysign(math.inf, limit)
    return float(decimal.Context(3, decimal.ROUND_DOWN).create_decimal(limit))
