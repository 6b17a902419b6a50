"""Writes down how the range of each of a graph's tensors follows from those before it."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._core.range_proof import UNBOUNDED, Bound, Interval
from qairt._core.tensors import Array
from qairt._graph.encodings import dequantize, get_quantizer
from qairt._graph.expressions import get_scalar
from qairt._graph.graphs import (
    get_constant,
    get_inputs,
    get_name,
    get_op,
    get_producer,
    get_shape,
    read_encoding,
)
from qairt._graph.weights import find_affine

_WITHIN: dict[str, Interval] = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(traits.COMPARISONS | traits.LOGICAL, (0, 1)),
    **dict.fromkeys(("Tanh", "Sin", "Cos", "Erf", "Sign", "LpNormalization"), (-1, 1)),
    # The logarithms of float32's smallest and largest numbers.
    "Log": (-104, 89),
}
_OF_ALL_OPERANDS = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Max": "max",
    "Min": "min",
    "Concat": "hull",
    "Mean": "hull",
    "Abs": "abs",
    "Exp": "exp",
    "Reciprocal": "invert",
}
# Each element of the output lies between two of the first input's.
_SELECTING = traits.SELECTING | {"ReduceMean", "GlobalAveragePool"}
# Each element of the output is an input's, times a number in this interval.
_SCALING: dict[str, Interval] = {
    **dict.fromkeys(("AveragePool", "Trilu", "Gelu", "HardSwish"), (0, 1)),
    "Neg": (-1, -1),
    # A cubic filter overshoots.
    "Resize": (-2, 2),
}


def list_bounds(node: ir.Node) -> Iterator[Bound]:
    """List the bounds of a node's constants, of any steps on the way, and of its outputs."""
    for value in filter(None, node.inputs):
        if (contents := get_constant(value)) is not None:
            yield Bound(get_name(value), "within", (), _find_extremes(contents))
    if get_op(node) in traits.COPYING:
        yield from (Bound(get_name(v), "hull", [get_name(get_inputs(v)[0])]) for v in node.outputs)
        return
    first, *others = node.outputs
    chain = _describe(node)
    previous: list[str] = []
    for index, (rule, inputs, numbers) in enumerate(chain or [("within", [], UNBOUNDED)], 1):
        name = get_name(first) + (f"/bound{index}" if index < len(chain) else "")
        yield Bound(name, rule, [*previous, *map(get_name, inputs)], tuple(map(float, numbers)))
        previous = [name]
    yield from (Bound(get_name(value), "within", (), UNBOUNDED) for value in others)


_Step = tuple[str, list[ir.Value], tuple[float, ...]]


def _describe(node: ir.Node) -> list[_Step]:
    """Describe a node as a chain of rules. Each takes the last one's result as first operand."""
    op, given = get_op(node), get_inputs(node)
    data = given[:1]
    # A float graph has quantizers only where `keep-integer-weights` has shown that they suffice.
    rounded = read_encoding(get_quantizer(node.outputs[0]), "QuantizeLinear")
    if encoding := rounded or read_encoding(node, "DequantizeLinear"):
        return [("within", [], find_real_range(encoding))]
    if (weights := dequantize(node.outputs[0])) is not None:
        return [("within", [], _find_extremes(weights))]
    if op in _WITHIN:
        return [("within", [], _WITHIN[op])]
    if op in _OF_ALL_OPERANDS:
        return [(_OF_ALL_OPERANDS[op], given, ())]
    if op in _SELECTING:
        return [("hull", data, ())]
    if op in _SCALING:
        return [("scale", data, _SCALING[op])]
    if op in traits.NORMS:
        # No element of a normalized group exceeds the root of its size.
        shape = get_shape(given[0]) or ()
        axis = 2 if op == "InstanceNormalization" else node.attributes.get_int("axis", -1)
        root = math.sqrt(math.prod(shape[axis:])) if shape else math.inf
        return [("within", [], (-root, root)), ("multiply", given[1:2], ()), ("add", given[2:], ())]
    if op in traits.PRODUCTS:
        return _describe_product(node, given)
    match op:
        case "BatchNormalization" if affine := find_affine(node, np.float64):
            gain, shift = map(_find_extremes, affine)
            return [("scale", data, gain), ("shift", [], shift)]
        case "Relu":
            return [("within", [], (0, 0)), ("max", data, ())]
        case "Clip":
            low, high = ([value] if value else [] for value in [*node.inputs, None, None][1:3])
            return [("max", data + low, ()), ("min", high, ())]
        case "Cast" if node.outputs[0].dtype == ir.DataType.BOOL:
            return [("within", [], (0, 1))]
        case "Cast" if node.outputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            return [("hull", data, ())]
        case _ if op in traits.ROUNDING:
            return [("within", [], (-1, 1)), ("add", data, ())]
        case "Where":
            return [("hull", given[1:], ())]
        case "Pad":
            fill = [value for value in node.inputs[2:3] if value]
            return [("within", [], (0, 0)), ("hull", data + fill, ())]
        case "LeakyRelu":
            slope = node.attributes.get_float("alpha", 0.01)
            return [("scale", data, (slope, slope)), ("hull", data, ())]
        case "PRelu":
            return [("multiply", given, ()), ("hull", data, ())]
        case "Mul":
            return [("raise", data, (2,)) if given[0] is given[1] else ("multiply", given, ())]
        case "Div":
            return [("invert", given[1:], ()), ("multiply", data, ())]
        case "Sqrt":
            return [("raise", data, (0.5,))]
        case "Pow" if (exponent := get_scalar(given[1])) is not None:
            return [("raise", data, (exponent,))]
        case "ReduceSum":
            before, after = get_shape(given[0]), get_shape(node.outputs[0]) or ()
            size = math.inf if before is None else math.prod(before)
            return [("scale", data, (1, size / max(math.prod(after), 1)))]
    return []


