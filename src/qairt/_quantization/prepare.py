"""Brings a float graph into the form that quantizes best."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric import BEFORE_QUANTIZATION
from qairt._compiler.legalize.opset import upgrade_opset
from qairt._core.tensors import Array
from qairt._graph.graphs import constant_of, infer_shapes, name_of, tidy
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._quantization.products import arrange_products

# The first with 4-bit and 16-bit integers.
_OPSET = 21
ORIGINAL_NAME = "qairt.original_name"
"""The key in `Value.meta` under which a rearranged weight keeps the name it has in the source."""


def prepare(model: ir.Model, context: PassContext, pinned: Collection[str]) -> None:
    """`pinned` tensors have encodings from a file, so their values must stay what they are."""
    upgrade_opset(model, _OPSET, "quantized")
    model.ir_version = max(model.ir_version, 10)
    run_passes(model, BEFORE_QUANTIZATION, context)
    tidy(model)
    steps = [
        Pass("fold-transposed-weights", _fold_transposes),
        Pass("plain-gemm", lambda model, _: _plain_gemms(model, pinned)),
        Pass("fold-batch-norm", lambda model, context: fold_batch_norms(model, context, pinned)),
        Pass("batch-norm-as-layer", _replace_batch_norms),
        arrange_products(pinned),
        Pass("subtract-by-adding", lambda model, _: _add_negated_constants(model, pinned)),
    ]
    run_passes(model, steps, context)
    tidy(model)
    infer_shapes(model)


def _set_constant(node: ir.Node, index: int, array: Array, role: str) -> ir.Value:
    """Give `node` a constant of its own, under the old one's name where nothing else uses that."""
    assert node.graph is not None
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    value = node.inputs[index]
    if value is None or len(value.uses()) > 1 or not value.is_initializer():
        value = ir.Value(name=f"{node.name}/{role}", type=ir.TensorType(ir.DataType.FLOAT))
    value.const_value = ir.Tensor(array.astype(np.float32, copy=False), name=value.name)
    value.shape = ir.Shape(array.shape)
    node.graph.register_initializer(value)
    node.replace_input_with(index, value)
    return value


def _float_constant(node: ir.Node, index: int) -> Array | None:
    array = constant_of(node.inputs[index]) if index < len(node.inputs) else None
    return array if array is not None and array.dtype == np.float32 else None


def _is_pinned(node: ir.Node, pinned: Collection[str]) -> bool:
    return any(value.name in pinned for value in node.inputs[1:] if value is not None)


def _fold_transposes(model: ir.Model, context: PassContext) -> None:
    """Exporters leave `MatMul(x, Transpose(weight))`, which hides the weight's channels."""
    for node in model.graph:
        weight = _float_constant(node, 0) if node.op_type == "Transpose" else None
        if weight is not None and node.inputs[0] is not None:
            turned = weight.transpose(node.attributes.get_ints("perm"))
            for user, index in tuple(node.outputs[0].uses()):
                if user.graph is model.graph:
                    folded = _set_constant(user, index, turned, f"input_{index}")
                    folded.meta[ORIGINAL_NAME] = name_of(node.inputs[0])


def _plain_gemms(model: ir.Model, pinned: Collection[str]) -> None:
    """The NPU's fully connected layer has no factors, and a bias of one value for each output."""
    for node in model.graph:
        if node.op_type != "Gemm":
            continue
        weight, bias = _float_constant(node, 1), _float_constant(node, 2)
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        if weight is not None and alpha != 1 and not _is_pinned(node, pinned):
            _set_constant(node, 1, weight * alpha, "weight")
            del node.attributes["alpha"]
        if bias is not None:
            if weight is not None and (bias.ndim < 2 or len(bias) == 1):
                outputs = weight.shape[0 if node.attributes.get_int("transB", 0) else 1]
                bias = np.broadcast_to(bias.reshape(-1), outputs)
            _set_constant(node, 2, np.asarray(bias * beta), "bias")
            node.attributes.pop("beta", None)


def _add_negated_constants(model: ir.Model, pinned: Collection[str]) -> None:
    """The NPU's 16-bit Sub goes wrong with a constant far above the result; its Add does not."""
    for node in model.graph:
        constant = _float_constant(node, 1) if node.op_type == "Sub" else None
        if constant is not None and not _is_pinned(node, pinned):
            node.op_type = "Add"
            _set_constant(node, 1, np.asarray(-constant), "negated")


def _affine(norm: ir.Node) -> tuple[Array, Array] | None:
    """The factor and the shift that a BatchNormalization applies to each channel."""
    if norm.op_type != "BatchNormalization" or len(norm.outputs) > 1:
        return None
    gain, shift, mean, variance = (_float_constant(norm, index) for index in range(1, 5))
    if gain is None or shift is None or mean is None or variance is None:
        return None
    factor = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return factor, shift - mean * factor


def fold_batch_norms(model: ir.Model, context: PassContext, pinned: Collection[str]) -> None:
    for norm in model.graph:
        if (affine := _affine(norm)) is None or (between := norm.inputs[0]) is None:
            continue
        if (layer := between.producer()) is None or (axis := _output_axis(layer)) is None:
            continue
        if len(between.uses()) > 1 or between.is_graph_output():
            continue
        if _is_pinned(layer, pinned) or between.name in pinned:
            continue
        weight = _float_constant(layer, 1)
        bias = _float_constant(layer, 2) if any(layer.inputs[2:]) else np.zeros(1)
        if weight is None or bias is None or bias.ndim != 1:
            continue
        factor, shift = affine
        along = [-1 if index == axis else 1 for index in range(weight.ndim)]
        _set_constant(layer, 1, weight * factor.reshape(along), "weight")
        _set_constant(layer, 2, bias * factor + shift, "bias")
        context.report(norm, f"folded into the weights of {layer.name!r}")
        name = norm.outputs[0].name
        norm.outputs[0].replace_all_uses_with(between, replace_graph_outputs=True)
        model.graph.remove(norm, safe=True)
        between.name = name


def _replace_batch_norms(model: ir.Model, context: PassContext) -> None:
    """The NPU gets a quantized BatchNormalization wrong, so a layer with weights stands in."""
    for norm in model.graph:
        if (affine := _affine(norm)) is None or (data := norm.inputs[0]) is None or not data.shape:
            continue
        factor, shift = affine
        norm.attributes.clear()
        for index in range(1, 5):
            norm.replace_input_with(index, None)
        norm.resize_inputs(3)
        spatial = tuple(range(2, len(data.shape)))
        if not spatial:
            norm.op_type, weight = "Gemm", np.diag(factor)
        elif norm.outputs[0].is_graph_output():
            # The compiler for v68 fails on a depthwise 1x1 convolution at the end of a graph.
            norm.op_type, weight = "Conv", np.expand_dims(np.diag(factor), spatial)
        else:
            norm.op_type, weight = "Conv", np.expand_dims(factor, (1, *spatial))
            norm.attributes.add(ir.AttrInt64("group", len(factor)))
        _set_constant(norm, 1, weight, "weight")
        _set_constant(norm, 2, shift, "bias")
        context.report(norm, f"computed as a {norm.op_type}")


def _output_axis(layer: ir.Node) -> int | None:
    """The axis of the weight along which lie all of the layer's output channels."""
    if layer.op_type == "Conv":
        return 0
    if layer.op_type == "ConvTranspose" and layer.attributes.get_int("group", 1) == 1:
        return 1
    if layer.op_type == "Gemm" and layer.attributes.get_float("beta", 1.0) == 1:
        return 0 if layer.attributes.get_int("transB", 0) else 1
    return None
