"""Wraps an executor, so that every result is judged before anyone sees it."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qairt._accuracy.judge import Judge
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel
from qairt._core.errors import AccuracyError, ArgumentError, cite
from qairt._core.findings import Verification
from qairt._runtime import loops
from qairt._runtime.dispatch import Dispatcher
from qairt._runtime.executor import Executor
from qairt._runtime.graph_names import has_graph_keys, split_by_graph
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.record import ProfilingData
from qairt._runtime.result import Account, ExecutionResult
from qairt._runtime.state import Feedback
from qairt._targets.interface import Target

_Judged = tuple[Step, Verification | None]
"""Outputs that stayed on a device have no verdict."""


class JudgedExecutor:
    """The calls of one model. A wrong result is repaired, or else raises `AccuracyError`."""

    def __init__(self, model: AnyModel) -> None:
        self.model, self.executor = model, Executor(model)
        self._has_one_graph = len(self.executor.graphs) == 1
        self._judges: weakref.WeakKeyDictionary[LoadedGraph, Judge] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self.executor.close()
        self._judges.clear()

    def run(
        self,
        inputs: Any,
        options: RunOptions,
        target: Target,
        graph_names: str | Sequence[str] | None = None,
    ) -> ExecutionResult:
        """Run one inference, a list of them, or several graphs, and give one result."""
        if graph_names is None and self._has_one_graph and options.is_plain:
            dispatcher = self.executor.load(None, options, target)
            if not dispatcher.signature.is_several(inputs):
                # Most calls are this one, and on a small model an `Account` would show.
                step, verdict = self._judge(self.executor.run(dispatcher, inputs, options), options)
                assert verdict is not None
                result = ExecutionResult(step.outputs)
                result._record = (step.record, verdict, step.inference.seconds)
                if verdict.status == "failed":
                    raise _make_error(step, result, None)
                return result

        account, graphs = Account(self.model.name), self.executor.graphs
        by_shape = self.model.chosen_by_shape and not has_graph_keys(inputs, graphs)
        if isinstance(graph_names, str) or (
            graph_names is None and (self._has_one_graph or by_shape)
        ):
            dispatcher = self.executor.load(graph_names, options, target)
            return account.make_result(self._collect(dispatcher, inputs, options, account))
        by_graph = split_by_graph(inputs, graphs, graph_names)
        loaded = {name: self.executor.load(name, options, target) for name in by_graph}
        data: dict[str, Any] = {}
        for name, given in by_graph.items():
            try:
                data[name] = self._collect(loaded[name], given, options, account)
            except AccuracyError as error:
                error.result.data = data | {name: error.result.data}
                raise
        return account.make_result(data)

    def map(
        self,
        inputs: Any,
        options: RunOptions,
        targets: Sequence[Target],
        graph: str | None = None,
        state: Mapping[str, str] | None = None,
        on_profile: Callable[[ProfilingData], None] | None = None,
    ) -> Iterator[ExecutionResult]:
        """Give a result for each inference, with no data where it is not kept.

        `on_profile` gets the profile of them all at the end.
        """
        if graph is None and not (self._has_one_graph or self.model.chosen_by_shape):
            raise ArgumentError(
                f"{self.model.name!r} has the graphs {cite(self.executor.graphs)}, and `map` "
                "runs one. Name it with graph_names."
            )
        clock, feedback = loops.Clock(), None
        if state is None:
            steps = self.executor.map(graph, inputs, options, targets, clock)
        else:
            if isinstance(state, Mapping) and set(options.optional_outputs.values()) - {None}:
                # State that the caller leaves out is still judged.
                options = replace(options, state_outputs=tuple(state))
            feedback = Feedback(self.executor.load(graph, options, targets[0]), state, options)
            steps = feedback.run(inputs, clock)
        return self._deliver(self._judge_each(steps, options, clock), options, feedback, on_profile)

    def _collect(
        self, dispatcher: Dispatcher, inputs: Any, options: RunOptions, account: Account
    ) -> Any:
        signature, schedule = dispatcher.signature, options.schedule
        if not (several := signature.is_several(inputs)):
            inputs = [signature.check(inputs)]
        elif isinstance(inputs, list | tuple):
            # A bad item is found before anything runs.
            inputs = list(signature.check_each(inputs))
        results, clock, is_list = [], loops.Clock(), several or schedule.repeats
        steps = loops.run_steps(dispatcher, inputs, options, clock)
        for index, (step, verdict) in enumerate(self._judge_each(steps, options, clock)):
            account.add(step, verdict)
            if schedule.keeps(index) or _has_failed(verdict):
                results.append(step.outputs)
            if _has_failed(verdict):
                result = account.make_result(results if is_list else results[0])
                raise _make_error(step, result, index if several else None)
        return results if is_list or not results else results[0]

    def _deliver(
        self,
        judged: Iterator[_Judged],
        options: RunOptions,
        feedback: Feedback | None,
        on_profile: Callable[[ProfilingData], None] | None,
    ) -> Iterator[ExecutionResult]:
        whole = Account(self.model.name)
        try:
            for index, (step, verdict) in enumerate(judged):
                if verdict is not None and options.profiling_level is None:
                    result = ExecutionResult(step.outputs)
                    result._record = (step.record, verdict, step.inference.seconds)
                else:
                    whole.add(step, verdict)
                    (alone := Account(self.model.name)).add(step, verdict)
                    result = alone.make_result(step.outputs)
                if _has_failed(verdict):
                    raise _make_error(step, result, index)
                outputs = feedback.carry(step) if feedback else step.outputs
                result.data = outputs if options.schedule.keeps(index) else None
                yield result
        finally:
            if on_profile is not None and whole.profile is not None:
                on_profile(whole.profile)

    def _judge_each(
        self, steps: Iterator[Step], options: RunOptions, clock: loops.Clock
    ) -> Iterator[_Judged]:
        for step in steps:
            start = clock.read()
            judged = self._judge(step, options)
            clock.turn_back(start)
            yield judged

    def _judge(self, step: Step, options: RunOptions) -> _Judged:
        """Give the step with its verdict or, in place of a wrong one, that of a repaired graph."""
        if step.outputs is None:
            return step, None
        judge = self._judges.get(step.graph) or self._add_judge(step.graph)
        verdict = judge.settled or judge.judge(step)
        if verdict.status != "failed":
            return step, verdict
        from qairt._accuracy.repair import load_repaired, remember_repair

        for graph in load_repaired(step.graph, judge.list_samples(step.inputs)):
            again = graph.run_once(step.inputs, options.timeout)
            if (second := self._add_judge(graph).judge(again)).status == "passed":
                remember_repair(graph)
                self.executor.swap(step.graph, graph)
                reason = f"{second.reason}, after rescaling the model for this input"
                return again, Verification("passed", reason)
        return step, verdict

    def _add_judge(self, graph: LoadedGraph) -> Judge:
        return self._judges.setdefault(graph, Judge(graph))


def _has_failed(verdict: Verification | None) -> bool:
    return verdict is not None and verdict.status == "failed"


def _make_error(step: Step, result: ExecutionResult, index: int | None) -> AccuracyError:
    run, item = result.run, "" if index is None else f" for item {index} of the inputs"
    place = run.backend + (f" of {run.device}" if run.device else "")
    error = AccuracyError(
        f"The result of {step.graph.manifest.name!r} on {place}{item} cannot be trusted. "
        f"{run.verified.reason}"
    )
    error.result, error.index = result, index
    return error
