"""Takes a constant factor, such as that of attention's scores, into the weights before it."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qairt._compiler.speed.quantizers import get_encoding, is_rewritable, set_encoding
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.evaluation import find_peak
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_constant, get_inputs, get_op
from qairt._graph.site import ADDED_BY

# A larger factor could overflow fp16 on its way, and a smaller one lose digits.
_FACTORS = (2.0**-6, 1.0)
_SMALLEST_WEIGHT = 2.0**-6
_LARGEST_GAIN = 64
_FAINTEST_WEIGHTS = 2.0**-10
"""Their root mean square, under which many would lose digits in fp16."""


def _fold_scale(op: Spot, a: Tensor, b: Tensor) -> None:
    x, number = (b, a) if op.op_type == "Mul" and is_constant(a) else (a, b)
    result = op.outputs[0]
    op.require(is_constant(number) and x.shape == result.shape and x.is_float)
    op.require(ADDED_BY not in op.node.meta and not result.value.is_graph_output())
    if number.size > 1:
        _fold_gains(op, x, number)
        return
    value = float(op.known(number).item())
    factor = value if op.op_type == "Mul" or not value else 1 / value
    op.require(_FACTORS[0] <= factor <= _FACTORS[1])
    before, after = get_encoding(x.value), get_encoding(result.value)
    op.require((before and before.dtype) == (after and after.dtype))
    path = _find_weights(op, x, factor)
    op.require(path)
    op.require_gain(op.has_16_bits or not op.quantized)
    is_moved = True
    for node in path:
        (tensor,) = node.outputs
        if own := get_encoding(tensor):
            scaled = replace(own, scale=float(np.float32(own.scale * factor)))
            set_encoding(tensor, after if is_moved else scaled)
        is_moved &= get_op(node) in traits.REARRANGING - {"Identity"}
    _scale_path(op, x, path, factor)


def _fold_gains(op: Spot, x: Tensor, gains: Tensor) -> None:
    """Take a factor for each channel, such as a LayerScale, into a float linear layer."""
    op.require(op.op_type == "Mul" and gains.size == gains.shape[-1] and not op.quantized)
    path = _find_weights(op, x, 1.0)
    op.require([get_op(node) for node in path] in (["MatMul"], ["Add", "MatMul"]))
    factors, weights = op.known(gains).ravel(), get_constant(path[-1].inputs[1])
    op.require(weights is not None and weights.ndim == 2 and find_peak(factors) <= _LARGEST_GAIN)
    assert weights is not None
    op.require(np.square(weights * factors).mean() >= _FAINTEST_WEIGHTS**2)
    _scale_path(op, x, path, factors)


def _scale_path(op: Spot, x: Tensor, path: list[ir.Node], factor: Array | float) -> None:
    for node in path:
        node.outputs[0].name = f"{node.outputs[0].name}/scaled"
        for index, operand in enumerate(get_inputs(node)):
            if get_op(node) not in traits.REARRANGING and is_constant(Tensor(op, operand)):
                node.replace_input_with(index, _scale(op.model, node, operand, factor))
    result = op.node.outputs[0]
    result.replace_all_uses_with(x.value)
    op.model.graph.remove(op.node, safe=True)
    x.value.name = result.name


def _find_weights(op: Spot, x: Tensor, factor: float) -> list[ir.Node]:
    """List the nodes from a tensor back to a layer with weights, through which a factor passes."""
    node = x.value.producer()
    if node is None or not get_only_user(x.value) or not is_rewritable(node):
        return []
    variables = [each for each in x.operands if not is_constant(each)]
    if x.op_type in ("Conv", "Gemm", "MatMul") and [v.value for v in variables] == [node.inputs[0]]:
        floats = get_constant(x.operands[1].value)
        return [node] if floats is None or find_peak(floats) * factor >= _SMALLEST_WEIGHT else []
    passes = len(variables) == (2 if x.op_type == "MatMul" else 1)
    if passes and x.op_type in traits.REARRANGING | {"Add", "MatMul"}:
        for each in variables:
            if len(each.value.uses()) == 1 and (path := _find_weights(op, each, factor)):
                return [node, *path]
    return []


def _scale(model: ir.Model, node: ir.Node, constant: ir.Value, factor: Array | float) -> ir.Value:
    op = Spot(model, node)
    if (dequantizer := constant.producer()) is None:
        return (Tensor(op, constant) * factor).insert()
    op = Spot(model, dequantizer)
    stored, scale, *zero = Tensor(op, constant).operands
    return op.again(stored, scale * factor, *zero).insert()


FOLD_SCALES = Rewrite("fold-scales", frozenset({"Div", "Mul"}), _fold_scale)
