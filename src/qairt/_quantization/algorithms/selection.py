"""Applies the algorithms in order. Left to choose, it keeps those that help on held-out samples."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qairt._quantization.algorithms.balancing import equalize, smooth
from qairt._quantization.algorithms.outliers import clip, leave_headroom, widen
from qairt._quantization.algorithms.rounding import fit_weights
from qairt._quantization.draft import Draft
from qairt._quantization.holdout import Holdout
from qairt._quantization.recipe import ALGORITHMS

_Algorithm = Callable[[Draft, Holdout], Draft | None]
"""It gives None for a graph or a precision that it has nothing to offer."""

_FUNCTIONS: dict[str, _Algorithm] = dict(
    zip(ALGORITHMS, (equalize, smooth, widen, clip, leave_headroom, fit_weights), strict=True)
)
_MOST_FOR_RANGES = 24
# A smaller gain on so few samples may be chance. Widening also costs time.
_LEAST_GAIN, _LEAST_GAIN_BY_WIDENING = 0.2, 3.0
# No output may pay more for the others.
_MOST_LOSS = 0.2


def improve(draft: Draft, holdout: Holdout) -> tuple[Draft, list[dict[str, Any]]]:
    """Give the better draft, and a record of each algorithm that applied."""
    asked, records = draft.recipe.algorithms, []
    is_judged = bool(holdout.held_out and holdout.outputs)
    if asked is None and not is_judged:
        return draft, []
    best, before = holdout.restrict(draft, _MOST_FOR_RANGES), None
    for name in (name for name in ALGORITHMS if asked is None or name in asked):
        if (trial := _FUNCTIONS[name](best, holdout)) is None:
            records += [] if asked is None else [{"name": name, "kept": False, "gain_db": None}]
            continue
        gain = after = None
        is_kept = asked is not None
        if is_judged:
            before = holdout.measure(best.write()) if before is None else before
            after = holdout.measure(trial.write())
            gain = round(float((after - before).mean()), 2)
            least = _LEAST_GAIN_BY_WIDENING if name == "widen" else _LEAST_GAIN
            if name == "headroom" and draft.recipe.target_sqnr_db:
                least = 0  # It is for the tensors that the search has yet to widen.
            is_kept |= gain >= least and (after - before).min() > -_MOST_LOSS
        records.append({"name": name, "kept": bool(is_kept), "gain_db": gain})
        if is_kept:
            best, before = trial, after
        # Graphs hold cycles, and the loser may have weights of its own.
        del trial
        gc.collect()
    return replace(best, samples=draft.samples, recipe=draft.recipe, measured=None), records
