"""Judges whether a choice of widths reaches `target_sqnr_db` on data that it has not seen."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from qairt._core.errors import QairtError, UnsupportedError
from qairt._core.tensors import Array, Values
from qairt._graph.evaluation import run_on_cpu
from qairt._quantization.draft import Draft
from qairt._quantization.graph_plan import plan_graph
from qairt._quantization.holdout import Holdout, to_decibels
from qairt._quantization.plan import Widths
from qairt._quantization.probe import measure_energies
from qairt._quantization.qdq import write_plan

RunOnNpu: TypeAlias = Callable[[object, ir.Model, Sequence[Values]], Iterable[Values]]
"""Takes a key that names a trial, its graph and the samples."""

_STANDARD_ERRORS = 2


class Figure(NamedTuple):
    """The SQNR of the worst output, and the least that more data like it should give."""

    db: float
    sure_db: float
    output: str


class Target:
    """A target, and the measurements that were taken against it."""

    def __init__(self, draft: Draft, holdout: Holdout, run_on_npu: RunOnNpu, db: float) -> None:
        if not holdout.outputs:
            raise UnsupportedError(
                "target_sqnr_db is measured on float outputs, and this model has none. "
                "Make the scores before the final ArgMax or Cast an output too."
            )
        self.db, self.samples, self.outputs = db, holdout.searching, holdout.outputs
        self.why_not_on_npu: str | None = None
        self._model, self._run_on_npu = draft.model, run_on_npu
        self._expected = self._select(run_on_cpu(draft.model, self.samples))
        whole = draft.outline.chooser
        # The final ranges cover the held-out samples too, which would hide all clipping.
        unseen = (
            whole.recalibrate(holdout.restrict(draft).calibration) if holdout.held_out else whole
        )
        self._choosers = {"whole": whole, "unseen": unseen}
        self._known: dict[object, Figure] = {}

    def seems_met(self, widths: Widths) -> bool:
        """Whether it is met on the CPU, which is far quicker to tell."""
        return self._measure(widths, "unseen", on_npu=False).sure_db >= self.db

    def is_surely_met(self, widths: Widths) -> bool:
        return (
            self.seems_met(widths)
            and self._measure(widths, "unseen", on_npu=True).sure_db >= self.db
            and self.measure(widths).db >= self.db
        )

    def measure(self, widths: Widths) -> Figure:
        """Measure the model as the user would get it."""
        return self._measure(widths, "whole", on_npu=True)

    def _measure(self, widths: Widths, ranges: str, on_npu: bool) -> Figure:
        on_npu &= self.why_not_on_npu is None
        key = ranges, on_npu, tuple(widths.values())
        if key not in self._known:
            trial = write_plan(self._model, plan_graph(self._choosers[ranges], widths))
            try:
                found = self._select(
                    self._run_on_npu(key, trial, self.samples)
                    if on_npu
                    else run_on_cpu(trial, self.samples)
                )
            except QairtError as error:
                if not on_npu:
                    raise
                self.why_not_on_npu = str(error)
                return self._measure(widths, ranges, on_npu=False)
            self._known[key] = self._summarize(measure_energies(self._expected, found))
        return self._known[key]

    def _select(self, results: Iterable[Values]) -> list[list[Array]]:
        return [[np.array(found[name]) for name in self.outputs] for found in results]

    def _summarize(self, energies: Array) -> Figure:
        signal, noise = np.maximum(energies[..., 0].mean(0), 1e-30), energies[..., 1]
        ratio = noise.mean(0) / signal
        deviations = (noise - ratio * energies[..., 0]) / signal
        error = deviations.std(0) / np.sqrt(max(len(noise) - 1, 1))
        worst, sure = to_decibels(ratio).min(), to_decibels(ratio + _STANDARD_ERRORS * error).min()
        return Figure(float(worst), float(sure), self.outputs[ratio.argmax()])
