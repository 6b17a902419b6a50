"""Keeps from the provider the nodes that it would accept and get wrong, or crash on."""

from collections.abc import Sequence

import onnx_ir as ir

from qairt._compiler.legalize.reasons import FALL_BACK, lacks_floats, obstacle_of
from qairt._graph.passes import PassContext
from qairt._graph.rules import ADDED_BY, RuleSet


def refuse_faults(model: ir.Model, context: PassContext, rule_sets: Sequence[RuleSet]) -> None:
    refused = {rejection.node for rejection in context.rejected}
    for node in model.graph:
        if node.name in refused:
            continue
        objections = (rules.objection(model, node) for rules in rule_sets)
        if obstacle := obstacle_of(node):
            context.refuse(node, *obstacle)
        elif context.chip and ADDED_BY in node.meta and lacks_floats(context.chip, node):
            context.refuse(
                node,
                f"it is right on the NPU only rewritten in floats, which {context.chip} lacks",
                "Choose a newer chip, or pass `allow_cpu_fallback=True`.",
            )
        elif objection := next(filter(None, objections), None):
            context.refuse(node, objection.reason, objection.remedy or FALL_BACK)
