"""A profile in Chrome's trace event format, which Perfetto and chrome://tracing open.

Backends report what each node cost and not when it began. So nodes are laid end to end in the order
that they ran, and cycles are scaled to fill their inference. A slice's arguments hold the figure,
and a node that cost nothing has no slice.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from qairt._profiling.summary import GraphSummary
from qairt._profiling.text import EMULATED_NOTE, format_title, measure_steady_state
from qairt._protocol.messages import MICROSECONDS
from qairt._runtime.record import ProfilingData

_Event = dict[str, Any]
_GAP_NANOSECONDS = 2


def as_trace(data: ProfilingData, graphs: Sequence[GraphSummary]) -> dict[str, Any]:
    note = {"note": EMULATED_NOTE} if data.emulated else {}
    loading = "compile" if data.stage == "compile" else "load"
    clock = _to_nanoseconds(data.load_seconds)
    counters = {f"{e.name} [{e.unit}]": e.value for e in data.load_events if e.node is None}
    events = [
        _name("process_name", 1, format_title(data)),
        _name("thread_name", 1, loading),
        _make_slice(loading, "stage", 1, 0, clock, counters | note),
    ]
    for track, graph in enumerate(graphs, start=2):
        events.append(_name("thread_name", track, graph.name))
        runs = [("first run", graph.latency.first, [cost.first for cost in graph.nodes])]
        if steady := measure_steady_state(graph.latency):
            label = f"steady state (mean of {graph.latency.count - 1})"
            runs.append((label, steady["mean"], [cost.typical for cost in graph.nodes]))
        for label, seconds, costs in runs:
            length = _to_nanoseconds(seconds)
            events.append(_make_slice(label, "inference", track, clock, length, note))
            events += _lay_out_nodes(graph, costs, track, clock, length)
            clock += length + _GAP_NANOSECONDS
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _lay_out_nodes(
    graph: GraphSummary, costs: Sequence[float], track: int, start: int, length: int
) -> Iterator[_Event]:
    scale = length / (sum(costs) or 1)
    if graph.unit == MICROSECONDS:
        scale = min(scale, 1000)
    for node, cost in zip(graph.nodes, costs, strict=True):
        arguments = {
            str(graph.unit): cost,
            "operators": "+".join(node.op_types),
            "executed as": ", ".join(node.executed),
        }
        # Viewers round to nanoseconds, and drop a slice that then overlaps the next.
        if (span := int(cost * scale)) > _GAP_NANOSECONDS:
            yield _make_slice(
                node.label, node.kind, track, start, span - _GAP_NANOSECONDS, arguments
            )
        start += span


def _to_nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _name(kind: str, track: int, name: str) -> _Event:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}


def _make_slice(name: str, kind: str, track: int, start: int, length: int, args: _Event) -> _Event:
    times = {"ts": start / 1000, "dur": length / 1000}
    return {"name": name, "cat": kind, "ph": "X", "pid": 1, "tid": track, **times, "args": args}
