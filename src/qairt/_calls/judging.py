"""Turns a step into the outputs that its caller gets, with a verdict, repairing where it can."""

import weakref
from collections.abc import Iterator
from typing import TypeAlias

from qairt._accuracy.judge import Judge
from qairt._calls.result import ExecutionResult
from qairt._compiler.learnt import remember_learnt_samples
from qairt._compiler.source import Source
from qairt._core.errors import AccuracyError
from qairt._core.findings import Verification
from qairt._core.tensors import Array
from qairt._runtime import steps
from qairt._runtime.executor import Executor
from qairt._runtime.lanes import Step
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.options import RunOptions

Judged: TypeAlias = tuple[Step, dict[str, Array] | None, Verification | None]
"""A step, its outputs as the caller gets them, and their verdict. Outputs that stayed on a device
have none. It is a plain tuple, since making a named one would show in the quickest calls."""


class Judges:
    """The judge of each of a model's loaded graphs."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._judges: weakref.WeakKeyDictionary[LoadedGraph, Judge] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._judges.clear()

    def judge_each(
        self, found: Iterator[Step], options: RunOptions, clock: steps.Clock
    ) -> Iterator[Judged]:
        for step in found:
            start = clock.read()
            judged = self.judge(step, options)
            clock.turn_back(start)
            yield judged

    def judge(self, step: Step, options: RunOptions) -> Judged:
        """The step with its verdict, or in place of a wrong one, that of a repaired graph."""
        judged = self._judge_as_it_is(step)
        return self._repair(judged, options) if has_failed(judged[2]) else judged

    def _repair(self, failed: Judged, options: RunOptions) -> Judged:
        from qairt._accuracy.repair import load_repaired

        step = failed[0]
        samples = self._find_judge(step.graph).list_samples(step.inputs)
        for graph in load_repaired(step.graph, samples):
            again, outputs, verdict = self._judge_as_it_is(
                steps.run_once(graph, step.inputs, options)
            )
            if verdict is not None and verdict.status == "passed":
                assert isinstance(graph.model, Source)
                remember_learnt_samples(graph.model)
                self._executor.swap(step.graph, graph)
                reason = f"{verdict.reason}, after rescaling the model for this input"
                return again, outputs, Verification("passed", reason)
        return failed

    def _judge_as_it_is(self, step: Step) -> Judged:
        graph, inputs, inference = step
        if inference.outputs is None:
            return step, None, None
        judge, outputs = self._find_judge(graph), graph.decode(inference.outputs)
        verdict = judge.settled or judge.judge(graph, inputs, inference.outputs, outputs)
        return step, outputs, verdict

    def _find_judge(self, graph: LoadedGraph) -> Judge:
        return self._judges.get(graph) or self._judges.setdefault(graph, Judge(graph))


def has_failed(verdict: Verification | None) -> bool:
    return verdict is not None and verdict.status == "failed"


def make_error(graph: LoadedGraph, result: ExecutionResult, index: int | None) -> AccuracyError:
    run, item = result.run, "" if index is None else f" for item {index} of the inputs"
    place = run.backend + (f" of {run.device}" if run.device else "")
    error = AccuracyError(
        f"The result of {graph.manifest.name!r} on {place}{item} cannot be trusted. "
        f"{run.verified.reason}"
    )
    error.result, error.index = result, index
    return error
