"""Reads and changes the constant weights of a layer, which keep their names where they can."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_constant, get_input, get_op, get_shape
from qairt._graph.passes import PassContext, make_pass


def set_constant(node: ir.Node, index: int, array: Array, role: str) -> ir.Value:
    """Give `node` a constant of its own, under the old one's name where nothing else uses that."""
    assert node.graph is not None
    node.resize_inputs(max(index + 1, len(node.inputs)))
    value = node.inputs[index]
    if value is None or len(value.uses()) > 1 or not value.is_initializer():
        value = ir.Value(name=f"{node.name}/{role}")
    value.const_value = tensor = ir.Tensor(np.asarray(array), name=value.name)
    value.dtype, value.shape = tensor.dtype, ir.Shape(array.shape)
    node.graph.register_initializer(value)
    node.replace_input_with(index, value)
    return value


def get_float_constant(node: ir.Node, index: int) -> Array | None:
    array = get_constant(get_input(node, index))
    return array if array is not None and array.dtype == np.float32 else None


def has_pinned_weights(node: ir.Node, context: PassContext) -> bool:
    return any(value.name in context.pinned for value in node.inputs[1:] if value is not None)


def find_output_axis(layer: ir.Node) -> int | None:
    """Find the axis of a layer's weight that has an index for each output channel, if one has."""
    match get_op(layer):
        case "Conv":
            return 0
        case "ConvTranspose" if layer.attributes.get_int("group", 1) == 1:
            return 1
        case "Gemm":
            return 0 if layer.attributes.get_int("transB", 0) else 1
    return None


def find_block_axis(layer: ir.Node) -> int | None:
    """Find the axis of a weight's inputs, if the layer is one that the NPU can run in blocks."""
    shape, get = get_shape(get_input(layer, 1)) or (), layer.attributes.get_int
    match get_op(layer):
        case "MatMul" if len(shape) == 2:
            axis = 0
        case "Gemm" if not get("transA") and layer.attributes.get_float("alpha", 1) == 1:
            axis = 1 if get("transB") else 0
        case "Conv" if shape[2:] == (1, 1) and get("group", 1) == 1:
            axis = 1
        case _:
            return None
    # The results are wrong for other numbers of inputs, and for a single output.
    return axis if shape and shape[axis] % 32 == 0 and shape[1 - axis] > 1 else None


def find_affine(norm: ir.Node, dtype: type[np.floating[Any]]) -> tuple[Array, Array] | None:
    """Find the factor and the shift that a BatchNormalization applies to each channel."""
    if get_op(norm) != "BatchNormalization" or len(norm.outputs) > 1:
        return None
    arrays = [each.astype(dtype) for each in map(get_constant, norm.inputs[1:]) if each is not None]
    if len(arrays) != 4:
        return None
    gain, shift, mean, variance = arrays
    factor = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return factor, shift - mean * factor


@make_pass("fold-batch-norm")
def fold_batch_norms(model: ir.Model, context: PassContext) -> None:
    for norm in model.graph:
        if (affine := find_affine(norm, np.float32)) is None or not (between := norm.inputs[0]):
            continue
        if (layer := between.producer()) is None or (axis := find_output_axis(layer)) is None:
            continue
        if not get_only_user(between) or layer.attributes.get_float("beta", 1.0) != 1:
            continue
        if has_pinned_weights(layer, context) or between.name in context.pinned:
            continue
        weight = get_float_constant(layer, 1)
        bias = get_float_constant(layer, 2) if any(layer.inputs[2:]) else np.zeros(1, np.float32)
        if weight is None or bias is None or bias.ndim != 1:
            continue
        factor, shift = affine
        along = [-1 if index == axis else 1 for index in range(weight.ndim)]
        set_constant(layer, 1, weight * factor.reshape(along), "weight")
        set_constant(layer, 2, bias * factor + shift, "bias")
        context.report(norm, f"folded into the weights of {layer.name!r}")
        norm.outputs[0].replace_all_uses_with(between, replace_graph_outputs=True)
        model.graph.remove(norm, safe=True)
        between.name = norm.outputs[0].name
