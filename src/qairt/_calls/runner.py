"""Runs a model's calls. Every result passes `Judges.judge` before anyone sees it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from qairt._calls.account import Account
from qairt._calls.judging import Judged, Judges, has_failed, make_error
from qairt._calls.result import ExecutionResult, make_result
from qairt._compiler.artifact import Artifact
from qairt._compiler.source import Source
from qairt._core.errors import (
    AccuracyError,
    ArgumentError,
    DeviceError,
    ExecutionError,
    WorkerLostError,
    listed,
    suggest,
)
from qairt._core.tensors import Array, GraphSpec
from qairt._runtime import steps
from qairt._runtime.dispatch import Dispatcher
from qairt._runtime.executor import Executor
from qairt._runtime.feedback import Feedback
from qairt._runtime.lanes import Lane, Step
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.options import RunOptions
from qairt._runtime.record import Latency, ProfilingData
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL


class Runner:
    """The calls of one model. A `target` of None is this machine."""

    def __init__(self, model: Source | Artifact) -> None:
        self.model = model
        self.executor = Executor(model)
        self.graphs: Mapping[str, GraphSpec] = self.executor.graphs
        self._only_graph = next(iter(self.graphs)) if len(self.graphs) == 1 else None
        self.by_shape = isinstance(model, Artifact) and model.manifest.chosen_by_shape
        self._judges = Judges(self.executor)

    def initialize(self, options: RunOptions, target: Target | None = None) -> None:
        for graph in options.engine.enable_graphs or self.graphs:
            self._require_graph(graph, "enable_graphs")
            self.load(graph, options, target)

    def load(self, graph: str | None, options: RunOptions, target: Target | None) -> Dispatcher:
        if graph is not None:
            self._require_graph(graph, "graph_names")
        return self.executor.load(graph, options, target or LOCAL)

    def close(self) -> None:
        self.executor.close()
        self._judges.clear()

    def run(
        self,
        inputs: Any,
        options: RunOptions,
        target: Target | None = None,
        graph_names: str | Sequence[str] | None = None,
    ) -> ExecutionResult:
        only = self._only_graph if graph_names is None else None
        if only is not None and options.is_plain:
            dispatcher = self.executor.load(only, options, target or LOCAL)
            if not dispatcher.form.is_several(inputs):
                # Most calls are this one, and on a small model an `Account` would show.
                return self._run_once(dispatcher, inputs, options)

        account = Account(self.model.name)
        if graph_names is None and self.by_shape and not self._has_graph_keys(inputs):
            data = self._collect(self.load(None, options, target), inputs, options, account)
        elif only is not None or isinstance(graph_names, str):
            dispatcher = self.load(only or str(graph_names), options, target)
            data = self._collect(dispatcher, inputs, options, account)
        else:
            by_graph = self._by_graph(inputs, graph_names)
            loaded = {name: self.load(name, options, target) for name in by_graph}
            data = {}
            for name, given in by_graph.items():
                try:
                    data[name] = self._collect(loaded[name], given, options, account)
                except AccuracyError as error:
                    error.result.data = data | {name: error.result.data}
                    raise
        return make_result(data, account.make_record(), account.profile)

    def _run_once(
        self, dispatcher: Dispatcher, inputs: Any, options: RunOptions
    ) -> ExecutionResult:
        checked = dispatcher.form.checked(inputs)
        graph = dispatcher.pick(checked)
        try:
            inference = graph.run(checked, options.timeout)
        except ExecutionError:
            dispatcher.form.require_agreement(checked)
            raise
        step, outputs, verdict = self._judges.judge(Step(graph, checked, inference), options)
        assert verdict is not None
        record = step.graph.record(Latency(step.inference.seconds), verdict)
        result = make_result(outputs, record, None)
        if verdict.status == "failed":
            raise make_error(step.graph, result, None)
        return result

    def _collect(
        self, dispatcher: Dispatcher, inputs: Any, options: RunOptions, account: Account
    ) -> Any:
        several, schedule = dispatcher.form.is_several(inputs), options.schedule
        if not several:
            inputs = [dispatcher.form.checked(inputs)]
        elif isinstance(inputs, list | tuple):
            # A bad item is found before anything runs.
            inputs = list(dispatcher.form.each(inputs))
        results, clock, is_list = [], steps.Clock(), several or schedule.repeats
        found = steps.run_steps(dispatcher, inputs, options, clock)
        judged = self._judges.judge_each(found, options, clock)
        for index, (step, outputs, verdict) in enumerate(judged):
            account.add(step, verdict)
            if schedule.keeps(index) or has_failed(verdict):
                results.append(outputs)
            if has_failed(verdict):
                data = results if is_list else results[0]
                result = make_result(data, account.make_record(), account.profile)
                raise make_error(step.graph, result, index if several else None)
        return results if is_list or not results else results[0]

    def stream(
        self,
        inputs: Any,
        options: RunOptions,
        targets: Sequence[Target | None] = (None,),
        graph_name: str | None = None,
        state: Mapping[str, str] | None = None,
        on_profile: Callable[[ProfilingData], None] | None = None,
    ) -> Iterator[ExecutionResult]:
        """A result for each inference, with no data where it is not kept.

        `on_profile` gets the profile of them all at the end.
        """
        graph = graph_name or self._only_graph
        if graph is None and not self.by_shape:
            raise ArgumentError(
                f"{self.model.name!r} has the graphs {listed(self.graphs)}, and `map` runs one. "
                "Name it with graph_names."
            )
        clock, feedback = steps.Clock(), None
        if len(targets) > 1:
            found = self._run_on_several(graph, inputs, options, targets, clock)
        elif state is None:
            found = steps.run_steps(self.load(graph, options, targets[0]), inputs, options, clock)
        else:
            dispatcher = self.load(graph, options, targets[0])
            feedback = steps.make_feedback(dispatcher.form, options, state)
            found = steps.run_with_state(dispatcher, inputs, options, clock, feedback)
        return self._deliver(
            self._judges.judge_each(found, options, clock), options, feedback, on_profile
        )

    def _deliver(
        self,
        found: Iterator[Judged],
        options: RunOptions,
        feedback: Feedback | None,
        on_profile: Callable[[ProfilingData], None] | None,
    ) -> Iterator[ExecutionResult]:
        whole = Account(self.model.name)
        try:
            for index, (step, outputs, verdict) in enumerate(found):
                if verdict is not None and options.profiling_level is None:
                    record, profile = (
                        step.graph.record(Latency(step.inference.seconds), verdict),
                        None,
                    )
                else:
                    whole.add(step, verdict)
                    (alone := Account(self.model.name)).add(step, verdict)
                    record, profile = alone.make_record(), alone.profile
                if has_failed(verdict):
                    raise make_error(step.graph, make_result(outputs, record, profile), index)
                if feedback is not None:
                    feedback.carry(outputs or {})
                yield make_result(
                    outputs if options.schedule.keeps(index) else None, record, profile
                )
        finally:
            if on_profile is not None and whole.profile is not None:
                on_profile(whole.profile)

    def _run_on_several(
        self,
        graph: str | None,
        inputs: Any,
        options: RunOptions,
        targets: Sequence[Target | None],
        clock: steps.Clock,
    ) -> Iterator[Step]:
        def pick_on(target: Target | None, item: Mapping[str, Array]) -> LoadedGraph:
            return self.load(graph, options, target).pick(item)

        lanes = [
            Lane(functools.partial(pick_on, target), stream, streams, (target or LOCAL).label)
            for target in targets
            for streams in [options.streams or 1]
            for stream in range(streams)
        ]
        for remaining, target in zip(range(len(targets), 0, -1), targets, strict=True):
            try:
                form = self.load(graph, options, target).form
                break
            except (DeviceError, WorkerLostError):
                # Its lane fails again, and is then reported as lost.
                if remaining == 1:
                    raise
        return steps.run_on_devices(form, lanes, inputs, options, clock)

    def _require_graph(self, name: object, given_in: str) -> None:
        if not isinstance(name, str) or name not in self.graphs:
            raise ArgumentError(
                f"{given_in} names {name!r}, which is not a graph of the model. "
                f"{suggest(name, self.graphs)}"
            )

    def _has_graph_keys(self, inputs: object) -> bool:
        tensors = {tensor.name for graph in self.graphs.values() for tensor in graph.inputs}
        keys = set(inputs) if isinstance(inputs, Mapping) else set()
        return bool((keys & self.graphs.keys()) - tensors)

    def _by_graph(self, inputs: Any, graph_names: Sequence[str] | None) -> Mapping[str, Any]:
        if graph_names is None:
            if not isinstance(inputs, Mapping) or not inputs.keys() <= self.graphs.keys():
                found = listed(inputs) if isinstance(inputs, Mapping) else "no dict"
                raise ArgumentError(
                    f"The model has the graphs {listed(self.graphs)}, so its inputs are a dict by "
                    f"graph, but it got {found}. Pass {{graph: inputs}}, or select one with "
                    "graph_names."
                )
            return inputs
        names = list(graph_names) if isinstance(graph_names, Iterable) else [graph_names]
        for name in names:
            self._require_graph(name, "graph_names")
        if not names:
            raise ArgumentError(f"graph_names is empty. Name some of {listed(self.graphs)}.")
        if not self._has_graph_keys(inputs):
            shared = list(inputs) if isinstance(inputs, Iterator) else inputs
            return dict.fromkeys(names, shared)
        for name in inputs:
            self._require_graph(name, "The dict of inputs")
        if missing := [name for name in names if name not in inputs]:
            raise ArgumentError(
                f"graph_names selects {listed(missing)}, but the inputs are only for "
                f"{listed(inputs)}. Give inputs for each selected graph."
            )
        return {name: inputs[name] for name in names}
