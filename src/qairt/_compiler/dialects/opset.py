"""Brings an old model up to the opset in which repairs or the quantizer write operators."""

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from qairt._core import operator_traits as traits
from qairt._core.errors import CompileError
from qairt._graph.graphs import get_op, tidy
from qairt._graph.inference import get_schema
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import OLDEST_OPSET, complete_shapes
from qairt._graph.simplify import simplify
from qairt._graph.weights import set_constant

# ONNX's converter skips other domains, but stops at an operator of its own that it does not know,
# and ONNX Runtime puts some there, such as LayerNormalization before opset 17.
_ASIDE = "qairt.aside"
# Older operators infer no shapes, which the converter needs from here on.
_FIRST_WITH_SHAPES = 6
# From opset 11 to 13, these attributes became the second input.
_NOW_INPUTS = {"ReduceSum": "axes", "Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}
# Before opset 13, these also covered every axis after their own.
_FLATTENING = frozenset({"Hardmax", "LogSoftmax", "Softmax"})


@make_pass("upgrade-opset", is_repair=False)
def upgrade_for_rules(model: ir.Model, _: PassContext) -> bool:
    return upgrade_opset(model, OLDEST_OPSET, "checked for the NPU")


def upgrade_opset(model: ir.Model, target: int, purpose: str) -> bool:
    """Upgrade a model that needs it, and say so. `purpose` ends "the oldest that can be ..."."""
    found = model.opset_imports.setdefault("", target)
    if found >= target:
        return False
    if found >= 11 and target == 13 and not model.functions and all(map(_is_plain, model.graph)):
        _upgrade_in_place(model.graph)
        return True
    if found < _FIRST_WITH_SHAPES:
        _convert(model, _FIRST_WITH_SHAPES)
    _convert(model, target)
    if model.opset_imports.setdefault("", target) < target:
        raise CompileError(
            f"The graph {model.graph.name!r} has opset {found}, and ONNX's version converter "
            f"cannot bring it to {target}, the oldest that can be {purpose}. "
            f"Export the model with opset {target} or later."
        )
    tidy(model)
    simplify(model)
    return True


def _convert(model: ir.Model, target: int) -> None:
    for node in model.graph.all_nodes():
        complete_shapes(model, node)  # The converter needs some, even behind such an operator.
        if node.domain == "" and get_schema(model, node) is None:
            node.domain = _ASIDE
    model.opset_imports[_ASIDE] = 1
    version_converter.convert_version(model, target, fallback=True)
    model.opset_imports.pop(_ASIDE, None)
    for node in model.graph.all_nodes():
        if node.domain == _ASIDE:
            node.domain = ""


def _is_plain(node: ir.Node) -> bool:
    """Whether the node can go to opset 13 without ONNX's converter, which takes 100x as long."""
    if get_op(node) in _FLATTENING:
        shape = node.outputs[0].shape or ()
        return node.attributes.get_int("axis", 1) in (-1, len(shape) - 1)
    return get_op(node) not in traits.CONTROL_FLOW | {"Dropout"}


def _upgrade_in_place(graph: ir.Graph) -> None:
    for node in graph:
        if get_op(node) in _FLATTENING:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
        elif (key := _NOW_INPUTS.get(get_op(node), "")) in node.attributes:
            set_constant(node, 1, np.array(node.attributes.pop(key).as_ints(), np.int64), key)
    graph.opset_imports[""] = 13
