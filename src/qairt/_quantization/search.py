"""Mixed precision: finds what to widen so that every output reaches a target, in the least time.

The noise that each rounded tensor adds to the outputs is measured alone, and such noises roughly
add up. That orders the widenings by gain for the time that they cost; real quantized graphs then
decide how many of them are needed.
"""

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qairt._graph.graphs import get_name
from qairt._quantization.layers import Layer
from qairt._quantization.plan import FILE, Chooser, Precision, Widths
from qairt._quantization.probe import Probe, Rounding
from qairt._quantization.target import Target
from qairt._quantization.timing import TimeModel

_PROBE_SAMPLES = 4
_WIDE = Precision(weights=0, activations=16)
_WIDEST = Precision(weights=16, activations=16)


class _Widening(NamedTuple):
    """The precisions that layers need, for one rounding to go away."""

    removes: Rounding
    needs: dict[Layer, Precision]

    @property
    def has_16_bit_weights(self) -> bool:
        return any(precision.weights == 16 for precision in self.needs.values())


def search(
    chooser: Chooser, base: Widths, target: Target, executor: Any
) -> tuple[Widths, dict[str, Any]]:
    """Find the widths that meet a target, or else come nearest, and report how they do."""
    chosen = base if target.is_surely_met(base) else _widen_enough(chooser, base, target, executor)
    reached = target.measure(chosen)
    return chosen, {
        "sqnr_db": target.db,
        "met": reached.db >= target.db,
        "before_db": round(target.measure(base).db, 2),
        "reached_db": round(reached.db, 2),
        "worst_output": reached.output,
        "measured_on": "CPU" if target.why_not_on_npu else "HTP",
    }


def _widen_enough(chooser: Chooser, base: Widths, target: Target, executor: Any) -> Widths:
    every = list(_list_widenings(chooser, base))
    # Only v73 and later have 16-bit weights, so they are the last resort.
    portable = [widening for widening in every if not widening.has_16_bit_weights]
    clock = TimeModel(chooser.select_free(base))
    for allowed in (portable, every):
        if target.seems_met(_widen(base, allowed)):
            noises = _measure_noises(chooser, target, allowed, executor)
            steps = [base, *_order_by_gain(base, allowed, noises, clock)]
            first = bisect.bisect_left(steps, True, hi=len(steps) - 1, key=target.seems_met)
            if found := _confirm(steps[first:], target):
                return found
    # Nothing leaves a margin for other data.
    widest = [_widen(base, allowed) for allowed in (portable, every)]
    enough = (each for each in widest if target.measure(each).db >= target.db)
    return next(enough, None) or max(base, *widest, key=lambda each: target.measure(each).db)


def _measure_noises(
    chooser: Chooser, target: Target, widenings: Sequence[_Widening], executor: Any
) -> list[float]:
    model = chooser.network.model
    few = target.samples[:: math.ceil(len(target.samples) / _PROBE_SAMPLES)]
    outputs = [i for i, value in enumerate(model.graph.outputs) if value.name in target.outputs]
    with contextlib.closing(Probe(model, few, outputs)) as probe:
        return probe.measure([widening.removes for widening in widenings], executor)


def _confirm(steps: Sequence[Widths], target: Target) -> Widths | None:
    """Find the first step that the NPU agrees with. It is seldom far, and each trial compiles."""
    low = high = 0
    while not target.is_surely_met(steps[high]):
        if high == len(steps) - 1:
            return None
        low, high = high + 1, min(2 * high + 2, len(steps) - 1)
    return steps[bisect.bisect_left(steps, True, low, high, key=target.is_surely_met)]


def _list_widenings(chooser: Chooser, base: Widths) -> Iterator[_Widening]:
    free = chooser.select_free(base)
    for group in chooser.network.groups:
        needs = {
            layer: _WIDEST if layer.computed_weight in group.tensors else _WIDE
            for layer in (group.producer, *group.readers)
            if layer is not None and layer in base
        }
        needs = {layer: p for layer, p in needs.items() if base[layer].at_least(p) != base[layer]}
        if needs and free.issuperset(needs) and chooser.network.get_given(group) is None:
            yield _Widening(Rounding(group.name, chooser.encode_group(group, 8)), needs)
    for layer, precision in base.items():
        for constant in layer.constants:
            options = []
            if constant.role == "weight":
                options = [(4, Precision(8, 0)), (8, _WIDEST)]
            elif constant.role == "operand" and precision.activations == 8:
                options = [(8, _WIDE)]
            for bits, wider in options:
                changed = precision.at_least(wider)
                may_change = layer in free or changed.activations == precision.activations
                if changed != precision and may_change:
                    choice = chooser.encode_constant(layer, constant, Precision(bits, bits))
                    if choice.origin != FILE:
                        yield _Widening(Rounding(get_name(constant.value), choice), {layer: wider})


def _widen(widths: Widths, widenings: Sequence[_Widening]) -> dict[Layer, Precision]:
    result = dict(widths)
    for widening in widenings:
        for layer, precision in widening.needs.items():
            result[layer] = result[layer].at_least(precision)
    return result


def _order_by_gain(
    widths: Widths, widenings: Sequence[_Widening], noises: Sequence[float], clock: TimeModel
) -> Iterator[Widths]:
    """Give ever wider graphs, each step removing the most noise for the time that it adds."""
    waiting = dict(enumerate(widenings))
    while True:
        changes = {index: _list_changes(widths, each) for index, each in waiting.items()}
        waiting = {index: waiting[index] for index, own in changes.items() if own}
        if not waiting:
            return
        # A step that saves a conversion may cost nothing.
        costs = {index: max(clock.estimate_change(widths, changes[index]), 1) for index in waiting}
        best = max(waiting, key=lambda index: noises[index] / costs[index])
        widths = clock.close_gaps({**widths, **changes[best]}, changes[best])
        yield widths


def _list_changes(widths: Widths, widening: _Widening) -> dict[Layer, Precision]:
    wider = {layer: widths[layer].at_least(own) for layer, own in widening.needs.items()}
    return {layer: precision for layer, precision in wider.items() if precision != widths[layer]}
