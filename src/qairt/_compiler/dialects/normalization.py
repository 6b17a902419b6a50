"""The order in which the dialects of a file are rewritten.

A rule that needs a size waits for it, so these run again when a model is specialized. They also
run among the repairs, which bring the nodes of loops and functions to light.
"""

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from qairt._compiler.dialects import attention  # noqa: F401 - its rules are among FUSED.
from qairt._compiler.dialects.dynamic import DYNAMIC, restore_products
from qairt._compiler.dialects.experimental import EXPERIMENTAL
from qairt._compiler.dialects.fused import FUSED
from qairt._compiler.dialects.half import widen_float16
from qairt._compiler.dialects.opset import upgrade_opset
from qairt._compiler.dialects.qoperator import QOPERATOR, dequantize_moves
from qairt._compiler.dialects.weights import PACKED_WEIGHTS, expand_weights, rounds_activations
from qairt._core.errors import CompileError
from qairt._graph.graphs import get_op, has_open_result
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._graph.rules import OLDEST_OPSET, RuleSet
from qairt._graph.simplify import simplify

_OPERATORS = (widen_float16, EXPERIMENTAL, QOPERATOR, FUSED)
_INTEGER_WEIGHTS = (DYNAMIC, restore_products, PACKED_WEIGHTS, expand_weights)
DIALECTS = (*_OPERATORS, *_INTEGER_WEIGHTS)
RULE_SETS = tuple(step for step in DIALECTS if isinstance(step, RuleSet))

_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
# ONNX Runtime runs none that is older.
_OLDEST_RUNNABLE_OPSET = 7
# Folding may reveal the shapes of only one more layer each round.
_MAX_ROUNDS = 128


def normalize_operators(model: ir.Model, context: PassContext) -> None:
    """Rewrite the dialects whose plain form gives the same results, from as few bytes."""
    is_foreign = any(
        get_op(node) in _INTEGER_PRODUCTS or any(rules.covers(node) for rules in RULE_SETS)
        for node in model.graph
    )
    if is_foreign or model.opset_imports.get("", OLDEST_OPSET) < _OLDEST_RUNNABLE_OPSET:
        # The CPU may still run such a file. Compiling tries again, and says what is wrong.
        with contextlib.suppress(CompileError):
            upgrade_opset(model, OLDEST_OPSET, "rewritten")
    _run_until_settled(model, _OPERATORS, context)
    if rounds_activations(model):
        run_passes(model, [dequantize_moves], context)


def has_integer_weights(model: ir.Model) -> bool:
    """Whether a model is quantized dynamically, or only in its weights."""
    return not rounds_activations(model) and any(
        get_op(node) in (*_INTEGER_PRODUCTS, "DequantizeLinear")
        or DYNAMIC.covers(node)
        or PACKED_WEIGHTS.covers(node)
        for node in model.graph.all_nodes()
    )


def normalize_weights(model: ir.Model, context: PassContext) -> None:
    """Write as floats the integer weights that meet float activations."""
    _run_until_settled(model, (*_INTEGER_WEIGHTS, FUSED), context)


def _run_until_settled(model: ir.Model, passes: Sequence[Pass], context: PassContext) -> None:
    def is_needed(step: Pass) -> bool:
        if not isinstance(step, RuleSet):
            return True
        return model.opset_imports.get("", 0) >= OLDEST_OPSET and any(map(step.covers, model.graph))

    for _ in range(_MAX_ROUNDS):
        unknown = sum(map(has_open_result, model.graph))
        modified = run_passes(model, filter(is_needed, passes), context)
        if not modified and unknown == sum(map(has_open_result, model.graph)):
            return
        simplify(model)
