"""Turns what a backend measured on the executed graph into figures for the user's own nodes."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from qairt._core.errors import UnsupportedError
from qairt._core.node_tracing import ADAPTERS, Graph, Partition
from qairt._core.source_map import Node, NodeOrigin, SourceMap
from qairt._protocol.messages import CYCLES, ProfileEvent
from qairt._runtime.record import GraphProfile, Latency, ProfilingData

_NODE_EVENT = "node"
_PRODUCTS = frozenset({"Conv2d", "Conv3d", "DepthWiseConv2d", "TransposeConv2d", "FullyConnected"})
_OP_ID = re.compile(r" OpId_\d+$")

Kind = Literal["node", "fused", "inserted", "support"]
Key = TypeVar("Key")


class NodeCost(NamedTuple):
    """The cost of a source node, of several that run as one, or of work that the source lacks.

    An "inserted" step adapts data for its `nodes`. A "support" step is off the path of the data:
    the backend's own input and output, or arithmetic on shapes.
    """

    kind: Kind
    nodes: tuple[str, ...]
    op_types: tuple[str, ...]
    executed: tuple[str, ...]
    """Its nodes in the graph that ran."""
    first: float
    steady: float | None
    """The mean of the inferences after the first."""
    details: Mapping[str, float] | None = None
    """Further figures, such as the waits that the level "linting" gives."""

    @property
    def typical(self) -> float:
        return self.first if self.steady is None else self.steady

    @property
    def label(self) -> str:
        names = " + ".join(self.nodes)
        if self.kind == "inserted":
            return f"(inserted for {names})" if names else "(inserted)"
        if self.kind == "support":
            return f"{_OP_ID.sub('', self.executed[0])} (support)"
        return f"{names} (fused)" if self.kind == "fused" else names


class Counter(NamedTuple):
    """One of the backend's figures for a whole inference."""

    name: str
    unit: str
    first: float | None
    steady: float | None


@dataclass(frozen=True)
class GraphSummary:
    """One graph's latency, counters and costs by source node."""

    name: str
    latency: Latency
    counters: tuple[Counter, ...]
    unit: str | None
    """What `nodes` are measured in."""
    nodes: tuple[NodeCost, ...]
    """In the order that they ran."""

    def share(self, cost: NodeCost) -> float:
        total = sum(node.typical for node in self.nodes)
        return cost.typical / total if total else 0.0


def summarize(data: ProfilingData) -> list[GraphSummary]:
    """Sum up each graph of a profile. Raises if it lacks what its level promises."""
    graphs = [_summarize_graph(graph) for graph in data.graphs if graph.latency.count]
    if data.stage == "execute" and not graphs:
        raise UnsupportedError(
            f"The profile of {data.model!r} holds no inference. Run the model on at least one "
            "input, and if you use `map`, take its results before asking for the report."
        )
    if data.stage == "execute" and (data.level == "detailed" or data.option == "optrace"):
        staged = {graph.name for graph in data.graphs if graph.has_stages}
        for graph in graphs:
            if not graph.nodes and graph.name not in staged:
                raise UnsupportedError(
                    f"{data.backend} gave no figures for the nodes of graph {graph.name!r}. A "
                    "context binary has them only if it was compiled for them: compile it again "
                    "with profiling_level='detailed' (or inside the Profiler), or use the level "
                    "'basic'."
                )
    return graphs


def _summarize_graph(graph: GraphProfile) -> GraphSummary:
    runs = (graph.first_events, graph.steady_events)
    first, steady = (
        _sum_by_key(((e.name, e.unit), e) for e in run if e.node is None) for run in runs
    )
    counters = [Counter(*key, first.get(key), steady.get(key)) for key in first | steady]
    per_node = [[e for e in run if e.node is not None and e.name == _NODE_EVENT] for run in runs]
    unit = next((event.unit for run in per_node for event in run), None)
    costs = [_sum_by_key((e.node or "", e) for e in run if e.unit == unit) for run in per_node]
    nodes = list(_attribute_to_source(costs[0], costs[1], graph.source_map, unit == CYCLES))
    if extra := [e for e in runs[1] or runs[0] if e.node and e.name != _NODE_EVENT]:
        for index, cost in enumerate(nodes):
            own = ((e.name, e) for e in extra if e.node in cost.executed)
            nodes[index] = cost._replace(details=_sum_by_key(own))
    return GraphSummary(graph.name, graph.latency, tuple(counters), unit, tuple(nodes))


