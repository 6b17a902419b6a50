"""Brings a float graph into the form that quantizes best."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.opset import upgrade_opset
from qairt._compiler.legalize.functions import inline_local_functions
from qairt._compiler.legalize.numeric.activations import fuse_gelus, fuse_softmaxes
from qairt._compiler.legalize.numeric.masks import clamp_masks_for_integers
from qairt._compiler.legalize.numeric.norms import fuse_norms
from qairt._compiler.legalize.operators.indexing import require_indices_in_range
from qairt._compiler.legalize.registry import run_until_settled
from qairt._core.errors import UnsupportedError
from qairt._formats.encodings import GivenEncodings
from qairt._graph.biases import find_bias, join_bias
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_name, infer_shapes
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._graph.rules import RuleSet, Site, Tensor
from qairt._graph.weights import (
    find_affine,
    find_output_axis,
    fold_batch_norms,
    get_float_constant,
    has_pinned_weights,
    set_constant,
)
from qairt._quantization.decomposition import decompose
from qairt._quantization.layers import ORIGINAL_NAME
from qairt._quantization.recipe import Recipe

# The first with 4-bit and 16-bit integers.
_OPSET = 21

_FUSIONS = (fuse_gelus, fuse_norms, fuse_softmaxes)
BEFORE_QUANTIZATION = (*_FUSIONS, clamp_masks_for_integers)


def normalize_graph(
    model: ir.Model, context: PassContext, given: GivenEncodings, recipe: Recipe
) -> dict[str, str]:
    """Fuse what has an integer kernel as a whole, and give each layer plain weights and a bias.

    Returns what became of each node that was decomposed.
    """
    ranks = [len(value.shape or ()) for value in model.graph.inputs]
    upgrade_opset(model, _OPSET, "quantized")
    if ranks != [len(value.shape or ()) for value in model.graph.inputs]:
        raise UnsupportedError(
            f"The graph {model.graph.name!r} cannot be quantized in its opset: ONNX's version "
            f"converter changes the shapes of its inputs. Export it with opset {_OPSET}."
        )
    model.ir_version = max(model.ir_version, 10)
    context.pinned = given
    run_passes(model, [require_indices_in_range], context)
    decomposed = {}
    # Without samples, nothing would give a range to the steps of a decomposition.
    if context.samples:
        run_until_settled(model, [inline_local_functions], context)
        run_passes(model, _FUSIONS, context)
        decomposed = decompose(model, context, given, recipe)
    passes = (
        *BEFORE_QUANTIZATION,
        Pass("fold-transposed-weights", _fold_transposes),
        Pass("join-biases", _join_biases),
        Pass("plain-gemm", _fold_gemm_factors),
        fold_batch_norms,
        Pass("batch-norm-as-layer", _replace_batch_norms),
        _arrange_products(context.pinned),
        Pass("subtract-by-adding", _add_negated_constants),
    )
    run_passes(model, passes, context)
    infer_shapes(model)
    return decomposed


def _fold_transposes(model: ir.Model, _: PassContext) -> bool:
    """Fold the `MatMul(x, Transpose(weight))` of exporters, which hides the weight's channels."""
    transposes = find_nodes(model, "Transpose")
    for node in transposes:
        if (weight := get_float_constant(node, 0)) is not None and node.inputs[0]:
            turned = weight.transpose(node.attributes.get_ints("perm"))
            for user, index in node.outputs[0].uses():
                if user.graph is model.graph:
                    folded = set_constant(user, index, turned, f"input_{index}")
                    folded.meta[ORIGINAL_NAME] = get_name(node.inputs[0])
    return any(not node.outputs[0].uses() for node in transposes)


def _join_biases(model: ir.Model, context: PassContext) -> bool:
    """Join a MatMul and its bias where a file has encodings for the two only as a whole."""
    pairs = [
        (product, addition)
        for product in find_nodes(model, "MatMul")
        if product.outputs[0].name not in context.pinned and (addition := find_bias(product))
        if get_name(get_inputs(product)[1]) in context.pinned
    ]
    for pair in pairs:
        join_bias(model, *pair)
    return bool(pairs)


