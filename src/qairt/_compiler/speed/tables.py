"""Embeddings as two tables of bytes. Only of bytes does the NPU fetch just the rows asked for."""

import math

import numpy as np

from qairt._compiler.speed.quantizers import get_encoding, set_encoding
from qairt._compiler.speed.spot import Rewrite, Spot, is_constant
from qairt._core.tensors import Array, Quantization
from qairt._graph.builder import Tensor
from qairt._graph.evaluation import find_peak
from qairt._graph.graphs import get_constant
from qairt._graph.rounding import add_quantizer

_BYTES, _WORDS = np.dtype(np.uint8), np.dtype(np.uint16)
_FEWEST_ELEMENTS = 1 << 20
# A row whose mean square is so many steps keeps 53 dB.
_FAINTEST_ROW = 128**2
_STEPS = (2.0**-20, 1.0)


def _split_table(op: Spot, table: Tensor, indices: Tensor) -> None:
    op.require(table.rank == 2 and table.size >= _FEWEST_ELEMENTS and op.attribute("axis", 0) == 0)
    op.require(table.is_float and is_constant(table) and len(table.value.uses()) == 1)
    op.require(8 * indices.size <= table.shape[0] and indices.rank <= 3)
    result, own = get_encoding(op.node.outputs[0]), table.encoding
    if own is None:
        # So it does of floats, if their indices are an input of the graph.
        op.require(result is None and not indices.value.is_graph_input())
        stored, own = _round_to_words(op, table)
    else:
        op.require(own == result and own.dtype == _WORDS)
        stored = op.known(table.operands[0])
    parts = []
    for shift in (8, 0):
        zero = (-own.offset >> shift) & 255
        encoding = Quantization(own.scale * (1 << shift), -zero, _BYTES)
        piece = op.constant((stored >> shift).astype(_BYTES))
        part = op.again(add_quantizer("DequantizeLinear", piece, encoding), indices)
        set_encoding(part.value, encoding)
        if result:
            part = op("Identity", part)
            set_encoding(part.value, Quantization(own.scale, -(zero << shift), _WORDS))
        parts.append(part)
    total = parts[0] + parts[1]
    set_encoding(total.value, result)
    op.replace([total])


def _round_to_words(op: Spot, table: Tensor) -> tuple[Array, Quantization]:
    """Round floats to 16 bits, if even the faintest row loses little."""
    floats = get_constant(table.value)
    op.require(floats is not None and 0 < (peak := find_peak(floats)) < math.inf)
    assert floats is not None
    # With a power of two, fp16 holds both parts exactly.
    scale = 2.0 ** math.ceil(math.log2(peak / (2**15 - 1)))
    steps = floats * np.float32(1 / scale)
    squares = np.einsum("ij,ij->i", steps, steps) / steps.shape[1]
    op.require(
        _STEPS[0] <= scale <= _STEPS[1] and ((squares >= _FAINTEST_ROW) | (squares == 0)).all()
    )
    steps += np.float32(2**15 + 0.5)
    return steps.astype(_WORDS), Quantization(scale, -(2**15), _WORDS)


SPLIT_TABLES = Rewrite("split-tables", frozenset({"Gather"}), _split_table)
