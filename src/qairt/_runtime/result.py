"""What a call returns, and the account of its inferences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from qairt._core.errors import ArgumentError, QairtError, UnsupportedError, suggest
from qairt._core.findings import NO_RESULT, Verification, find_least_sure
from qairt._core.tensors import Array
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.record import GraphProfile, Latency, ProfilingData, RunRecord

_Outputs: TypeAlias = dict[str, Array]
_ResultData: TypeAlias = (
    _Outputs | Sequence[_Outputs] | dict[str, _Outputs] | dict[str, Sequence[_Outputs]]
)
_Parts: TypeAlias = tuple[RunRecord, Verification, float]


class _UnknownKeyError(ArgumentError, KeyError):
    __str__ = ArgumentError.__str__


@dataclass(slots=True, eq=False, repr=False)
class ExecutionResult:
    """The outputs of a call. Index it by output name, or by graph name where `data` has graphs."""

    data: _ResultData | None = None
    """The outputs by name; a list of those for several inferences; a dict for several graphs."""
    profiling_data: ProfilingData | None = None
    """The call's measurements, if it had a profiling level."""
    # For one inference, only the parts of a record: making it would show in the quickest calls.
    _record: RunRecord | _Parts | None = field(default=None, init=False)

    @property
    def run(self) -> RunRecord:
        """Where the model ran, for how long, and whether the result was verified."""
        if self._record is None:
            raise QairtError("This result has no `run`: it was not returned by calling a model.")
        if not isinstance(self._record, RunRecord):
            shared, verdict, seconds = self._record
            self._record = _complete(shared, verdict, Latency(seconds))
        return self._record

    def _list_names(self) -> list[str]:
        if isinstance(self.data, Mapping):
            return list(self.data)
        return list(self.data[0]) if self.data else []

    def __getitem__(self, name: str) -> Any:
        data: Any = self.data
        if type(data) is dict and name in data:
            return data[name]
        if name not in (names := self._list_names()):
            raise _UnknownKeyError(f"The result has no {name!r}. {suggest(name, names)}")
        return data[name] if isinstance(data, Mapping) else [outputs[name] for outputs in data]

    def __contains__(self, name: object) -> bool:
        return name in self._list_names()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in self._list_names())

    def __repr__(self) -> str:
        return f"ExecutionResult({self._list_names()}, run={self._record and self.run})"


def _complete(shared: RunRecord, verified: Verification, latency: Latency) -> RunRecord:
    return shared._replace(unapplied=dict(shared.unapplied), verified=verified, latency=latency)


class Account:
    """The running totals of a call: its latency, its least sure verdict and its profile."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._latency = Latency()
        self._graphs: dict[LoadedGraph, GraphProfile] = {}
        self._shared: RunRecord | None = None
        self._last: RunRecord | None = None
        self._verified: Verification | None = None
        self.profile: ProfilingData | None = None

    def add(self, step: Step, verdict: Verification | None) -> None:
        """Count a step. `verdict` is None for outputs that stayed on the device."""
        if verdict is not None and verdict is not self._verified:
            self._verified = find_least_sure([self._verified or verdict, verdict])
        self._latency.add(step.inference.seconds)
        if step.record is not self._last:
            self._last, earlier = step.record, self._shared or step.record
            shares = [each.npu_share for each in (earlier, step.record)]
            self._shared = earlier._replace(
                cpu_nodes=tuple(dict.fromkeys(earlier.cpu_nodes + step.record.cpu_nodes)),
                npu_share=None if None in shares else min(share or 0 for share in shares),
            )
        if step.graph.options.profiling_level is not None:
            self._measure(step)

    def _measure(self, step: Step) -> None:
        if step.graph not in self._graphs:
            self._graphs[step.graph] = self._start_profile(step)
        self._graphs[step.graph].add(step.inference.seconds, step.inference.events)
        for _, own in step.inference.stages:
            self._measure(own)

    def make_result(self, data: Any) -> ExecutionResult:
        if self._shared is None:
            raise ArgumentError(
                f"The inputs given to {self._model!r} are empty. Give those of at least one "
                "inference."
            )
        result = ExecutionResult(data, self.profile)
        result._record = _complete(self._shared, self._verified or NO_RESULT, self._latency)
        return result

    def _start_profile(self, step: Step) -> GraphProfile:
        graph, level = step.graph, str(step.graph.options.profiling_level)
        has_stages = bool(graph.manifest.stages)
        is_by_node = graph.plan.engine.profiling_level in ("detailed", "linting")
        if is_by_node and not has_stages and not any(event.node for event in step.inference.events):
            raise UnsupportedError(
                f"{graph.record.backend} gave no figures for the nodes of "
                f"{graph.manifest.name!r}, so there is no {level!r} profile. A binary must be "
                f"compiled for it, with CompileConfig(profiling_level={level!r}); 'basic' works "
                "for any."
            )
        option, report = "optrace" if graph.options.engine.optrace else None, graph.session.report
        self.profile = self.profile or ProfilingData(
            "execute", self._model, level, option, *graph.record[:4], report.seconds, report.events
        )
        own = GraphProfile(
            graph.manifest.name, source_map=graph.executed_map, has_stages=has_stages
        )
        own.ddr_bytes = graph.manifest.cost and graph.manifest.cost.ddr_bytes
        self.profile.graphs.append(own)
        return own
