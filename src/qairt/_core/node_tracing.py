"""Finds, for each node of a rewritten graph, the nodes of the earlier graph that it stands for.

Tensors that kept their names cut both graphs into matching regions. Within its region a new node
is anchored to an old one, by its name or by the value that it leads to. An old node that is no
anchor was fused, and goes to a neighbour.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from qairt._core import operator_traits as traits

# Operators that move or convert data and compute nothing, by what they change. ONNX's, ONNX
# Runtime's and QNN's names are all here.
ADAPTERS = {
    **dict.fromkeys(traits.RESHAPES, "shape"),
    **dict.fromkeys(("Transpose", "ReorderInput", "ReorderOutput"), "order"),
    **dict.fromkeys(("Cast", "CastLike", "MemcpyFromHost", "MemcpyToHost"), "type"),
    **dict.fromkeys(traits.QUANTIZERS | {"Quantize", "Dequantize", "Convert"}, "quantization"),
}
_FUSED_OPERATOR = re.compile(r"^(?:Fused|QLinear|Nhwc|Q(?=Gemm))|2d$")
_SUFFIX_START = re.compile(r"[_/:]")


class Node(NamedTuple):
    """A node by its names alone, which is all that a source map keeps of it."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class NodeOrigin(NamedTuple):
    """The source nodes that a node computes, or, if `inserted`, that it adapts data for."""

    nodes: tuple[str, ...]
    inserted: bool = False


class _Anchor(NamedTuple):
    """The old node that a new one stands for, and how that is known."""

    old: Node
    evidence: Literal["same name", "derived name", "value", "neighbour"]


def list_stems(name: str) -> Iterator[str]:
    """A name, then what it may be derived from: `conv1_token_5`, `fc/MatMulAddFusion`."""
    yield name
    for suffix in reversed(list(_SUFFIX_START.finditer(name, 1))):
        yield name[: suffix.start()]


class Graph:
    """Nodes in topological order, with their neighbours."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.named = {node.name: node for node in nodes}
        self.position = {node.name: index for index, node in enumerate(nodes)}
        self.producers = {tensor: node for node in nodes for tensor in node.outputs if tensor}
        self._consumers: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in dict.fromkeys(node.inputs):
                self._consumers[tensor].append(node)

    def after(self, node: Node) -> list[Node]:
        return [user for tensor in node.outputs for user in self._consumers.get(tensor, ())]

    def before(self, node: Node) -> list[Node]:
        return [self.producers[tensor] for tensor in node.inputs if tensor in self.producers]


class Partition:
    """Disjoint sets, each known by one of its members."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = member = self._parents.get(parent, parent)
        return member

    def join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self.find(one)] = self.find(other)


def trace(
    old: Sequence[Node], new: Sequence[Node], renamed: Mapping[str, str]
) -> dict[str, NodeOrigin]:
    """Find the origin of each new node.

    `renamed` gives, for a new tensor, the old one whose value it holds in another form.
    """
    return _Tracer(Graph(old), Graph(new), renamed).find_origins()


