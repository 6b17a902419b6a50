"""Mixed precision: finds few layers to widen so that every output reaches a target.

The noise that each rounded tensor adds to the outputs is measured alone, and such noises roughly
add up. That orders the widenings by gain for each layer; real quantized graphs then decide how
many of them are needed.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._core.errors import UnsupportedError
from qairt._core.tensors import Array, Values
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.graphs import get_name
from qairt._quantization.graph_plan import plan_graph
from qairt._quantization.layers import Layer
from qairt._quantization.plan import FILE, Chooser, Precision, Widths
from qairt._quantization.probe import Probe, Rounding, measure_noise
from qairt._quantization.qdq import write_plan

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
    chooser: Chooser, base: Widths, samples: Sequence[Values], target_db: float, executor: Any
) -> tuple[Widths, dict[str, Any]]:
    """Find the widths that meet a target, or else come nearest, and report how they do."""
    model = chooser.network.model
    outputs = {
        index: get_name(value)
        for index, value in enumerate(model.graph.outputs)
        if value.dtype == ir.DataType.FLOAT
    }
    if not outputs:
        raise UnsupportedError(
            "target_sqnr_db is measured on float outputs, and this model has none. "
            "Make the scores before the final ArgMax or Cast an output too."
        )

    def run(graph: ir.Model) -> Iterator[list[Array]]:
        return ([found[name] for name in outputs.values()] for found in run_on_cpu(graph, samples))

    expected = list(run(model))

    @functools.cache
    def measure_once(precisions: tuple[Precision, ...]) -> tuple[float, str]:
        plan = plan_graph(chooser, dict(zip(base, precisions, strict=True)))
        noise = measure_noise(expected, run(write_plan(model, plan)))
        return float(-10 * np.log10(noise.max() + 1e-30)), [*outputs.values()][noise.argmax()]

    def measure(widths: Widths) -> tuple[float, str]:
        return measure_once(tuple(widths.values()))

    def meets(widths: Widths) -> bool:
        return measure(widths)[0] >= target_db

    chosen = base
    if not meets(base):
        widenings = list(_list_widenings(chooser, base))
        # Only v73 and later have 16-bit weights, so they are the last resort.
        portable = [widening for widening in widenings if not widening.has_16_bit_weights]
        widenings = portable if meets(_widen(base, portable)) else widenings
        chosen = _widen(base, widenings)
        if meets(chosen):
            few = samples[:: math.ceil(len(samples) / _PROBE_SAMPLES)]
            with contextlib.closing(Probe(model, few, list(outputs))) as probe:
                noises = probe.measure([widening.removes for widening in widenings], executor)
            steps = list(_order_by_gain(base, widenings, noises))
            chosen = steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=meets)]
        else:
            chosen = max(base, chosen, key=measure)
    reached_db, worst_output = measure(chosen)
    return chosen, {
        "sqnr_db": target_db,
        "met": meets(chosen),
        "before_db": round(measure(base)[0], 2),
        "reached_db": round(reached_db, 2),
        "worst_output": worst_output,
    }


def _list_widenings(chooser: Chooser, base: Widths) -> Iterator[_Widening]:
    free = {layer for layer in base if not chooser.is_pinned(layer)}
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
    widths: Widths, widenings: list[_Widening], noises: list[float]
) -> Iterator[Widths]:
    """Give ever wider graphs, each step removing the most noise for each layer that it changes."""
    waiting = dict(enumerate(widenings))
    while True:
        costs = {
            index: sum(widths[layer].at_least(p) != widths[layer] for layer, p in w.needs.items())
            for index, w in waiting.items()
        }
        waiting = {index: waiting[index] for index, cost in costs.items() if cost}
        if not waiting:
            return
        best = max(waiting, key=lambda index: noises[index] / costs[index])
        widths = _widen(widths, [waiting[best]])
        yield widths