def _fold_gemm_factors(model: ir.Model, context: PassContext) -> bool:
    """Fold a Gemm's factors and broadcast its bias: the NPU's layer takes neither."""
    modified = False
    for node in find_nodes(model, "Gemm"):
        weight, bias = get_float_constant(node, 1), get_float_constant(node, 2)
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        if weight is not None and alpha != 1 and not has_pinned_weights(node, context):
            set_constant(node, 1, weight * alpha, "weight")
            del node.attributes["alpha"]
            modified = True
        if bias is not None:
            if weight is not None and (bias.ndim < 2 or len(bias) == 1):
                bias = np.broadcast_to(bias.reshape(-1), weight.shape[find_output_axis(node) or 0])
            set_constant(node, 2, bias * beta, "bias")
            node.attributes.pop("beta", None)
            modified = True
    return modified


def _add_negated_constants(model: ir.Model, context: PassContext) -> bool:
    """Subtract by adding: the NPU's 16-bit Sub goes wrong with a constant far above the result."""
    free = [node for node in find_nodes(model, "Sub") if not has_pinned_weights(node, context)]
    for node in free:
        if (constant := get_float_constant(node, 1)) is not None:
            node.op_type = "Add"
            set_constant(node, 1, -constant, "negated")
    return any(node.op_type == "Add" for node in free)


def _replace_batch_norms(model: ir.Model, context: PassContext) -> None:
    """Write a batch norm as a layer with weights, since the NPU gets a quantized one wrong."""
    for norm in find_nodes(model, "BatchNormalization"):
        affine, data = find_affine(norm, np.float32), norm.inputs[0]
        if affine is None or not (data and data.shape and data.dtype == ir.DataType.FLOAT):
            continue
        factor, shift = affine
        norm.attributes.clear()
        norm.resize_inputs(1)
        spatial = tuple(range(2, len(data.shape)))
        if not spatial:
            norm.op_type, weight = "Gemm", np.diag(factor)
        elif norm.outputs[0].is_graph_output():
            # The compiler for v68 fails on a depthwise 1x1 convolution at the end of a graph.
            norm.op_type, weight = "Conv", np.expand_dims(np.diag(factor), spatial)
        else:
            norm.op_type, weight = "Conv", np.expand_dims(factor, (1, *spatial))
            norm.attributes.add(ir.AttrInt64("group", len(factor)))
        set_constant(norm, 1, weight, "weight")
        set_constant(norm, 2, shift, "bias")
        context.report(norm, f"computed as a {norm.op_type}")


def _arrange_products(pinned: Collection[str]) -> Pass:
    """Make a pass that gives products the form of the integer kernel: data, weights and a bias.

    It spares a node with a `pinned` tensor, as new tensors would lack encodings.
    """

    def is_free(op: Site) -> bool:
        values = [x.value for x in (*op.inputs, *op.outputs) if x]
        is_described = all(v.shape is not None and v.dtype == ir.DataType.FLOAT for v in values)
        return is_described and all(value.name not in pinned for value in values)

    rules, purpose = RuleSet("arrange-products"), "so that its constant is the weight"
    rules.rule("MatMul", f"transposed, {purpose}", when=is_free)(_swap_matmul)
    rules.rule("Gemm", f"split, {purpose} and its bias a vector", when=is_free)(_split_gemm)
    return rules


def _count_axes(x: Tensor) -> int:
    """Give the rank, which is known even where some sizes are open."""
    return len(x.value.shape or ())


def _swap_last_axes(x: Tensor) -> Tensor:
    rank = _count_axes(x)
    return x if rank < 2 else x.permute([*range(rank - 2), rank - 1, rank - 2])


def _swap_matmul(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if get_constant(a.value) is None or get_constant(b.value) is not None:
        return None
    product = _swap_last_axes(b) @ _swap_last_axes(a)
    # The product with a vector has lost one of the two axes.
    return product if 1 in map(_count_axes, (a, b)) else _swap_last_axes(product)


def _split_gemm(op: Site, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor | None:
    alpha, beta = (float(op.attribute(name, 1.0)) for name in ("alpha", "beta"))
    flip_a, flip_b = (op.attribute(name, 0) for name in ("transA", "transB"))
    weights, constant = get_constant(b.value), get_constant(a.value)
    has_plain_bias = c is None or (get_constant(c.value) is not None and _count_axes(c) == 1)
    if weights is not None and has_plain_bias:
        return None
    if weights is not None:
        product = op("Gemm", a, b * alpha, transA=flip_a, transB=flip_b)
    elif constant is not None:
        product = op("Gemm", b, a * alpha, transA=1 - flip_b, transB=1 - flip_a)
        product = _swap_last_axes(product)
    else:
        left, right = (_swap_last_axes(x) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        product = (left @ right) * alpha
    return product + c * beta if c and beta else product
