"""Parts of a graph: what lies between named tensors, and what waits on the data for its shape."""

from collections.abc import Container, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from qairt._core import operator_traits as traits
from qairt._graph.graphs import get_inputs, get_op, get_shape


def list_operands(node: ir.Node) -> list[ir.Value]:
    """List what a node reads: its inputs, and what its branches or its body take from around it."""
    found = get_inputs(node)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            body = attribute.as_graph()
            read = (*(value for inner in body for value in list_operands(inner)), *body.outputs)
            found += (value for value in read if _find_home(value) is not body)
    return found


def _find_home(value: ir.Value) -> ir.Graph | None:
    producer = value.producer()
    return producer.graph if producer else value.graph


def map_tensors(graph: ir.Graph) -> dict[str, ir.Value]:
    """Give the graph's own values by name, without those of its branches."""
    computed = (value for node in graph for value in node.outputs)
    return {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *computed) if v.name}


def extract(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Reduce a model to what computes `outputs` from `inputs`, and if need be from its own."""
    graph = model.graph
    values, own = map_tensors(graph), list(graph.inputs)
    for name in inputs:
        old = values[name]
        if old.producer() is not None:
            old.name = f"{name}/cut"
            values[name] = ir.Value(name=name, type=old.type, shape=old.shape)
            old.replace_all_uses_with(values[name], replace_graph_outputs=True)
            graph.inputs.append(values[name])
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in outputs)
    common.RemoveUnusedNodesPass()(model)
    # A node that is gone may still count as a user, through its branches.
    read = {value for node in graph for value in list_operands(node)} | set(graph.outputs)
    kept = dict.fromkeys([*(values[name] for name in inputs), *filter(read.__contains__, own)])
    graph.inputs.clear()
    graph.inputs.extend(kept)


def find_followers(graph: ir.Graph, origins: Container[ir.Node]) -> set[ir.Node]:
    """Find the nodes that read a shape which is open because one of `origins` leaves it so."""
    followers: set[ir.Node] = set()
    waiting: set[ir.Value] = set()
    sizes: set[ir.Value] = set()
    for node in graph:
        operands = list_operands(node)
        if not waiting.isdisjoint(operands):
            followers.add(node)
            is_arithmetic = all(v in sizes or v.const_value is not None for v in operands)
            if is_arithmetic or get_op(node) in traits.SHAPE_READERS:
                sizes.update(node.outputs)
                waiting.update(node.outputs)
        if node in followers or node in origins:
            waiting.update(value for value in node.outputs if get_shape(value) is None)
    return followers
