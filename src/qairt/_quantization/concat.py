"""Keeps a Concat of unlike ranges accurate.

All parts of a Concat end up on one scale. Boxes up to 640 beside scores up to 1 leave the scores
less than one step of 8 bits, while every measure of the whole tensor looks fine.
"""

from collections.abc import Iterator

from qairt._core.metrics import FEWEST_LEVELS
from qairt._quantization.layers import Layer, TensorGroup
from qairt._quantization.plan import Chooser, Precision, Widths


def _find_poorest_part(
    chooser: Chooser, concat: Layer, bits: int
) -> tuple[float, TensorGroup] | None:
    """Find the part that is left with too few levels, and their number."""
    if concat.node.op_type != "Concat":
        return None
    step = float(chooser.encode_group(concat.outputs[0], bits).encoding.scale[0])
    poorest = None
    for part in concat.inputs:
        seen = chooser.observed.get(part.name)
        low, high = (
            (seen.low, seen.high) if seen else chooser.encode_group(part, bits).encoding.range
        )
        levels = (high - low) / step
        if 0 < levels < (poorest[0] if poorest else FEWEST_LEVELS):
            poorest = levels, part
    return poorest


def widen_concats(chooser: Chooser, widths: dict[Layer, Precision]) -> dict[Layer, str]:
    """Give 16 bits to such a Concat and to the layers that read it; returns the reasons."""
    reasons = {}
    for concat, precision in widths.items():
        if precision.activations == 16 or not _find_poorest_part(chooser, concat, 8):
            continue
        waiting = [(concat, "joins unlike ranges")]
        while waiting:
            layer, reason = waiting.pop()
            if layer in widths and widths[layer].activations == 8 and not chooser.is_pinned(layer):
                widths[layer], reasons[layer] = widths[layer]._replace(activations=16), reason
                if layer.node.op_type == "Concat":
                    reason = f"reads {concat.name!r}, which joins unlike ranges"
                    waiting += [(reader, reason) for reader in layer.outputs[0].readers]
    return reasons


def warn_of_concats(chooser: Chooser, widths: Widths) -> Iterator[str]:
    for concat, precision in widths.items():
        if poorest := _find_poorest_part(chooser, concat, precision.activations):
            levels, part = poorest
            yield (
                f"The Concat {concat.name!r} joins unlike ranges: at {precision.activations} bits "
                f"all values of {part.name!r} fall within {levels:.2g} steps, so they are mostly "
                "lost. Make the parts separate outputs, or scale them alike before the Concat."
            )