def _describe_product(node: ir.Node, given: list[ir.Value]) -> list[_Step]:
    op, (left, right, *bias) = get_op(node), given
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    weights, shape = get_constant(right), get_shape(left)
    if beta != 1 or not shape:
        return []
    steps: list[_Step]
    is_by_rows = op in ("Gemm", "MatMul") and not node.attributes.get_int("transA", 0)
    if weights is not None and weights.ndim > 1 and weights.size:
        by_output = _arrange_by_output(node, weights)
        peak = _bound_normalized_product(left, by_output) if is_by_rows else None
        steps = [_weigh(left, by_output) if peak is None else ("within", [], (-peak, peak))]
    elif is_by_rows and _is_along_rows(left, "Softmax"):
        # A weighted mean of the rows on the right.
        steps = [("hull", [right], ())]
    elif op in ("Gemm", "MatMul"):
        terms = shape[0] if node.attributes.get_int("transA", 0) else shape[-1]
        steps = [("multiply", [left, right], ()), ("scale", [], (1, terms))]
    else:
        return []
    return [*steps, ("scale", [], (alpha, alpha)), ("add", bias, ())]


def _weigh(data: ir.Value, by_output: Array) -> _Step:
    sums = (np.maximum(sign * by_output, 0).sum(-1, np.float64).max() for sign in (1, -1))
    return "weigh", [data], tuple(sums)


def _is_along_rows(value: ir.Value, operator: str) -> bool:
    node = get_producer(value, operator)
    if node is None or value is not node.outputs[0] or not value.shape:
        return False
    return node.attributes.get_int("axis", -1) in (-1, len(value.shape) - 1)


def _bound_normalized_product(data: ir.Value, by_output: Array) -> float | None:
    """Find the peak of a product with a normalized row, whose length bounds it far better."""
    length = by_output.shape[-1]
    while get_op(data) in traits.RESHAPES:
        data = get_inputs(data)[0]
        if (get_shape(data) or (0,))[-1] != length:
            return None
    if not _is_along_rows(data, "LayerNormalization"):
        return None
    gain, shift, *_ = *map(get_constant, get_inputs(data)[1:]), np.zeros(length)
    if gain is None or shift is None or (gain.shape, shift.shape) != ((length,), (length,)):
        return None
    reach = math.sqrt(length) * np.linalg.norm(by_output * gain.astype(np.float32), axis=-1)
    return float((reach + np.abs(by_output @ shift.astype(np.float32))).max())


def _arrange_by_output(node: ir.Node, weights: Array) -> Array:
    """Put the weights that meet in one element of the output along the last axis."""
    if get_op(node) == "ConvTranspose":
        weights = weights.swapaxes(0, 1)
    if get_op(node).startswith("Conv"):
        return weights.reshape(len(weights), -1)
    return weights if node.attributes.get_int("transB", 0) else weights.swapaxes(-1, -2)


def _find_extremes(contents: Array) -> Interval:
    if contents.dtype.kind not in "biuf" or not contents.size:
        return UNBOUNDED
    return float(contents.min()), float(contents.max())
