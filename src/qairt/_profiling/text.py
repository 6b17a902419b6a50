"""A profile as tables, JSON and CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from qairt._formats.profile_log import make_log, make_message
from qairt._profiling.summary import GraphSummary, NodeCost
from qairt._protocol.messages import MICROSECONDS
from qairt._runtime.record import Latency, ProfilingData, format_place

EMULATED_NOTE = (
    "Emulated: these times and cycles are this machine's, and do not predict a device's."
)
_CSV_COLUMNS = (
    "graph", "kind", "name", "operators", "unit", "first", "steady", "share", "emulated",
)  # fmt: skip
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_WIDEST_CELL = 72


def format_title(data: ProfilingData) -> str:
    place = format_place(data.backend, data.chipset, data.emulated, data.device)
    return f"{data.model}: {data.stage}, {place}, level {data.level}"


def measure_steady_state(latency: Latency) -> dict[str, float]:
    """Give statistics of the inferences after the first; none if there were none."""
    if latency.count < 2:
        return {}
    mean = (latency.total - latency.first) / (latency.count - 1)
    return {"mean": mean} | {name: latency.percentile(p) for name, p in _PERCENTILES.items()}


def as_text(data: ProfilingData, graphs: Sequence[GraphSummary], top: int | None = None) -> str:
    """Format a profile. With `top`, only that many of the costliest nodes get a row each."""
    start = f"{_name_stage(data)}: {data.load_seconds * 1e3:,.1f} ms"
    parts = ["\n".join([format_title(data), *([EMULATED_NOTE] if data.emulated else []), start])]
    if data.stage == "compile" and data.load_events:
        stages = [(e.name, e.unit, f"{e.value:,.0f}") for e in data.load_events if e.node is None]
        parts.append(_align(("Stage", "Unit", "Value"), stages))
        if any(
            e.unit == MICROSECONDS and e.value > data.load_seconds * 1e6 for e in data.load_events
        ):
            parts.append("It came from the cache: the stages are those of its first compilation.")
    if graphs:
        parts.append(_tabulate_latency(graphs))
    if any(graph.latency.count == 1 for graph in graphs):
        parts.append(
            "One inference has no steady state: set num_inferences (--runs) to measure it."
        )
    for graph in graphs:
        of_graph = f" of {graph.name}" if len(graphs) > 1 else ""
        counters = [
            (c.name, c.unit, _format_figure(c.first), _format_figure(c.steady))
            for c in graph.counters
        ]
        if counters and (top is None or not graph.nodes):
            header = (f"Counter{of_graph}", "Unit", "First", "Steady")
            parts.append(_align(header, counters))
        if graph.nodes:
            parts.append(_tabulate_nodes(graph, f"Source node{of_graph}", top))
    return "\n\n".join(parts)


def _tabulate_latency(graphs: Sequence[GraphSummary]) -> str:
    names = ("mean", *_PERCENTILES)
    rows = []
    for graph in graphs:
        latency, steady = graph.latency, measure_steady_state(graph.latency)
        figures = [f"{steady[name] * 1e3:,.3f}" if steady else "-" for name in names]
        rows.append((graph.name, f"{latency.count:,}", f"{latency.first * 1e3:,.3f}", *figures))
    header = ("Graph", "Runs", "First ms", "Steady ms: mean", *_PERCENTILES)
    return _align(header, rows, text_columns=1)


def _tabulate_nodes(graph: GraphSummary, subject: str, top: int | None) -> str:
    ranked = sorted(graph.nodes, key=lambda cost: -cost.typical)
    shown, rest = (ranked, []) if top is None else (ranked[:top], ranked[top:])

    def make_row(label: str, operators: str, costs: Sequence[NodeCost]) -> tuple[str, ...]:
        steady = None if costs[0].steady is None else sum(cost.typical for cost in costs)
        share = sum(graph.share(cost) for cost in costs)
        first = sum(cost.first for cost in costs)
        return (label, operators, _format_figure(first), _format_figure(steady), f"{share:.1%}")

    rows = [make_row(_shorten_label(cost), _join_few(cost.op_types), [cost]) for cost in shown]
    if rest:
        rows.append(make_row(f"({len(rest)} more)", "", rest))
    header = (subject, "Operators", f"First {graph.unit}", f"Steady {graph.unit}", "Share")
    return _align(header, rows)


def _shorten_label(cost: NodeCost) -> str:
    if len(cost.label) <= _WIDEST_CELL or len(cost.nodes) < 2:
        return cost.label
    return cost._replace(nodes=(cost.nodes[0], f"{len(cost.nodes) - 1} more")).label


def _join_few(op_types: Sequence[str]) -> str:
    return "+".join(op_types if len(op_types) <= 4 else [*op_types[:3], "..."])


def _format_figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def _name_stage(data: ProfilingData) -> str:
    return "Compile" if data.stage == "compile" else "Load"


def _align(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 2) -> str:
    """Format a table whose first `text_columns` hold words, and the others figures."""
    # A node's name is the model's text: it must not steer the terminal.
    lines = [[c if c.isprintable() else repr(c)[1:-1] for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    )


def as_dict(data: ProfilingData, graphs: Sequence[GraphSummary]) -> dict[str, Any]:
    """Give our figures, with the `header` and `messages` of Qualcomm's profile viewer."""
    method = "BACKEND_FINALIZE" if data.stage == "compile" else "APP_CONTEXT_CREATE"
    messages = [make_message(method, 0, data.load_seconds, data.load_events)]
    clock = data.load_seconds
    for graph in data.graphs:
        messages.append(
            make_message("BACKEND_EXECUTE", clock, graph.latency.first, graph.first_events)
        )
        clock += graph.latency.total
    facts = ("model", "stage", "level", "option", "backend", "chipset", "device", "emulated")
    return {
        **{name: getattr(data, name) for name in facts},
        f"{_name_stage(data).lower()}_seconds": data.load_seconds,
        "graphs": [_describe_graph(graph) for graph in graphs],
        **make_log(messages),
    }


