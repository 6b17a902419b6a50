"""Keeps a node from the QNN provider, which has no option for that."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qairt._graph.builder import Builder
from qairt._graph.graphs import get_name, infer_shapes, tidy


def pin_to_cpu(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    for node in nodes:
        if node.graph is model.graph:
            _wrap_in_loop(model, node)
    if nodes:
        tidy(model)
        infer_shapes(model)


def _wrap_in_loop(model: ir.Model, node: ir.Node) -> None:
    """Wrap the node in a Loop that runs once: the provider takes neither a Loop nor its body."""
    graph, name = model.graph, get_name(node)
    results = [value for value in node.outputs if value.uses() or value.is_graph_output()]

    step = ir.val(f"{name}/step", ir.DataType.INT64, [])
    going = ir.val(f"{name}/going", ir.DataType.BOOL, [])
    still_going = ir.Value(name=f"{name}/go_on.out", type=going.type)
    go_on = ir.node("Identity", [going], outputs=[still_going], name=f"{name}/go_on")
    twins = [ir.Value(name=v.name and f"{v.name}/once", type=v.type) for v in node.outputs]
    inner = ir.Node(node.domain, node.op_type, node.inputs, node.attributes, outputs=twins)
    inner.name = f"{name}/on_cpu"
    kept = [twins[node.outputs.index(value)] for value in results]
    body = ir.Graph([step, going], [still_going, *kept], nodes=[go_on, inner], name=f"{name}/body")
    builder = Builder(model, node)
    once, first = (builder.constant(number, np.int64).insert() for number in (1, 0))
    limits = [once, builder.constant(True).insert()]
    loop = ir.node("Loop", limits, {"body": body}, num_outputs=len(results), name=f"{name}/pinned")
    picks = []
    for index, (stacked, value) in enumerate(zip(loop.outputs, results, strict=True)):
        stacked.name, stacked.type = f"{value.name}/stacked", value.type
        picks.append(ir.node("Gather", [stacked, first], name=f"{name}/pick_{index}"))
    picked = [pick.outputs[0] for pick in picks]
    ir.convenience.replace_nodes_and_values(graph, node, [node], [loop, *picks], results, picked)
