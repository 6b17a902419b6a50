"""Gives tensors names that survive in a DLC, which spells all but letters and digits as `_`."""

import re

import onnx_ir as ir

from qairt._graph.graphs import get_name


def _spell(name: str) -> str:
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)


def use_qnn_names(model: ir.Model) -> dict[str, str]:
    """Rename the inputs, the outputs and any tensors that would merge; return the new names."""
    graph = model.graph
    boundary = [*graph.inputs, *graph.outputs]
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    values = [value for value in dict.fromkeys([*boundary, *inner]) if value.name]
    taken = {name for value in values if _spell(name := get_name(value)) == name}
    renamed = {}
    for value in values:
        old = get_name(value)
        if (plain := _spell(old)) == old:
            continue
        new = plain
        while new in taken:
            new += "_"
        taken.add(new)
        if new != plain or value.is_graph_input() or value.is_graph_output():
            renamed[old] = value.name = new
    return renamed
