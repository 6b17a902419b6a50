"""Operators on stored integers, as float operators between DequantizeLinear and QuantizeLinear.

That is the only form in which the provider, and every later pass, knows a quantized node.
"""

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.forms import WINDOW, accept, get_attributes
from qairt._core import operator_traits as traits
from qairt._graph.builder import Builder
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import (
    find_nodes,
    get_input,
    get_inputs,
    get_op,
    get_producer,
    replace_output,
)
from qairt._graph.layers import count_axes
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import RuleSet, Site, Tensor

QOPERATOR = RuleSet("rewrite-qoperator")

MOVING = traits.COPYING | {"MaxPool", "Pad", "Resize"}
"""Operators that quantizers apply to stored integers as they are."""
LOSSLESS = "qairt.lossless"
"""On the quantizers around a node that moved stored integers: they round nothing."""
_DESCRIPTION = "written as its float operator between quantizers"


def _dequantize(op: Site, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 0) -> Tensor:
    encoding = _make_encoding(op, scale, zero or x.like(0))
    return op("DequantizeLinear", x, *encoding, axis=axis if encoding[0].rank else None)


def _quantize(op: Site, y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return op("QuantizeLinear", y, *_make_encoding(op, scale, zero or like.like(0)))


def _make_encoding(op: Site, scale: Tensor, zero: Tensor) -> list[Tensor]:
    """Give a scale and a zero point one shape: these operators let either be a single number."""
    pair = np.broadcast_arrays(op.known(scale).squeeze(), op.known(zero).squeeze())
    return list(map(op.constant, pair))


def _dequantize_bias(op: Site, bias: Tensor | None, first: Tensor, second: Tensor) -> Tensor | None:
    scale = op.constant(op.known(first) * op.known(second))
    if bias is not None and bias.size < scale.size:
        bias = op.constant(np.broadcast_to(op.known(bias).ravel(), scale.size))
    return bias and _dequantize(op, bias, scale, None, bias.rank - 1)


def _put_channels_first(op: Site, x: Tensor) -> Tensor:
    if not op.attribute("channels_last", op.op_type == "NhwcMaxPool"):
        return x
    return x.permute([0, count_axes(x) - 1, *range(1, count_axes(x) - 1)])


def _put_channels_back(op: Site, y: Tensor) -> Tensor:
    if not op.attribute("channels_last", op.op_type == "NhwcMaxPool"):
        return y
    return y.permute([0, *range(2, count_axes(y)), 1])


@QOPERATOR.rule(
    "QLinearConv com.microsoft:QLinearConv", _DESCRIPTION, when=accept(f"{WINDOW} channels_last")
)
def _conv(op: Site, x: Tensor, x_scale: Tensor, x_zero: Tensor, *rest: Tensor) -> Tensor:
    weights = _dequantize(op, rest[0], rest[1], rest[2])
    bias = _dequantize_bias(op, rest[5] if rest[5:] else None, x_scale, rest[1])
    planes = _dequantize(op, _put_channels_first(op, x), x_scale, x_zero)
    y = op("Conv", planes, weights, bias, **get_attributes(op, "channels_last"))
    return _put_channels_back(op, _quantize(op, y, rest[3], rest[4], x))


@QOPERATOR.rule("com.microsoft:QGemm", _DESCRIPTION, when=accept("alpha transA transB"))
def _gemm(op: Site, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, *rest: Tensor) -> Tensor:
    c, y_scale, y_zero = (*rest[2:], None, None, None)[:3]
    # The bias is stored in steps of the product, so alpha scales both.
    alpha = op.attribute("alpha", 1.0)
    b_scale = rest[0] * abs(alpha)
    y = op(
        "Gemm",
        _dequantize(op, a, a_scale, a_zero),
        _dequantize(op, b, b_scale, rest[1], 1 - op.attribute("transB", 0)),
        _dequantize_bias(op, c, a_scale, b_scale),
        **get_attributes(op, "alpha"),
        **({"alpha": -1.0, "beta": -1.0} if alpha < 0 else {}),
    )
    return _quantize(op, y, y_scale, y_zero, a) if y_scale else y


@QOPERATOR.rule(
    "QLinearMatMul com.microsoft:QLinearAdd com.microsoft:QLinearMul", _DESCRIPTION, when=accept()
)
def _binary(op: Site, a: Tensor, a_scale: Tensor, a_zero: Tensor, *rest: Tensor) -> Tensor:
    b = _dequantize(
        op, rest[0], rest[1], rest[2], count_axes(rest[0]) - 1 if rest[1].size > 1 else 0
    )
    y = op(op.op_type.removeprefix("QLinear"), _dequantize(op, a, a_scale, a_zero), b)
    return _quantize(op, y, rest[3], rest[4] if rest[4:] else None, a)


@QOPERATOR.rule(
    "com.microsoft:QLinearSigmoid com.microsoft:QLinearLeakyRelu "
    "com.microsoft:QLinearAveragePool com.microsoft:QLinearGlobalAveragePool",
    _DESCRIPTION,
    when=accept(f"{WINDOW} alpha ceil_mode count_include_pad channels_last"),
)
def _unary(
    op: Site, x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None
) -> Tensor:
    real = _dequantize(op, _put_channels_first(op, x), scale, zero)
    y = op(op.op_type.removeprefix("QLinear"), real, **get_attributes(op, "channels_last"))
    return _put_channels_back(op, _quantize(op, y, y_scale, y_zero, x))


@QOPERATOR.rule("com.microsoft:NhwcMaxPool", _DESCRIPTION, when=accept(f"{WINDOW} ceil_mode"))
def _max_pool(op: Site, x: Tensor) -> Tensor:
    return _put_channels_back(op, op("MaxPool", _put_channels_first(op, x), **get_attributes(op)))


@QOPERATOR.rule("com.microsoft:QLinearSoftmax", _DESCRIPTION, when=accept("axis opset"))
def _softmax(
    op: Site, x: Tensor, scale: Tensor, zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None
) -> Tensor:
    axis = op.attribute("axis", -1)
    # Before opset 13, it also covered every axis after its own.
    flattens = op.attribute("opset") < 13 and axis not in (-1, count_axes(x) - 1)
    rows = x.reshape(*x.shape[:axis], -1) if flattens else x
    y = op("Softmax", _dequantize(op, rows, scale, zero), axis=-1 if flattens else axis)
    stored = _quantize(op, y, y_scale, y_zero, x)
    return stored.reshape(*x.shape) if flattens else stored


@QOPERATOR.rule("com.microsoft:QLinearConcat", _DESCRIPTION, when=accept("axis"))
def _concat(op: Site, scale: Tensor, zero: Tensor, *rest: Tensor) -> Tensor:
    parts = [_dequantize(op, rest[n], rest[n + 1], rest[n + 2]) for n in range(0, len(rest), 3)]
    return _quantize(op, op("Concat", *parts, **get_attributes(op)), scale, zero, rest[0])


@QOPERATOR.rule("com.microsoft:QLinearWhere", _DESCRIPTION, when=accept())
def _where(op: Site, condition: Tensor, *rest: Tensor) -> Tensor:
    sides = (_dequantize(op, rest[n], rest[n + 1], rest[n + 2]) for n in (0, 3))
    return _quantize(op, op("Where", condition, *sides), rest[6], rest[7], rest[0])


@make_pass(QOPERATOR.name)
def dequantize_moves(model: ir.Model, context: PassContext) -> None:
    """Put quantizers around each node that only moves or ranks stored integers."""
    for node in find_nodes(model, "ArgMax", "ArgMin"):
        if like := get_producer(look_behind(get_inputs(node)[0], MOVING), "QuantizeLinear"):
            _enclose(model, node, like, context)
    pending = find_nodes(model, "DequantizeLinear")
    for like in pending:
        if mover := get_producer(like.inputs[0], *MOVING):
            pending += _enclose(model, mover, like, context)


def _enclose(model: ir.Model, node: ir.Node, like: ir.Node, context: PassContext) -> list[ir.Node]:
    """Have a node compute on floats, in the encoding of `like`. Give the new DequantizeLinear."""
    op, (stored, *_), (_, scale, *zero) = Builder(model, node), get_inputs(node), get_inputs(like)
    if stored.dtype is None or stored.dtype.itemsize > 2 or scale.shape not in ((), (1,)):
        return []
    encoding = [Tensor(op, scale), Tensor(op, zero[0]) if zero else Tensor(op, stored).like(0)]
    # The value with which a Pad fills is a stored integer too.
    for index in (0, 2) if get_op(node) == "Pad" else (0,):
        value = get_input(node, index)
        x = Tensor(op, value) if value else Tensor(op, stored).like(0)
        real = op.add("DequantizeLinear", [x, *encoding], {}, domain=like.domain)[0]
        if index and (fill := real.constant) is not None:
            real = op.constant(fill)
        node.resize_inputs(max(index + 1, len(node.inputs)))
        node.replace_input_with(index, real.value)
    dequantizer = op.nodes[0]
    dequantizer.meta[LOSSLESS] = True
    results = node.outputs[: None if get_op(node) == "Split" else 1]
    for value in results if get_op(node) in MOVING else ():
        users, name = list(value.uses()), value.name
        value.name, value.type = f"{name}/real", scale.type
        again = op.add("QuantizeLinear", [Tensor(op, value), *encoding], {}, domain=like.domain)[0]
        again.value.name, op.nodes[-1].meta[LOSSLESS] = name, True
        for user, index in users:
            user.replace_input_with(index, again.value)
        replace_output(model.graph, value, again.value)
    op.commit()
    context.report(node, "given floats in place of stored integers")
    return [dequantizer]
