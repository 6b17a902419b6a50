"""Stores as 8-bit integers again the weights that the user's file had so.

The NPU keeps a weight as integers only if the whole node computes on integers. For a product, each
row of the input is therefore scaled to under a fixed length. That bounds its elements and, times
the length of a column of weights, each result, so 16 bits hold both without any calibration.
It also takes several times as long, so only tables are kept unasked.

Other repairs may have turned or scaled a weight, so its integers are found from its values.
"""

import math

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.weights import HAD_INTEGER_WEIGHTS
from qairt._core.tensors import Array, Quantization
from qairt._graph.encodings import span
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_op, get_shape
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rounding import round_to, store
from qairt._graph.rules import Site, Tensor
from qairt._graph.weights import get_float_constant

# Smaller weights save too few bytes to pay for the new nodes, and for their coarser results.
_FEWEST_ELEMENTS = 1 << 17
_WORDS = np.dtype(np.uint16)
# Rows get this size in place of 1, since the NPU's Div takes no divisor from 16384.
_SIZE = 4.0
_FAINTEST = 2.0**-12
# Rounding in fp16 may lengthen a row a little.
_MARGIN = 1.02
_OFF_LEVEL = 0.01


@make_pass("keep-integer-weights")
def keep_integer_weights(model: ir.Model, context: PassContext) -> None:
    if HAD_INTEGER_WEIGHTS not in model.metadata_props:
        return
    rows: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    products = ("Gemm", "MatMul") if context.keeps_integer_weights else ()
    for node in find_nodes(model, "Gather", *products):
        index = 0 if get_op(node) == "Gather" else 1
        weights, op = get_float_constant(node, index), Site(model, node)
        if weights is None or weights.ndim != 2 or weights.size < _FEWEST_ELEMENTS:
            continue
        operands = get_inputs(node)
        if len(operands[index].uses()) > 1 or None in map(get_shape, operands):
            continue
        if result := _multiply(op, weights, rows) if index else _look_up(op, weights):
            context.report(node, "its weights are stored as 8-bit integers, as in the file")
            op.replace([result])


def _look_up(op: Site, table: Array) -> Tensor | None:
    # Rows that are known now are folded, and the table is then dropped.
    if get_constant(op.node.inputs[1]) is not None or (encoding := _find_one_scale(table)) is None:
        return None
    return round_to(op.again(store(op, table, encoding), op.inputs[1]), encoding)


def _multiply(
    op: Site, weights: Array, rows: dict[ir.Value, tuple[ir.Value, ir.Value]]
) -> Tensor | None:
    """`rows` remembers, for each input, its scaled form and the factors that undo that."""
    x, _, bias = (*op.inputs, None)[:3]
    factors = {op.attribute(name, 1.0) for name in ("alpha", "beta")}
    if x is None or not 2 <= x.rank <= 4 or op.attribute("transA", 0) or factors != {1}:
        return None
    weights = weights.T if op.attribute("transB", 0) else weights
    norms = np.linalg.norm(weights, axis=0)
    # With a scale each, columns get one length: the kernel wraps round on far smaller ones.
    gains = (
        np.where(norms > 0, norms, 1)
        if _find_one_scale(weights) is None
        else np.ones((), np.float32)
    )
    if (stored := _store_columns(op, weights / gains)) is None:
        return None
    length = _SIZE * _MARGIN * math.sqrt(len(weights))
    if x.value not in rows:
        # In one long row, the compiler would store a copy of each constant for each token.
        tiles = x.reshape(1, math.gcd(x.size // x.shape[-1], 8), -1, x.shape[-1])
        # The peak times the mean magnitude is at least the mean square, and cannot overflow.
        magnitudes = abs(tiles)
        peak, mean = (magnitudes.reduce(kind, [-1]).at_least(_FAINTEST) for kind in ("Max", "Mean"))
        divisor = op("Sqrt", peak) * (op("Sqrt", mean) / _SIZE)
        rows[x.value] = (
            round_to(tiles / divisor, span(-length, length, _WORDS)).value,
            divisor.value,
        )
    scaled, divisor = (Tensor(op, value) for value in rows[x.value])
    most = length * float((norms / gains).max())
    product = round_to(scaled @ stored, span(-most, most, _WORDS))
    result = (product * gains if gains.ndim else product) * divisor
    return (result + (bias or 0)).reshape(*op.outputs[0].shape)


def _store_columns(op: Site, weights: Array) -> Tensor | None:
    """Store a matrix with one scale, or a symmetric one for each column, if that is exact."""
    if encoding := _find_one_scale(weights):
        return store(op, weights, encoding)
    scales = _find_steps(np.abs(weights))
    steps = weights / scales
    if not _is_whole(steps) or steps.min() < -128.5 or steps.max() > 127.5:
        return None
    inputs = (np.rint(steps).astype(np.int8), scales, np.zeros_like(scales, np.int8))
    return op("DequantizeLinear", *map(op.constant, inputs), axis=1)


def _find_one_scale(weights: Array) -> Quantization | None:
    levels = np.union1d(weights, np.zeros(1, np.float32))
    if not 1 < len(levels) <= 256:
        return None
    scale = float(_find_steps((levels - levels[0])[:, None])[0])
    if not _is_whole(levels / scale) or (levels[-1] - levels[0]) / scale > 255.5:
        return None
    return Quantization(scale, round(float(levels[0]) / scale), np.dtype(np.uint8))


def _find_steps(magnitudes: Array) -> Array:
    """Find the least distance between two numbers of each column, or between one and zero."""
    ordered = np.sort(magnitudes, axis=0)
    peaks, gaps = ordered[-1], np.diff(ordered, axis=0, prepend=np.float32(0))
    least = gaps.min(axis=0, where=gaps > peaks / 512, initial=np.inf)
    # The peak has more correct digits than a difference. A column of zeros takes any scale.
    steps = peaks / np.rint(peaks / least).clip(1)
    return np.asarray(np.where(peaks > 0, steps, steps.max()), np.float32)


def _is_whole(steps: Array) -> bool:
    return bool(np.abs(steps - np.rint(steps)).max() < _OFF_LEVEL)
