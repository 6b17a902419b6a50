"""Pooling in the forms that the NPU lacks or gets wrong."""

import functools
import itertools
import math
from typing import Literal

import numpy as np

from qairt._compiler.legalize.operators.windows import Window, read_windows
from qairt._core.tensors import Array
from qairt._graph.rounding import round_to
from qairt._graph.rules import RuleSet, Site, Tensor

POOLING = RuleSet("rewrite-pooling")

# The NPU's pools are wrong for some windows that are wider than this.
_WIDEST_WINDOW = 5


def _read_windows(op: Site, x: Tensor) -> list[Window]:
    return read_windows(op, x.shape[2:], op.attribute("kernel_shape"))


def _is_spelled_out(op: Site) -> bool:
    return op.attribute("auto_pad", "NOTSET") == "NOTSET" and not op.attribute("ceil_mode", 0)


def _average(op: Site, x: Tensor, windows: list[Window]) -> Tensor:
    """Give the mean of each window, with padding counted as zeros.

    Pad and AveragePool would not do: the NPU's compiler fuses them into the faulty form again.
    """
    before, after = [w.before for w in windows], [w.reach for w in windows]
    if len(windows) <= 2 and all(w.stride <= min(w.kernel, 2) for w in windows):
        channels, kernel = x.shape[1], [w.kernel for w in windows]
        weights = x.like(np.full((channels, 1, *kernel), 1 / math.prod(kernel)))
        steps = {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}
        return op("Conv", x, weights, group=channels, pads=before + after, **steps)
    x = x.pad(before, after)
    for axis, window in enumerate(windows, start=2):
        share = x / window.kernel
        parts = [window.take_element(share, axis, index) for index in range(window.kernel)]
        x = sum(parts[1:], parts[0])
    return x


@POOLING.rule(
    "AveragePool",
    "written as a sum, with each window's own divisor",
    fault="the NPU divides padded windows by the wrong count, and is wrong for some others",
)
def _average_pool(op: Site, x: Tensor) -> Tensor | None:
    windows = _read_windows(op, x)
    is_plain = all(w.dilation == 1 and w.before == w.after == w.reach == 0 for w in windows)
    # In floats it is also wrong for some windows that leave gaps, and some without a stride.
    is_sound = all(w.outputs == 1 for w in windows) or (
        any(w.stride > 1 for w in windows)
        and all(w.stride <= w.kernel <= _WIDEST_WINDOW for w in windows)
    )
    if is_plain and x.op_type != "Pad" and (is_sound or op.quantized):
        return None if _is_spelled_out(op) else op.again(x, ceil_mode=None, auto_pad=None)
    # The integer kernel pads rightly, by under half a window, if there are several channels.
    is_even = all(
        w.dilation == 1 and w.before == w.after and 2 * w.before < w.kernel <= w.length
        for w in windows
    )
    if op.quantized and is_even and _is_spelled_out(op) and x.rank == 4 and x.shape[1] > 1:
        return None
    result = _average(op, x, windows)
    corrections = []
    for w in windows:
        low, high = (-w.before, w.after) if op.attribute("count_include_pad", 0) else (0, 0)
        counted = ((w.list_positions() >= low) & (w.list_positions() < w.length + high)).sum(axis=1)
        corrections.append(w.kernel / np.maximum(counted, 1))
    correction = functools.reduce(np.multiply.outer, corrections)
    return result if (correction == 1).all() else result * correction


@POOLING.rule(
    "LpPool", "computed from the mean of powers", fault="the NPU's LpPool crashes on padded windows"
)
def _lp_pool(op: Site, x: Tensor) -> Tensor:
    windows, p = _read_windows(op, x), op.attribute("p", 2)
    mean = _average(op, op("Pow", abs(x), x.like(p)), windows)
    root = op("Sqrt", mean) if p == 2 else op("Pow", mean, x.like(1 / p))
    return root * math.pow(math.prod(w.kernel for w in windows), 1 / p)


