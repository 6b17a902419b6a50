"""Finds the nodes that keep a graph off the NPU, without the neighbours that fail with them."""

import bisect
import re
from collections.abc import Callable, Collection, Iterable, Sequence

import onnx_ir as ir

from qairt._compiler.legalize.reasons import explain, is_certain, is_ruled_out
from qairt._core import operator_traits as traits
from qairt._core.chips import Chip
from qairt._core.findings import Rejection
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import get_inputs, get_name, get_op
from qairt._graph.site import Obstacle
from qairt._graph.subgraphs import extract, find_followers, list_operands
from qairt._protocol.messages import LowerResult

Attempt = Callable[[ir.Model], LowerResult]
"""Gives a graph to the compiler. A crash is one more failure."""

# The provider judges convolutions and their like only after changing their layout, and then fails.
_REJECTED_LATE = re.compile(r"Node '(.*?)' OpType:(\w+) with domain:com.ms.internal.nhwc")
_COPY_SUFFIX = re.compile(r"_token_\d+$")


def _casts_doubles(node: ir.Node) -> bool:
    """Whether it casts to or from float64, at which no part of a graph can start or end."""
    tensors = (*get_inputs(node), *node.outputs)
    return get_op(node) == "Cast" and any(v.dtype == ir.DataType.DOUBLE for v in tensors)


class CulpritSearch:
    """The search in one repaired graph. Each round leaves out what the earlier ones found."""

    def __init__(self, model: ir.Model, chip: Chip, attempt: Attempt) -> None:
        self._model, self._chip, self._attempt = model, chip, attempt
        self._nodes = {get_name(node): node for node in model.graph}

    def run(
        self, refused: Iterable[Rejection], require_sound: Callable[[str], None]
    ) -> list[Rejection]:
        """Add to what the repairs `refused`. If nothing is found, the one attempt has succeeded.

        `require_sound` is told of a failure without a name, and raises if no graph would compile.
        """
        graph = self._model.graph
        found = {self._nodes[each.node]: each for each in refused if each.node in self._nodes}
        while True:
            absent = find_followers(graph, found) | found.keys()
            reply = self._attempt_without(absent)
            if not (reply.failure or reply.rejected):
                break
            if not (named := self._read_names(reply, absent)):
                require_sound(reply.failure or "")
                named = self._bisect(absent, reply)
            found |= named
        # What only lacks a shape may well run, once the shape is known.
        followers = find_followers(graph, found)
        return [each for node, each in found.items() if node not in followers or is_ruled_out(node)]

    def _attempt_without(self, absent: Collection[ir.Node]) -> LowerResult:
        if not absent:
            return self._attempt(self._model)
        graph, gone = self._model.graph, set(absent)
        # Cutting at the integers leaves the neighbours' groups of quantizers whole.
        for node in graph:
            is_edge = get_op(node) == "QuantizeLinear" or _casts_doubles(node)
            if is_edge and get_inputs(node)[0].producer() in gone:
                gone.add(node)
        for node in filter(_casts_doubles, graph):
            if (users := node.outputs[0].consumers()) and gone.issuperset(users):
                gone.add(node)
        kept = {node: list_operands(node) for node in graph if node not in gone}
        inputs = {v: None for operands in kept.values() for v in operands if v.producer() in gone}
        read = (v for node in graph if node in gone for v in list_operands(node))
        ends = (look_behind(value, {"DequantizeLinear"}) for value in (*read, *graph.outputs))
        outputs = {value: None for value in ends if value.producer() in kept}
        part = self._model.clone()
        extract(part, list(map(get_name, inputs)), list(map(get_name, outputs)))
        idle = [value for value in part.graph.inputs if not value.uses()]
        for value in idle:
            part.graph.inputs.remove(value)
        return self._attempt(part) if part.graph.inputs else LowerResult((), None)

    def _read_names(self, reply: LowerResult, absent: set[ir.Node]) -> dict[ir.Node, Rejection]:
        """Take the nodes that the provider names, but for those that a neighbour may drag along."""
        late = [
            (*found.groups(), "") for found in [_REJECTED_LATE.match(reply.failure or "")] if found
        ]
        reasons = {}
        for name, op_type, reason in (*reply.rejected, *late):
            # The provider's own Transposes could have the name of one of ours.
            original = name if op_type == "Transpose" else _COPY_SUFFIX.sub("", name)
            node = self._nodes.get(name) or self._nodes.get(original)
            if node is not None and node.op_type == op_type and node not in absent:
                reasons[node] = reason
        layers = {n: reason for n, reason in reasons.items() if get_op(n) not in traits.QUANTIZERS}
        suspects = layers or reasons
        followers = find_followers(self._model.graph, suspects)

        def is_first(node: ir.Node) -> bool:
            before = (look_behind(value, traits.QUANTIZERS) for value in get_inputs(node))
            return not any(value.producer() in suspects for value in before)

        return {
            node: explain(node, reason, self._chip)
            for node, reason in suspects.items()
            if node not in followers and (is_first(node) or is_certain(node, reason, self._chip))
        }

    def _bisect(self, absent: set[ir.Node], reply: LowerResult) -> dict[ir.Node, Rejection]:
        """Find the first node with which the graph, cut off after it, fails."""
        present = [node for node in self._model.graph if node not in absent]
        nodes: Sequence[ir.Node] = [n for n in present if get_op(n) not in traits.QUANTIZERS]
        nodes = nodes or present
        replies = {len(nodes) - 1: reply}

        def fails(last: int) -> bool:
            replies[last] = self._attempt_without(absent.union(nodes[last + 1 :]))
            return bool(replies[last].failure or replies[last].rejected)

        index = bisect.bisect_left(range(len(nodes) - 1), True, key=fails)
        node, failure = nodes[index], replies[index].failure
        if failure is None:
            return {node: explain(node, "", self._chip)}
        reason = f"the compiler fails on it ({failure.strip().splitlines()[0].rstrip('.')})"
        return {node: Rejection(get_name(node), node.op_type, reason, Obstacle.remedy)}