def _describe_graph(graph: GraphSummary) -> dict[str, Any]:
    return {
        "name": graph.name,
        "inferences": graph.latency.count,
        "first_seconds": graph.latency.first,
        "steady_seconds": measure_steady_state(graph.latency) or None,
        "counters": [counter._asdict() for counter in graph.counters],
        "node_unit": graph.unit,
        "nodes": [
            {key: list(v) if isinstance(v, tuple) else v for key, v in cost._asdict().items()}
            | {"share": graph.share(cost)}
            for cost in graph.nodes
        ],
    }


def as_csv(data: ProfilingData, graphs: Sequence[GraphSummary]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for row in _list_csv_rows(data, graphs):
        writer.writerow([*map(_format_cell, row), str(data.emulated).lower()])
    return text.getvalue()


def _list_csv_rows(
    data: ProfilingData, graphs: Sequence[GraphSummary]
) -> Iterator[Sequence[object]]:
    load = _name_stage(data).lower()
    yield ("", load, "total", "", MICROSECONDS, data.load_seconds * 1e6, None, None)
    for event in data.load_events:
        if event.node is None:
            yield ("", load, event.name, "", event.unit, event.value, None, None)
    for graph in graphs:
        name = graph.name
        yield (name, "latency", "first", "", MICROSECONDS, graph.latency.first * 1e6, None, None)
        for statistic, seconds in measure_steady_state(graph.latency).items():
            yield (name, "latency", statistic, "", MICROSECONDS, None, seconds * 1e6, None)
        for counter in graph.counters:
            yield (name, "counter", counter.name, "", *counter[1:], None)
        for cost in graph.nodes:
            names = " + ".join(cost.nodes or cost.executed)
            figures = (cost.first, cost.steady, graph.share(cost))
            yield (name, cost.kind, names, "+".join(cost.op_types), graph.unit, *figures)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    # A spreadsheet would run a name that begins like a formula.
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return f"'{value}"
    return value