@POOLING.rule(
    "MaxPool",
    "computed as the largest of shifted slices",
    fault="the NPU's MaxPool is right only for plain windows of float images, and not for all",
)
def _max_pool_by_slices(op: Site, x: Tensor) -> list[Tensor | None] | None:
    windows = _read_windows(op, x)
    is_native = len(windows) <= 2 and all(w.dilation == 1 for w in windows) and x.is_float
    is_thin = len(windows) == 2 and any(w.kernel == 1 < w.stride for w in windows)
    is_faulty = any(map(_is_faulty_maximum, windows))
    if is_native and not is_thin and not is_faulty and not op.wants(1):
        return None
    # Repeating an element of the same window leaves its maximum alone, in any type or encoding.
    largest = x
    for axis, window in enumerate(windows, start=2):
        parts = [largest.take(column, axis) for column in _clamp_positions(window).T]
        largest = functools.reduce(Tensor.at_least, parts)
    if not op.wants(1):
        return [largest]
    largest = round_to(largest, x.encoding) if x.encoding else largest
    return [largest, _locate_maxima(op, x, largest, windows)]


def _is_faulty_maximum(w: Window) -> bool:
    return w.stride == 2 and (w.kernel > _WIDEST_WINDOW or (w.kernel % 2 == 0 and w.before > 0))


def _clamp_positions(window: Window) -> Array:
    """Give the window's positions, each one in the padding replaced with the first that is not."""
    positions = window.list_positions()
    is_inside = (positions >= 0) & (positions < window.length)
    first = np.take_along_axis(positions, is_inside.argmax(axis=1)[:, None], axis=1)
    return np.where(is_inside, positions, first.clip(0, window.length - 1))


def _locate_maxima(op: Site, x: Tensor, largest: Tensor, windows: list[Window]) -> Tensor:
    """Find the flat index of the first element of each window that equals its maximum."""
    planes = x.reshape(math.prod(x.shape[:2]), -1)
    wanted, lengths = largest.reshape(planes.shape[0], -1), x.shape[2:]
    stored_order: Literal["C", "F"] = "F" if op.attribute("storage_order", 0) else "C"
    found = None
    for columns in reversed(list(itertools.product(*(_clamp_positions(w).T for w in windows)))):
        grid = np.ix_(*columns)
        element = planes.take(np.ravel_multi_index(grid, lengths).ravel(), 1)
        stored = np.ravel_multi_index(grid, lengths, order=stored_order)
        index = op.constant(stored.ravel(), np.int64)
        found = index if found is None else op.where(element.equals(wanted), index, found)
    assert found is not None
    starts = np.arange(planes.shape[0])[:, None] * planes.shape[1]
    return (found + starts).reshape(*largest.shape)


@POOLING.rule(
    "MaxPool",
    "its padding is spelled out",
    fault="the provider fails on some windows of `ceil_mode` and `auto_pad`",
)
def _spell_out_pads(op: Site, x: Tensor) -> Tensor | None:
    if _is_spelled_out(op):
        return None
    windows = _read_windows(op, x)
    pads = [w.before for w in windows] + [w.reach for w in windows]
    return op.again(x, pads=pads, auto_pad=None, ceil_mode=None)


@POOLING.rule("MaxUnpool", "written as ScatterElements")
def _max_unpool(op: Site, x: Tensor, indices: Tensor, sizes: Tensor | None) -> Tensor:
    shape = op.integers(sizes) if sizes else op.outputs[0].shape
    zeros = x.like(0).expand(math.prod(shape))
    return op("ScatterElements", zeros, indices.reshape(-1), x.reshape(-1)).reshape(*shape)


@POOLING.rule("GlobalLpPool", "computed from ReduceSum")
def _global_lp_pool(op: Site, x: Tensor) -> Tensor:
    p, axes = op.attribute("p", 2), range(2, x.rank)
    if p == 2:
        return x.reduce("L2", axes)
    return op("Pow", op("Pow", abs(x), x.like(p)).reduce("Sum", axes), x.like(1 / p))
