"""Ties the nodes and tensors of a rewritten graph to those of the user's model.

It rests on one rule that every pass keeps: a tensor name of the source always means the source's
value. A pass that changes what a tensor holds gives it a new name and records a `TensorOrigin`.
Nodes are then traced from graph to graph (`node_tracing`), so passes need not track them.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qairt._core.node_tracing import Node, NodeOrigin, list_stems, trace
from qairt._core.operator_traits import SHAPE_READERS

__all__ = ["Node", "NodeOrigin", "SourceMap", "TensorOrigin"]


class TensorOrigin(NamedTuple):
    """source value = this tensor * `scale`, reshaped to `shape` where one is given."""

    source: str
    scale: float = 1.0
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class SourceMap:
    """The source's nodes, a rewritten graph's, and which stands for which."""

    source: tuple[Node, ...]
    """The user's nodes that compute on data, in order."""
    graph: tuple[Node, ...]
    """The nodes of the graph as it is now."""
    origins: dict[str, NodeOrigin]
    tensors: dict[str, TensorOrigin] = field(default_factory=dict)
    """Tensors that hold a source value under another name."""

    @classmethod
    def from_source(cls, nodes: Iterable[Node], inputs: Iterable[str]) -> "SourceMap":
        source = _keep_data_nodes(nodes, inputs)
        return cls(source, source, {node.name: NodeOrigin((node.name,)) for node in source})

    def find_sources(self, name: str) -> tuple[str, ...]:
        """Find the source nodes behind a node of the graph, or behind one named after it."""
        return self.find_origin(name).nodes

    def find_origin(self, name: str) -> NodeOrigin:
        known = (self.origins[stem] for stem in list_stems(name) if stem in self.origins)
        return next(known, NodeOrigin(()))

    def find_producer(self, tensor: str) -> Node | None:
        """Find the source node that computes a source tensor."""
        return next((node for node in self.source if tensor in node.outputs), None)

    def restrict(self, names: Container[str]) -> "SourceMap":
        """Make the map of a part of the graph, in which the other nodes do not count as fused."""
        origins = {name: origin for name, origin in self.origins.items() if name in names}
        behind = {name for origin in origins.values() for name in origin.nodes}
        source = tuple(node for node in self.source if node.name in behind)
        graph = tuple(node for node in self.graph if node.name in names)
        return SourceMap(source, graph, origins, self.tensors)

    def follow(
        self,
        nodes: Iterable[Node],
        inputs: Iterable[str],
        renamed: Mapping[str, TensorOrigin] | None = None,
    ) -> "SourceMap":
        """Make the map of a graph rewritten from this one. `nodes` are in topological order."""
        nodes = list(nodes)
        graph = _keep_data_nodes(nodes, inputs)
        renamed = dict(renamed or {})
        sources = {name: origin.source for name, origin in renamed.items()}
        origins = {}
        for name, (earlier, inserted) in trace(self.graph, graph, sources).items():
            parts = [self.origins[step] for step in earlier]
            computed = [part for part in parts if not part.inserted]
            names = dict.fromkeys(source for part in computed or parts for source in part.nodes)
            origins[name] = NodeOrigin(tuple(names), inserted or not computed)
        # Weights that stay quantized are expanded on every run, for the node that uses them.
        expanders = {n.outputs[0]: n.name for n in nodes if n.op_type == "DequantizeLinear"}
        for node in reversed(nodes):
            for tensor in expanders.keys() & node.inputs if node.name in origins else ():
                origins.setdefault(expanders[tensor], NodeOrigin(origins[node.name].nodes, True))
        return SourceMap(self.source, graph, origins, self.tensors | renamed)


def _keep_data_nodes(nodes: Iterable[Node], inputs: Iterable[str]) -> tuple[Node, ...]:
    live, kept = set(inputs), []
    for node in nodes:
        if node.op_type not in SHAPE_READERS and not live.isdisjoint(node.inputs):
            kept.append(node._replace(inputs=tuple(name for name in node.inputs if name in live)))
            live.update(node.outputs)
    return tuple(kept)
