"""Keeps a node from the QNN provider, which has no option for that."""

import numpy as np
import onnx_ir as ir

from qairt._graph.builder import Builder
from qairt._graph.graphs import get_name


def pin_to_cpu(model: ir.Model, node: ir.Node) -> None:
    """Wrap the node in a Loop that runs once: the provider takes neither a Loop nor its body."""
    graph, name = model.graph, get_name(node)
    results = [value for value in node.outputs if value.uses() or value.is_graph_output()]

    step = ir.val(f"{name}/step", ir.DataType.INT64, [])
    going = ir.val(f"{name}/going", ir.DataType.BOOL, [])
    go_on = ir.node("Identity", [going], name=f"{name}/go_on")
    go_on.outputs[0].name, go_on.outputs[0].type = f"{name}/go_on.out", going.type
    inner = ir.Node(
        node.domain,
        node.op_type,
        node.inputs,
        list(node.attributes.values()),
        outputs=[
            ir.Value(name=value.name and f"{value.name}/once", type=value.type)
            for value in node.outputs
        ],
        name=f"{name}/on_cpu",
    )
    kept = [inner.outputs[node.outputs.index(value)] for value in results]
    body = ir.Graph(
        [step, going], [*go_on.outputs, *kept], nodes=[go_on, inner], name=f"{name}/body"
    )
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
