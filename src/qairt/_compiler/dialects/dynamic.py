"""Dynamic quantization, as float operators on the weights that its integers stand for.

Its scales follow from each call's data, and the NPU needs them when it compiles. Rounding the
activations serves only the CPU's speed, so it is left out.
"""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.forms import accept, get_attributes
from qairt._compiler.dialects.qoperator import MOVING
from qairt._compiler.dialects.weights import store_floats
from qairt._core.tensors import Array
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_op, get_producer
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import RuleSet, Site, Tensor

DYNAMIC = RuleSet("drop-dynamic-quantization")

_DESCRIPTION = "computed on activations that are not rounded to 8 bits"
# For integers whose own scale has been folded into a product of scales: it brings them near 1.
_NOMINAL_SCALE = 2.0**-7


def _restore(
    op: Site, x: Tensor, scale: Tensor, zero: Tensor | None, spare_axes: int = 0
) -> Tensor:
    """Give the floats behind integers. Several scales run along the axis before `spare_axes`."""
    if (stored := get_constant(x.value)) is None or get_constant(scale.value) is None:
        return op("DequantizeLinear", x, scale, zero)
    encoding = (op.known(scale), op.known(zero) if zero else np.zeros(()))
    shape = (-1, *[1] * spare_axes)
    return store_floats(op, stored, *(a.reshape(shape) if a.ndim == 1 else a for a in encoding))


@DYNAMIC.rule("com.microsoft:DynamicQuantizeMatMul", _DESCRIPTION, when=accept())
def _quantize_and_multiply(
    op: Site, x: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    return x @ _restore(op, b, scale, zero) + (bias or 0)


@DYNAMIC.rule("com.microsoft:MatMulIntegerToFloat", _DESCRIPTION, when=accept())
def _multiply_to_float(
    op: Site, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None
) -> Tensor:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    # The optimizer may list the two scales in either order.
    if get_op(b_scale.value) == "DynamicQuantizeLinear" and _find_own_scale(b.value) is None:
        a_scale, b_scale = b_scale, a_scale
    return _restore(op, a, a_scale, a_zero) @ _restore(op, b, b_scale, b_zero) + (bias or 0)


@DYNAMIC.rule("com.microsoft:QAttention", _DESCRIPTION)
def _attention(op: Site, x: Tensor, weights: Tensor, bias: Tensor, *rest: Tensor) -> list[Tensor]:
    mask, zero, weights_zero, past = (*rest[2:], *[None] * 4)[:4]
    inputs = [_restore(op, x, rest[0], zero), _restore(op, weights, rest[1], weights_zero)]
    fields = get_attributes(op)
    return op.add("Attention", [*inputs, bias, mask, past], fields, len(op.outputs), op.node.domain)


@DYNAMIC.rule("com.microsoft:QEmbedLayerNormalization", "its integer tables are written as floats")
def _embed(op: Site, tokens: Tensor, segments: Tensor | None, *rest: Tensor | None) -> list[Tensor]:
    given = (*rest, *[None] * 16)
    groups = zip(given[:5], given[6:11], given[11:16], strict=True)
    tables = [x and scale and _restore(op, x, scale, zero) for x, scale, zero in groups]
    inputs, fields = [tokens, segments, *tables, given[5]], get_attributes(op)
    return op.add("EmbedLayerNormalization", inputs, fields, len(op.outputs), op.node.domain)


@DYNAMIC.rule("com.microsoft:DynamicQuantizeLSTM", _DESCRIPTION)
def _lstm(op: Site, x: Tensor, *rest: Tensor) -> list[Tensor]:
    def restore(weights: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        encoding = (op.known(each).reshape(weights.shape[0], -1, 1) for each in (scale, zero))
        return store_floats(op, op.known(weights).transpose(0, 2, 1), *encoding)

    inputs = [x, restore(rest[0], *rest[7:9]), restore(rest[1], *rest[9:11]), *rest[2:7]]
    return op.add("LSTM", inputs, get_attributes(op), len(op.outputs))


@make_pass(DYNAMIC.name)
def restore_products(model: ir.Model, context: PassContext) -> None:
    """Replace each product of integers, with the Cast and the Muls that give it its scales."""
    for node in find_nodes(model, "MatMulInteger", "ConvInteger"):
        if (found := _match_scaling(node)) is None:
            continue
        op, (result, factor) = Site(model, node), found
        a, b = (Tensor(op, value) for value in get_inputs(node)[:2])
        a_zero, b_zero = (*op.inputs, None, None)[2:4]
        a_scale, b_scale = (_find_own_scale(x.value) for x in (a, b))
        spare_axes = len(b.value.shape or ()) - 1 if node.op_type == "ConvInteger" else 0
        # Of the result's axes, only that of the channels may have several scales.
        channels = factor.shape[-max(spare_axes, 1) :][:1]
        if factor.size > 1 and (channels != (factor.size,) or get_constant(b.value) is None):
            continue
        rest = op.constant(factor.ravel() / (1 if a_scale else _NOMINAL_SCALE), np.float32)
        left = _restore(
            op, a, Tensor(op, a_scale) if a_scale else rest.like(_NOMINAL_SCALE), a_zero
        )
        right = _restore(op, b, Tensor(op, b_scale) if b_scale else rest, b_zero, spare_axes)
        y = op(node.op_type.removesuffix("Integer"), left, right, **get_attributes(op))
        new = (y * float(op.known(rest).item()) if b_scale else y).insert()
        result.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, result.name = result.name, f"{result.name}/unused"
        new.shape = result.shape if new.shape is None else new.shape
        context.report(node, _DESCRIPTION)


def _find_own_scale(stored: ir.Value) -> ir.Value | None:
    quantizer = get_producer(look_behind(stored, MOVING), "DynamicQuantizeLinear")
    return quantizer.outputs[1] if quantizer else None


def _match_scaling(product: ir.Node) -> tuple[ir.Value, Array] | None:
    """Find the product in its real units, and the constant part of what scales it to them."""
    own = list(map(_find_own_scale, get_inputs(product)[:2]))
    cast = get_only_user(product.outputs[0])
    if cast is None or get_op(cast) != "Cast" or cast.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    result, missing = cast.outputs[0], list(filter(None, own))
    constants: list[Array] = []
    while missing or (None in own and not constants):
        if (step := get_only_user(result)) is None or get_op(step) != "Mul":
            return None
        for factor in _list_factors(get_inputs(step)[step.inputs[0] is result]):
            if factor in missing:
                missing.remove(factor)
            elif (contents := get_constant(factor)) is not None:
                constants.append(contents)
            else:
                return None
        result = step.outputs[0]
    return result, functools.reduce(np.multiply, constants, np.ones((), np.float32))


def _list_factors(value: ir.Value) -> Iterator[ir.Value]:
    if get_op(value) == "Mul":
        for operand in get_inputs(value):
            yield from _list_factors(operand)
    else:
        yield value
