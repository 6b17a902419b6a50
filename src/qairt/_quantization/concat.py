"""Keeps a Concat of unlike ranges accurate.

All parts of a Concat end up on one scale. Boxes up to 640 beside scores up to 1 leave the scores
less than one step of 8 bits, while every measure of the whole tensor looks fine.
"""

from collections.abc import Iterator

from qairt._core.metrics import FEWEST_LEVELS
from qairt._quantization.layers import Layer, Signal
from qairt._quantization.plan import Planner, Precision, Widths


def _poorest_part(planner: Planner, concat: Layer, bits: int) -> tuple[float, Signal] | None:
    """The part that is left with too few levels, and their number."""
    if concat.node.op_type != "Concat":
        return None
    step = float(planner.of_signal(concat.outputs[0], bits).encoding.scale[0])
    poorest = None
    for part in concat.inputs:
        seen = planner.observed.get(part.name)
        low, high = (seen.low, seen.high) if seen else planner.of_signal(part, bits).encoding.range
        levels = (high - low) / step
        if 0 < levels < (poorest[0] if poorest else FEWEST_LEVELS):
            poorest = levels, part
    return poorest


def widen_concats(planner: Planner, widths: dict[Layer, Precision]) -> dict[Layer, str]:
    """Give 16 bits to such a Concat and to the layers that read it; returns the reasons."""
    reasons = {}
    for concat, precision in widths.items():
        if precision.activations == 16 or not _poorest_part(planner, concat, 8):
            continue
        waiting = [(concat, "joins unlike ranges")]
        while waiting:
            layer, reason = waiting.pop()
            if layer in widths and widths[layer].activations == 8 and not planner.is_pinned(layer):
                widths[layer], reasons[layer] = widths[layer]._replace(activations=16), reason
                readers = layer.outputs[0].readers if layer.node.op_type == "Concat" else []
                waiting += [
                    (r, f"reads {concat.name!r}, which joins unlike ranges") for r in readers
                ]
    return reasons


def concat_warnings(planner: Planner, widths: Widths) -> Iterator[str]:
    for concat, precision in widths.items():
        if poorest := _poorest_part(planner, concat, precision.activations):
            levels, part = poorest
            yield (
                f"The Concat {concat.name!r} joins unlike ranges: at {precision.activations} bits "
                f"all values of {part.name!r} fall within {levels:.2g} steps, so they are mostly "
                "lost. Make the parts separate outputs, or scale them alike before the Concat."
            )
