"""Starts and ends a model at tensors that the user names."""

from collections.abc import Sequence

import onnx_ir as ir

from qairt._core.errors import ArgumentError, cite, suggest
from qairt._graph.graphs import get_name, infer_shapes
from qairt._graph.subgraphs import extract, map_tensors


def cut_model(model: ir.Model, start_at: Sequence[str], end_at: Sequence[str]) -> None:
    graph = model.graph
    infer_shapes(model)
    values = {name: v for name, v in map_tensors(graph).items() if not v.is_initializer()}
    for option, names in (("start_at", start_at), ("end_at", end_at)):
        for name in names:
            if name not in values:
                node = next((node for node in graph if node.name == name), None)
                hint = node and f"It is a node, which gives {cite(map(get_name, node.outputs))}."
                raise ArgumentError(
                    f"{option} names {name!r}, which is no tensor that the model computes. "
                    f"{hint or suggest(name, values)}"
                )
            if not isinstance(values[name].type, ir.TensorType):
                raise ArgumentError(
                    f"{option} names {name!r}, which is not known to be a tensor of one type. "
                    "Name a tensor before or after it."
                )
    for name in end_at:
        if name in start_at or values[name].is_graph_input():
            raise ArgumentError(
                f"end_at names {name!r}, which is an input, so nothing computes it. "
                "Name a tensor after it."
            )
    extract(model, start_at, end_at or list(map(get_name, graph.outputs)))
    if idle := [get_name(value) for value in graph.inputs if not value.uses()]:
        raise ArgumentError(
            f"start_at names {cite(idle)}, which the outputs {cite(map(get_name, graph.outputs))} "
            "are not computed from. Name tensors that come before them."
        )