class _Tracer:
    """Matches the nodes of one rewritten graph with those of the earlier one."""

    def __init__(self, old: Graph, new: Graph, renamed: Mapping[str, str]) -> None:
        self.old, self.new = old, new
        self.values = {
            tensor: known
            for tensor in new.producers
            for known in (renamed.get(tensor), tensor)
            if known in old.producers and known is not None
        }
        self.regions = self._find_regions()
        self.anchors = self._find_anchors()
        # For each old node, the new nodes that compute it.
        self.hosts = self._find_hosts()

    def find_origins(self) -> dict[str, NodeOrigin]:
        self._claim_own_operators()
        self._place_fused()
        computed = defaultdict(list)
        for node in self.old.nodes:
            for host in self.hosts.get(node.name, ()):
                computed[host.name].append(node.name)
        origins = {}
        for node in self.new.nodes:
            if node.name in computed:
                origins[node.name] = NodeOrigin(tuple(computed[node.name]))
            else:
                anchor = self.anchors.get(node.name)
                origins[node.name] = NodeOrigin((anchor.old.name,) if anchor else (), True)
        return origins

    def _find_regions(self) -> Partition:
        regions = Partition()
        for side, graph, kept in (
            ("old", self.old, set(self.values.values())),
            ("new", self.new, set(self.values)),
        ):
            for node in graph.nodes:
                for tensor in node.inputs:
                    if tensor not in kept and tensor in graph.producers:
                        regions.join((side, node.name), (side, graph.producers[tensor].name))
        for tensor, known in self.values.items():
            regions.join(
                ("new", self.new.producers[tensor].name), ("old", self.old.producers[known].name)
            )
        return regions

    def _is_near(self, old: Node, new: Node) -> bool:
        return self.regions.find(("old", old.name)) == self.regions.find(("new", new.name))

    def _find_anchors(self) -> dict[str, _Anchor]:
        anchors: dict[str, _Anchor] = {}
        for node in reversed(self.new.nodes):
            if anchor := self._find_own_anchor(node):
                anchors[node.name] = anchor
            elif later := [anchors[n.name] for n in self.new.after(node) if n.name in anchors]:
                anchors[node.name] = _Anchor(later[0].old, "neighbour")
        for node in self.new.nodes:
            earlier = [anchors[n.name] for n in self.new.before(node) if n.name in anchors]
            if earlier and node.name not in anchors:
                anchors[node.name] = _Anchor(earlier[0].old, "neighbour")
        return anchors

    def _find_own_anchor(self, node: Node) -> _Anchor | None:
        # A name counts only within the region: `Add_2` may be `Add` renamed, or another node.
        for stem in list_stems(node.name):
            if (old := self.old.named.get(stem)) and self._is_near(old, node):
                return _Anchor(old, "same name" if stem == node.name else "derived name")
            if (old := self.old.producers.get(stem)) and self._is_near(old, node):
                return _Anchor(old, "value")
        for tensor in node.outputs:
            if tensor in self.values:
                return _Anchor(self.old.producers[self.values[tensor]], "value")
        # Nothing is known after it, as where a graph's outputs were renamed.
        old = self.old.named.get(node.name)
        return _Anchor(old, "same name") if old and old.op_type == node.op_type else None

    def _find_hosts(self) -> dict[str, list[Node]]:
        anchored = defaultdict(list)
        for node in self.new.nodes:
            if node.name in self.anchors:
                anchored[self.anchors[node.name].old.name].append(node)
        hosts = {
            name: self._list_computing(self.old.named[name], anchored[name]) for name in anchored
        }
        return {name: nodes for name, nodes in hosts.items() if nodes}

    def _list_computing(self, old: Node, anchored: Sequence[Node]) -> list[Node]:
        """The new nodes that do an old node's work. The others only adapt data for it."""
        evidence = {node.name: self.anchors[node.name].evidence for node in anchored}
        kept = [node for node in anchored if evidence[node.name] == "same name"]
        computing = [node for node in anchored if node.op_type not in ADAPTERS]
        if computing or kept:
            return computing + [node for node in kept if node.op_type in ADAPTERS]
        alike = [n for n in anchored if ADAPTERS[n.op_type] == ADAPTERS.get(old.op_type)]
        return alike or [
            node
            for node in anchored
            if evidence[node.name] == "derived name" and ADAPTERS[node.op_type] != "quantization"
        ]

    def _claim_own_operators(self) -> None:
        """Give a Conv that is named after the Relu at its end the Conv before that Relu too."""
        for node in self.new.nodes:
            anchor = self.anchors.get(node.name)
            if anchor is None or node.op_type in ADAPTERS:
                continue
            operator, path = _FUSED_OPERATOR.sub("", node.op_type), [anchor.old]
            while path[-1].op_type not in (operator, node.op_type):
                before = self.old.before(path[-1])
                free = [n for n in before if n.name not in self.hosts and self._is_near(n, node)]
                if not free:
                    break
                path.append(free[0])
            else:
                self.hosts |= {step.name: [node] for step in path[1:]}

    def _place_fused(self) -> None:
        """Fold padding and moves of data into what follows, and the rest into what came before."""
        forwards, backwards = self.old.nodes, self.old.nodes[::-1]
        for node in backwards:
            if node.op_type in ADAPTERS or node.op_type == "Pad":
                self._place(node, self.old.after(node), min, adapters=node.op_type != "Pad")
        for adapters in (False, True):
            for node in forwards:
                ends = [n for n in self.old.before(node) if self._is_inner(n)]
                self._place(node, ends, max, adapters)
            for node in backwards:
                self._place(node, self.old.after(node), min, adapters)
        for node in forwards:
            self._place(node, self.old.before(node), max, adapters=True)

    def _is_inner(self, node: Node) -> bool:
        """Whether a fusion can go on past this node: no other host needs its value."""
        own = self.hosts.get(node.name)
        return all(self.hosts.get(user.name, own) == own for user in self.old.after(node))

    def _place(
        self,
        node: Node,
        neighbours: Iterable[Node],
        pick: Callable[[Iterable[int]], int],
        adapters: bool,
    ) -> None:
        if node.name in self.hosts:
            return
        candidates = [
            host
            for neighbour in neighbours
            for host in self.hosts.get(neighbour.name, ())
            if self._is_near(node, host) and (adapters or host.op_type not in ADAPTERS)
        ]
        if candidates:
            position = pick(self.new.position[host.name] for host in candidates)
            self.hosts[node.name] = [self.new.nodes[position]]