def _sum_by_key(keyed: Iterable[tuple[Key, ProfileEvent]]) -> dict[Key, float]:
    totals: dict[Key, float] = {}
    for key, event in keyed:
        totals[key] = totals.get(key, 0) + event.value
    return totals


def _attribute_to_source(
    first: Mapping[str, float],
    steady: Mapping[str, float],
    source_map: SourceMap | None,
    on_htp: bool,
) -> Iterable[NodeCost]:
    costs = {**first, **steady}
    if source_map is None:
        # A binary without its manifest knows only its own nodes.
        for name in costs:
            mean = steady.get(name, 0) if steady else None
            yield NodeCost("node", (name,), (), (name,), first.get(name, 0), mean)
        return
    origins = {name: source_map.find_origin(name) for name in costs}
    source = {node.name: (index, node.op_type) for index, node in enumerate(source_map.source)}
    executed_ops = {node.name: node.op_type for node in source_map.graph}
    for group in _group_by_source(origins, _infer_fusions(costs, source_map) if on_htp else ()):
        origin = origins[group[0]]
        nodes = sorted({n for name in group for n in origins[name].nodes}, key=source.__getitem__)
        kind: Kind
        if origin.inserted or not nodes:
            kind = "inserted" if origin.inserted else "support"
            op_types = list(dict.fromkeys(executed_ops[n] for n in group if n in executed_ops))
        else:
            kind = "fused" if len(nodes) > 1 else "node"
            op_types = [source[name][1] for name in nodes]
        yield NodeCost(
            kind,
            tuple(nodes),
            tuple(op_types),
            tuple(group),
            sum(first.get(name, 0) for name in group),
            sum(steady.get(name, 0) for name in group) if steady else None,
        )


def _infer_fusions(
    costs: Mapping[str, float], source_map: SourceMap
) -> Iterator[tuple[Node, Node]]:
    """Infer what HTP fused as it prepared a graph: it books such a node's cycles to the next."""
    graph = Graph(source_map.graph)
    for node in graph.nodes:
        if node.op_type in ADAPTERS or node.name not in costs:
            continue
        users = graph.after(node)
        while len(users) == 1 and ADAPTERS.get(users[0].op_type) == "shape":
            users = graph.after(users[0])
        if len(users) != 1 or users[0].op_type in ADAPTERS or users[0].name not in costs:
            continue
        own, user = costs[node.name], users[0]
        # The cycles of a product and its bias are split between the two by chance.
        has_bias = node.op_type == "FullyConnected" and len(user.inputs) == 1
        is_product = node.op_type in _PRODUCTS and user.op_type.startswith("ElementWise")
        if own == 0 or (is_product and (has_bias or own < costs[user.name] / 20)):
            yield node, user


def _group_by_source(
    origins: Mapping[str, NodeOrigin], fusions: Iterable[tuple[Node, Node]]
) -> Iterable[Sequence[str]]:
    """Group the executed nodes that share a source node, so that each is counted once."""
    together = Partition()
    computing = {name: o.nodes for name, o in origins.items() if o.nodes and not o.inserted}
    for nodes in computing.values():
        for other in nodes[1:]:
            together.join(other, nodes[0])
    for node, user in fusions:
        if node.name in computing and user.name in computing:
            together.join(computing[node.name][0], computing[user.name][0])
    groups: dict[Hashable, list[str]] = {}
    for name, origin in origins.items():
        if name in computing:
            key = together.find(origin.nodes[0])
        else:
            key = origin if origin.nodes else (name,)
        groups.setdefault(key, []).append(name)
    return groups.values()
