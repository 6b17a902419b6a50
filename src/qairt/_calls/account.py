"""Adds up the inferences of one call."""

from qairt._accuracy.judge import find_least_sure
from qairt._core.errors import ArgumentError
from qairt._core.findings import Verification
from qairt._runtime.lanes import Step
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.record import GraphProfile, Latency, ProfilingData, RunRecord


class Account:
    def __init__(self, model: str) -> None:
        self._model = model
        self._latency = Latency()
        self._graphs: dict[LoadedGraph, GraphProfile | None] = {}
        self._verified: Verification | None = None
        self.profile: ProfilingData | None = None

    def add(self, step: Step, verdict: Verification | None) -> None:
        """`verdict` is None for outputs that stayed on the device."""
        graph, _, inference = step
        if graph not in self._graphs:
            self._graphs[graph] = self._start_profile(step)
        if verdict is not None and verdict is not self._verified:
            self._verified = find_least_sure([self._verified or verdict, verdict])
        self._latency.add(inference.seconds)
        if profile := self._graphs[graph]:
            profile.add(inference.seconds, inference.events)

    def _start_profile(self, step: Step) -> GraphProfile | None:
        graph = step.graph
        if graph.options.profiling_level is None:
            return None
        graph.require_node_events(step.inference)
        self.profile = self.profile or graph.new_profile(self._model)
        self.profile.graphs.append(GraphProfile(graph.manifest.name, source_map=graph.executed_map))
        return self.profile.graphs[-1]

    def make_record(self) -> RunRecord:
        if not self._graphs:
            raise ArgumentError(
                f"The inputs given to {self._model!r} are empty. Give those of at least one "
                "inference."
            )
        verified = self._verified or Verification("skipped", "there was no result to verify")
        records = [graph.record(self._latency, verified) for graph in self._graphs]
        cpu_nodes = dict.fromkeys(node for record in records for node in record.cpu_nodes)
        return records[0]._replace(cpu_nodes=tuple(cpu_nodes))
