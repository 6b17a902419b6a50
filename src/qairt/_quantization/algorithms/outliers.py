"""Rare values of activations: they are clipped, given 16 bits, or left room for."""

from dataclasses import replace

from qairt._quantization.calibration import count_values
from qairt._quantization.draft import Draft
from qairt._quantization.holdout import Holdout
from qairt._quantization.layers import TensorGroup
from qairt._quantization.timing import TimeModel

# Values whose mean magnitude is fewer of their 8-bit steps have under 22 dB.
_FEWEST_STEPS = 3.0
_COARSEST_SCORE = 1.0
_HEADROOM = 1.5


def _list_narrow(draft: Draft) -> list[TensorGroup]:
    """List the groups that a layer computes, and that have 8 bits and a calibrated range."""
    chooser, widths = draft.outline.chooser, draft.outline.widths
    return [
        group
        for group in draft.network.groups
        if group.producer in widths
        and chooser.find_bits(group, widths) == 8
        and chooser.encode_group(group, 8).origin == "calibration"
        and not chooser.observed[group.name].is_whole
    ]


def clip(draft: Draft, _: Holdout) -> Draft | None:
    """Give inner tensors the range with the least squared error."""
    recipe = draft.recipe
    if draft.samples is None or (recipe.is_method_given and recipe.algorithms is None):
        return None
    inner = (g for g in _list_narrow(draft) if not any(v.is_graph_output() for v in g.tensors))
    observed = {g.name: replace(draft.calibration.observed[g.name], counts=None) for g in inner}
    if not observed:
        return None
    count_values(draft.model, observed, draft.samples, {})
    by_error = replace(recipe, method="mse")
    ranges = {name: seen.choose_range(by_error, 8) for name, seen in observed.items()}
    # A range that is whole on these samples must still grow with the others.
    clipped = {n: r for n, r in ranges.items() if r != (observed[n].low, observed[n].high)}
    return replace(draft.keep_calibration(), ranges=clipped) if clipped else None


def leave_headroom(draft: Draft, _: Holdout) -> Draft | None:
    """Stretch 16-bit ranges, which have steps to spare, over what calibration may have missed."""
    recipe, widths = draft.recipe, draft.outline.widths.values()
    may_be_wide = recipe.target_sqnr_db or any(each.activations == 16 for each in widths)
    if not may_be_wide or (recipe.is_method_given and recipe.algorithms is None):
        return None
    return replace(draft.keep_calibration(), headroom=_HEADROOM)


def widen(draft: Draft, _: Holdout) -> Draft | None:
    """Give 16 bits to the layers around each tensor that 8 bits leave few steps."""
    widened, widths = {}, draft.outline.widths
    for group in _list_narrow(draft):
        seen = draft.calibration.observed[group.name]
        is_score = any(reader.node.op_type == "Softmax" for reader in group.readers)
        step = (seen.high - seen.low) / 255
        # Softmax goes by the differences of its inputs, whatever their size.
        if step > _COARSEST_SCORE if is_score else 0 < seen.measure_size() < _FEWEST_STEPS * step:
            for layer in filter(None, (group.producer, *group.readers)):
                widened[layer] = f"{group.name!r} has outliers"
    wider = {layer: widths[layer]._replace(activations=16) for layer in widened if layer in widths}
    free = draft.outline.chooser.select_free(widths)
    reasons = {
        layer.name: widened.get(layer, "it saves conversions")
        for layer, precision in TimeModel(free).close_gaps({**widths, **wider}, wider).items()
        if precision != widths[layer]
    }
    return replace(draft.keep_calibration(), widened=reasons) if reasons else None
