"""Copies the nodes of a function, a branch or a loop body into a site."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from qairt._core import operator_traits as traits
from qairt._graph.builder import Tensor
from qairt._graph.graphs import get_constant, get_name, get_op, get_shape
from qairt._graph.site import Site

# What a loop does with its counter to decide whether it goes on.
_ON_COUNTERS = traits.COMPARISONS | traits.LOGICAL | {"Add", "Cast"}


def inline(
    site: Site,
    body: ir.Graph | ir.Function,
    arguments: Sequence[Tensor | None],
    attributes: Mapping[str, ir.Attr] | None = None,
) -> list[Tensor | None]:
    """Copy a body, and give its outputs. `attributes` fills in a function's references."""
    padded = [*arguments, *[None] * len(body.inputs)]
    copies: dict[ir.Value, Tensor | None] = dict(zip(body.inputs, padded, strict=False))
    own_graph = body.graph if isinstance(body, ir.Function) else body

    def get_copy(value: ir.Value | None) -> Tensor | None:
        if value is None:
            return None
        if value not in copies:
            contents = get_constant(value) if value.graph is own_graph else None
            copies[value] = Tensor(site, value) if contents is None else site.constant(contents)
        return copies[value]

    for node in body:
        fields = _resolve_attributes(node, attributes or {})
        if get_op(node) == "Constant":
            (only,) = ir.node("Constant", [], fields).outputs
            contents = get_constant(only)
            assert contents is not None
            copies[node.outputs[0]] = site.constant(contents)
            continue
        inputs = [get_copy(value) for value in node.inputs]
        if get_op(node) == "Identity":
            copies[node.outputs[0]] = inputs[0]
            continue
        for name, field in fields.items():
            if field.type == ir.AttributeType.GRAPH:
                fields[name] = ir.AttrGraph(name, _copy_subgraph(field.as_graph(), copies))
        outputs = site.add(node.op_type, inputs, fields, len(node.outputs), node.domain)
        if get_op(node) in _ON_COUNTERS:
            outputs = _evaluate(site, site.nodes[-1]) or outputs
        copies.update(zip(node.outputs, outputs, strict=True))
    return [get_copy(value) for value in body.outputs]


def _evaluate(site: Site, node: ir.Node) -> list[Tensor] | None:
    """Compute the node's result, if its inputs are constant scalars."""
    if any(get_shape(value) not in ((), (1,)) for value in node.inputs):
        return None
    feed = {get_name(value): get_constant(value) for value in node.inputs if value is not None}
    if any(contents is None for contents in feed.values()):
        return None
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": site.opset})
    return [site.constant(np.asarray(result)) for result in evaluator.run(None, feed)]


def _resolve_attributes(node: ir.Node, attributes: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    fields = {}
    for name, field in node.attributes.items():
        given = attributes.get(field.ref_attr_name) if field.ref_attr_name else field
        if given is not None:
            fields[name] = ir.Attr(name, given.type, given.value)
    return fields


def _copy_subgraph(graph: ir.Graph, copies: Mapping[ir.Value, Tensor | None]) -> ir.Graph:
    """Make a copy of an inner graph that reads the copies of the values around it."""
    clone = graph.clone(allow_outer_scope_values=True)
    for node in clone.all_nodes():
        for index, value in enumerate(node.inputs):
            if value is not None and (copy := copies.get(value)) is not None:
                node.replace_input_with(index, copy.value)
    return clone
