"""Convolutions whose inputs leave the NPU's blocks, of 8 rows and 32 channels, nearly empty."""

import math
from typing import Any

import numpy as np

from qairt._compiler.legalize.operators.windows import read_windows
from qairt._compiler.speed.spot import Rewrite, Spot, rearrange_weights
from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.inference import NoMatchError

_MOST_COLOURS = 4
_FEWEST_PIXELS = 96 * 96
_ROWS = 8
_NARROWEST_ROW, _WIDEST_ROW = 16, 256
_LEAST_FILLED = 0.85
_LONG_FOR_FLOATS, _LONG_FOR_INTEGERS = 256, 768


def _pack_pixels(op: Spot, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
    """Turn each 2 x 2 pixels of a picture into channels, ahead of a Conv with a stride of 2."""
    op.require(x.rank == 4 and x.is_float and x.shape[1] <= _MOST_COLOURS)
    op.require(op.attribute("group", 1) == 1)
    windows = read_windows(op, x.shape[2:], weights.shape[2:])
    op.require(all((w.stride, w.dilation, w.length % 2) == (2, 1, 0) for w in windows))
    zeros = [(w.before % 2, (w.before + w.kernel) % 2) for w in windows]
    kernel = [(w.kernel + sum(pair)) // 2 for w, pair in zip(windows, zeros, strict=True)]
    before = [-(-w.before // 2) for w in windows]
    after = [
        w.outputs - 1 + size - w.length // 2 - start
        for w, size, start in zip(windows, kernel, before, strict=True)
    ]
    op.require(min(after) >= 0)
    # The gain is in turning the input's planes into the NPU's layout, which one plane already has.
    is_large = math.prod(x.shape[2:]) >= _FEWEST_PIXELS
    op.require_gain(x.value.is_graph_input() and x.shape[1] > 1 and is_large)

    def pack(array: Array) -> Array:
        padded = np.pad(array, [(0, 0), (0, 0), *zeros])
        cells = padded.reshape(*array.shape[:2], kernel[0], 2, kernel[1], 2)
        return cells.transpose(0, 3, 5, 1, 2, 4).reshape(len(array), -1, *kernel)

    packed = rearrange_weights(weights, 0, pack)
    changes = dict.fromkeys(("auto_pad", "kernel_shape", "strides"))
    pixels = op("SpaceToDepth", x, blocksize=2)
    op.replace([op.again(pixels, packed, bias, pads=before + after, **changes)])


def _count_rows(length: int) -> int:
    """Find a number of rows that a signal fills exactly, and that nearly fill the NPU's blocks."""
    for count in range(math.ceil(length / _WIDEST_ROW), length // _NARROWEST_ROW + 1):
        if length % count == 0 and count >= _LEAST_FILLED * _ROWS * math.ceil(count / _ROWS):
            return count
    raise NoMatchError


def _fold_signal(op: Spot, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> None:
    """Lay a long signal out in rows, each with the ends of its neighbours."""
    op.require(x.is_float and x.rank in (3, 4))
    *others, w = read_windows(op, x.shape[2:], weights.shape[2:])
    op.require(all(each.length == each.kernel == each.outputs == 1 for each in others))
    # Padding or cutting the whole signal would cost more than is gained.
    op.require(w.length == w.outputs * w.stride)
    count, after = _count_rows(w.outputs), max(0, w.span - w.stride - w.before)
    step = w.length // count
    op.require(max(w.before, after) < step)
    op.require_gain(w.outputs >= (_LONG_FOR_INTEGERS if op.quantized else _LONG_FOR_FLOATS))
    flat = rearrange_weights(weights, 0, lambda array: array.reshape(*array.shape[:2], 1, -1))
    (batch, channels), shape = x.shape[:2], op.outputs[0].shape
    if x.op_type == "Transpose":  # The two cancel.
        line = x.move_axis(1, -1).reshape(batch, 1, -1, channels)
    else:
        line = x.reshape(batch, 1, channels, -1).transpose(0, 1, 3, 2)
    rows = line.reshape(batch, count, step, channels)
    parts = [rows]
    if w.before:
        ends = rows.slice(2, step - w.before, step).slice(1, 0, count - 1)
        parts.insert(0, ends.pad([1, 0, 0], [0, 0, 0]))
    if after:
        parts.append(rows.slice(2, 0, after).slice(1, 1, count).pad([0, 0, 0], [1, 0, 0]))
    needed = step - w.stride + w.span
    image = op.concat(parts, 2).slice(2, 0, needed).permute((0, 3, 1, 2))
    changes: dict[str, Any] = dict.fromkeys(("auto_pad", "kernel_shape", "pads"))
    y = op.again(image, flat, bias, strides=[1, w.stride], dilations=[1, w.dilation], **changes)

    def restore(y: Tensor) -> Tensor:
        return y.permute((0, 2, 3, 1)).reshape(batch, *shape[2:], -1).move_axis(-1, 1)

    op.finish(y, restore, op.node.outputs[0])


PACK_PIXELS = Rewrite("pack-pixels", frozenset({"Conv"}), _pack_pixels)
FOLD_SIGNALS = Rewrite("fold-signals", frozenset({"Conv"}), _fold_signal)
