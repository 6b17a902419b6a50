"""Folds constants and shape arithmetic, takes decided branches and drops what is left unused."""

import logging
import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from qairt._core import operator_traits as traits
from qairt._graph.graphs import get_op, get_shape, has_open_result, infer_shapes, is_random, tidy

_MAX_ROUNDS = 8
_MAX_FOLDED_ELEMENTS = 1 << 24

# It logs a warning for each node that it cannot evaluate; such nodes simply stay.
logging.getLogger("onnxscript").addHandler(logging.NullHandler())


def _should_fold(node: ir.Node) -> bool | None:
    # Folding a quantizer would turn quantized weights back into floats.
    if get_op(node) in traits.QUANTIZERS or is_random(node):
        return False
    shapes = [get_shape(value) for value in node.outputs]
    if any(shape and math.prod(shape) > _MAX_FOLDED_ELEMENTS for shape in shapes):
        return False
    # Left alone by default, but exporters compute shapes with it.
    return True if get_op(node) == "ConstantOfShape" and None not in shapes else None


def _keep_weight_names(model: ir.Model) -> None:
    """Have a transposed weight keep its name once folded, since encodings files go by it."""
    for node in model.graph:
        weight = node.inputs[0] if get_op(node) == "Transpose" else None
        if weight and weight.is_initializer() and len(weight.uses()) == 1:
            turned = node.outputs[0]
            if not turned.is_graph_output():
                name, weight.name = weight.name, f"{weight.name}/untransposed"
                turned.name = name


def simplify(model: ir.Model) -> None:
    _keep_weight_names(model)
    for _ in range(_MAX_ROUNDS):
        # A graph may compute the logarithm of zero, and then leave it unused.
        with np.errstate(all="ignore"):
            folded = optimizer.fold_constants(
                model, onnx_shape_inference=True, should_fold=_should_fold
            )
        common.RemoveUnusedNodesPass()(model)
        if not folded.modified or not any(map(has_open_result, model.graph)):
            break
        infer_shapes(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    tidy(model)
