"""Turns an engine's account of a load into a `LoadReport`."""

from collections.abc import Iterator
from typing import Any

from qairt._core.source_map import Node
from qairt._protocol.frames import ProtocolError
from qairt._protocol.messages import LoadResult
from qairt._targets.interface import LoadReport


def make_load_report(result: LoadResult, optimized_graph: bytes = b"") -> LoadReport:
    report = LoadReport(**result._asdict())
    report.unapplied = dict(result.unapplied)
    if optimized_graph:
        # Only a profile by node gets here, so no other load waits for this import.
        import onnx
        from google.protobuf.message import DecodeError

        try:
            report.nodes = list(_list_nodes(onnx.load_from_string(optimized_graph).graph))
        except DecodeError:
            raise ProtocolError("it sent a graph that is not ONNX") from None
    return report


def _list_nodes(graph: Any) -> Iterator[Node]:
    """List a graph's nodes. What a node's subgraphs read counts as its input."""
    for node in graph.node:
        inner = (each for attribute in node.attribute for each in _list_nodes(attribute.g))
        inputs = (*node.input, *(name for each in inner for name in each.inputs))
        yield Node(node.name, node.op_type, inputs, tuple(node.output))
