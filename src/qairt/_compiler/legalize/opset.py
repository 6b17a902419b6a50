"""Brings an old model up to the opset in which repairs or the quantizer write operators."""

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from qairt._core.errors import CompileError
from qairt._graph.graphs import operator_of, tidy
from qairt._graph.passes import Pass
from qairt._graph.rules import OLDEST_OPSET
from qairt._graph.simplify import simplify
from qairt._graph.site import schema_of

# ONNX's converter skips other domains, but stops at an operator of its own that it does not know,
# and ONNX Runtime puts some there, such as LayerNormalization before opset 17.
_ASIDE = "qairt.aside"
# From opset 11 to 13, these attributes became the second input.
_NOW_INPUTS = {"ReduceSum": "axes", "Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}
# Before opset 13, these also covered every axis after their own.
_FLATTENING = frozenset({"Hardmax", "LogSoftmax", "Softmax"})


def upgrade_opset(model: ir.Model, target: int, purpose: str) -> None:
    """`purpose` completes "the oldest that can be ..."."""
    found = model.opset_imports.setdefault("", target)
    if found >= target:
        return
    if found >= 11 and target == 13 and not model.functions and all(map(_is_plain, model.graph)):
        _from_11_to_13(model.graph)
        return
    _convert(model, target)
    if model.opset_imports.setdefault("", target) < target:
        raise CompileError(
            f"The graph {model.graph.name!r} has opset {found}, and ONNX's version converter "
            f"cannot bring it to {target}, the oldest that can be {purpose}. "
            f"Export the model with opset {target} or later."
        )
    tidy(model)
    simplify(model)


def _convert(model: ir.Model, target: int) -> None:
    for node in model.graph.all_nodes():
        if node.domain == "" and schema_of(model, node) is None:
            node.domain = _ASIDE
    model.opset_imports[_ASIDE] = 1
    version_converter.convert_version(model, target, fallback=True)
    model.opset_imports.pop(_ASIDE, None)
    for node in model.graph.all_nodes():
        if node.domain == _ASIDE:
            node.domain = ""


def _is_plain(node: ir.Node) -> bool:
    """Whether the node can be brought to opset 13 without ONNX's converter, which is slow."""
    if operator_of(node) in _FLATTENING:
        shape = node.outputs[0].shape or ()
        return node.attributes.get_int("axis", 1) in (-1, len(shape) - 1)
    return operator_of(node) not in ("Dropout", "If", "Loop", "Scan")


def _from_11_to_13(graph: ir.Graph) -> None:
    for node in graph:
        if node.domain != "":
            continue
        if node.op_type in _FLATTENING:
            node.attributes["axis"] = ir.AttrInt64("axis", -1)
        elif (key := _NOW_INPUTS.get(node.op_type, "")) in node.attributes:
            name = f"{node.name}/{key}"
            tensor = ir.tensor(np.array(node.attributes.pop(key).as_ints(), np.int64), name=name)
            value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            graph.register_initializer(value)
            node.resize_inputs(2)
            node.replace_input_with(1, value)
    graph.opset_imports[""] = 13


UPGRADE_OPSET = Pass(
    "upgrade-opset", lambda model, _: upgrade_opset(model, OLDEST_OPSET, "checked for the NPU")
)
