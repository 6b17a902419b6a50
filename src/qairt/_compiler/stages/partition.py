"""Divides a graph into few, large parts for the NPU, and parts for the host between them."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.graphs import get_inputs, get_op, is_random
from qairt._graph.subgraphs import find_followers, list_operands
from qairt._graph.work import count_elements, count_multiply_adds

# Each part for the NPU costs a round trip. Past this many, the smallest go to the host, up to that
# share of all the work.
_FEW_PARTS, _SPARE_SHARE = 2, 0.05
_IDLE = traits.REARRANGING | traits.QUANTIZERS


class Place(enum.IntEnum):
    """Where a part runs."""

    HOST = 0
    NPU = 1
    NPU_OPEN = 2
    """On the NPU, with shapes that are known only once the parts before it have run."""


@dataclass
class Part:
    """Nodes that run together, and the tensors by which they meet the other parts."""

    place: Place
    nodes: list[ir.Node] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)

    @property
    def work(self) -> int:
        elements = sum(count_elements(node.outputs[0]) for node in self.nodes)
        return count_multiply_adds(self.nodes) + elements


def partition(graph: ir.Graph, refused: Collection[ir.Node]) -> list[Part]:
    """Give the parts in the order that they run, with the `refused` nodes on the host."""
    planner = _Planner(graph, refused)
    # A compilation for each new shape pays only for layers.
    opened = (part for part in planner.arrange() if part.place is Place.NPU_OPEN)
    planner.move_to_host([part for part in opened if not any(map(planner.is_layer, part.nodes))])

    # The NPU would only round what is merely passed through it.
    planner.move_to_host([p for p in planner.arrange() if _IDLE.issuperset(map(get_op, p.nodes))])

    parts = planner.arrange()
    allowance = _SPARE_SHARE * sum(part.work for part in parts)
    excess = sum(part.place is not Place.HOST for part in parts) - _FEW_PARTS
    fixed = sorted((part for part in parts if part.place is Place.NPU), key=lambda part: part.work)
    for part in fixed[: max(excess, 0)]:
        if (allowance := allowance - part.work) >= 0:
            planner.move_to_host([part])
    return planner.connect(planner.arrange())


class _Planner:
    """A place for each node, but for the shared ones, of which each part that reads one has a copy.

    Shared are the nodes that compute on constants and shapes, that round an input of the model, or
    that give something other than a tensor.
    """

    def __init__(self, graph: ir.Graph, refused: Collection[ir.Node]) -> None:
        self._graph = graph
        self._places: dict[ir.Node, Place] = {}
        self._static = set(graph.initializers.values())
        self._roots: dict[ir.Value, list[ir.Value]] = {value: [value] for value in graph.inputs}
        """For each value, the inputs of the model and results of placed nodes that it stands on."""
        followers, given = find_followers(graph, refused), set(graph.inputs)
        barred: set[ir.Value] = set()
        for node in graph:
            operands, outputs = list_operands(node), [v for v in node.outputs if v.name]
            is_static = self._static.issuperset(operands) or get_op(node) in traits.SHAPE_READERS
            is_given = get_op(node) in traits.QUANTIZERS and operands[0] in given
            is_refused = node in refused or not barred.isdisjoint(operands)
            is_output = any(value.is_graph_output() for value in outputs)
            used = (value for value in outputs if value.uses())
            if not all(isinstance(value.type, ir.TensorType) for value in used):
                is_shared = not (is_output or is_random(node))
                barred.update(outputs if is_refused else ())
            else:
                is_shared = (is_static or is_given) and not (is_refused or is_output)
            if is_shared:
                self._roots |= dict.fromkeys(outputs, self._find_roots(node))
                self._static.update(outputs if is_static else ())
                given.update(outputs if is_given else ())
                continue
            self._roots |= {value: [value] for value in outputs}
            on_npu = Place.NPU_OPEN if node in followers else Place.NPU
            self._places[node] = Place.HOST if is_refused or is_static else on_npu

    def _find_roots(self, node: ir.Node) -> list[ir.Value]:
        roots = (root for value in list_operands(node) for root in self._roots.get(value, ()))
        return list(dict.fromkeys(roots))

    def is_layer(self, node: ir.Node) -> bool:
        """Whether the node multiplies by weights."""
        is_weighted = any(not self._roots.get(value) for value in get_inputs(node))
        return is_weighted and count_multiply_adds([node]) > 0

    def move_to_host(self, parts: Collection[Part]) -> None:
        self._places |= {node: Place.HOST for part in parts for node in part.nodes}

    def arrange(self) -> list[Part]:
        """Group the nodes, starting on whichever side gives fewer parts."""
        both = (self._arrange_from(Place.NPU), self._arrange_from(Place.HOST))
        return min(both, key=lambda parts: (sum(p.place > Place.HOST for p in parts), len(parts)))

    def _arrange_from(self, first: Place) -> list[Part]:
        """Let the places take turns, and give each node the earliest turn of its own place."""
        turns: dict[ir.Node | None, int] = {None: first}
        parts: dict[int, Part] = {}
        for node, place in self._places.items():
            turn = max((turns[root.producer()] for root in self._find_roots(node)), default=first)
            before = Place(turn % len(Place))
            # A quantizer stays with what it rounds, and light work does not split an open part.
            is_light = before is Place.NPU_OPEN and not count_multiply_adds([node])
            follows = get_op(node) in traits.QUANTIZERS or is_light
            if place is Place.HOST or not (follows and turn in parts):
                turn += (place - before) % len(Place)
            turns[node] = turn
            parts.setdefault(turn, Part(Place(turn % len(Place)))).nodes.append(node)
        return [parts[turn] for turn in sorted(parts)]

    def connect(self, parts: list[Part]) -> list[Part]:
        """Fill in the parts' inputs and outputs."""
        wanted = set(self._graph.outputs)
        for part in reversed(parts):
            own = dict.fromkeys(value for node in part.nodes for value in node.outputs)
            read = dict.fromkeys(root for node in part.nodes for root in self._find_roots(node))
            part.inputs = [value for value in read if value not in own]
            part.outputs = [value for value in own if value in wanted]
            wanted.update(part.inputs)
        constants = (value for value in self._graph.outputs if value.is_initializer())
        next((part for part in parts if part.place is Place.HOST), parts[0]).outputs += constants
        return parts
