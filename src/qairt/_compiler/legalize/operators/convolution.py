"""Convolutions whose padding, stride or dilation the NPU mishandles, and Col2Im."""

import math

import numpy as np

from qairt._compiler.legalize.operators.layout import add_border
from qairt._compiler.legalize.operators.windows import Window, list_pads, read_windows
from qairt._graph.graphs import get_constant, get_input, get_producer
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

CONVOLUTION = RuleSet("rewrite-convolution")

# How many times larger a kernel may become when zeros stand in for its dilation.
_MAX_GROWTH = 16
# A padded row is wrong where its length divides by this, as if it were cut into so many pieces.
_PIECES_OF_A_ROW = 8
_MOST_DENSE_WEIGHTS = 1 << 22


def _interleave_zeros(x: Tensor, steps: list[int]) -> Tensor:
    """Put `step - 1` zeros between the elements of `x` along each axis after the first two."""
    for axis, step in enumerate(steps, start=2):
        if step > 1 and x.shape[axis] > 1:
            lines = x.around(axis)
            gaps = lines.unsqueeze(2).pad([0, 0], [step - 1, 0])
            length = (x.shape[axis] - 1) * step + 1
            spaced = gaps.reshape(lines.shape[0], -1, lines.shape[2]).slice(1, 0, length)
            x = spaced.reshape(*x.shape[:axis], length, *x.shape[axis + 1 :])
    return x


@CONVOLUTION.rule(
    "Conv",
    "its padding is spelled out",
    fault="the provider crashes on `auto_pad` when the stride exceeds the kernel",
)
def _spell_out_pads(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    if not op.attribute("auto_pad", "NOTSET").startswith("SAME"):
        return None
    windows = read_windows(op, x.shape[2:], weights.shape[2:])
    if all(w.stride <= w.span for w in windows):
        return None
    return op.again(x, weights, bias, pads=list_pads(windows), auto_pad=None)


@CONVOLUTION.rule(
    "Conv",
    "its zeros are joined on before it",
    fault="the NPU misplaces padding that is wide for the kernel or the row, or in one window",
)
def _pad_first(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    # The compiler folds a Pad into the Conv that follows it, so that one counts too.
    x, earlier = _look_behind_pad(op, x)
    lengths = tuple(n + sum(pair) for n, pair in zip(x.shape[2:], earlier, strict=True))
    windows = [
        w._replace(length=w.length - a - b, before=w.before + a, after=w.after + b)
        for w, (a, b) in zip(read_windows(op, lengths, weights.shape[2:]), earlier, strict=True)
    ]
    is_lone = math.prod(x.shape[2:]) == 1 and any(w.before + w.after for w in windows)
    is_faulty = is_lone or _is_folded_too_short(windows) or any(map(_is_misplaced, windows))
    if not is_faulty or math.prod(weights.shape[2:]) == 1:
        return None
    padded = add_border(op, x, [(0, 0), (0, 0), *((w.before, w.after) for w in windows)], x.like(0))
    return op.again(padded, weights, bias, pads=None, auto_pad=None)


@CONVOLUTION.rule(
    "Conv",
    "its stride is dropped along an axis that holds a single window",
    fault="the NPU's Conv is wrong with a stride across an image one element wide",
)
def _drop_idle_stride(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    windows = read_windows(op, x.shape[2:], weights.shape[2:])
    strides = [1 if w.before + w.length + w.after == w.span else w.stride for w in windows]
    if strides == [w.stride for w in windows]:
        return None
    return op.again(x, weights, bias, strides=strides, pads=list_pads(windows), auto_pad=None)


def _is_folded_too_short(windows: list[Window]) -> bool:
    """Whether a single row, once cut into pieces, has padding that is longer than a piece."""
    *others, row = windows
    piece, rest = divmod(row.length, _PIECES_OF_A_ROW)
    return all(w.length == 1 for w in others) and not rest and max(row.before, row.after) > piece


def _is_misplaced(w: Window) -> bool:
    if w.outputs == 1 and w.dilation > 1:
        return w.before + w.after > 0
    return w.before >= w.span or (w.outputs == 1 and 0 < w.before > w.span - w.length)


def _look_behind_pad(op: Site, x: Tensor) -> tuple[Tensor, list[tuple[int, int]]]:
    """Find the input of a Pad that puts zeros around the image `x`, and their amounts."""
    node = get_producer(x.value, "Pad")
    if node and node.attributes.get_string("mode", "constant") == "constant":
        source, pads, fill, axes = (get_input(node, index) for index in range(4))
        amounts, value = get_constant(pads), get_constant(fill) if fill else np.zeros(1)
        if source and not axes and amounts is not None and value is not None and not value.any():
            pairs = amounts.reshape(2, -1).T
            if not pairs[:2].any() and pairs.min() >= 0:
                return Tensor(op, source), [(a, b) for a, b in pairs[2:].tolist()]
    return x, [(0, 0)] * (x.rank - 2)


@CONVOLUTION.rule(
    "Conv",
    "computed with a second output channel",
    fault="the NPU's Conv from one channel to one is wrong for strides above 2",
)
def _add_channel(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    if weights.shape[:2] != (1, 1) or max(op.attribute("strides", [1])) < 3:
        return None
    return op.again(x, weights.take([0, 0]), bias and bias.take([0, 0])).slice(1, 0, 1)


@CONVOLUTION.rule(
    "Conv",
    "zeros are put between the weights in place of its dilation",
    fault="the NPU cannot dilate a Conv of volumes, or a depthwise one with a stride",
)
def _fill_dilation(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    dilations = op.attribute("dilations", [1])
    is_strided_depthwise = weights.shape[1] == 1 and max(op.attribute("strides", [1])) > 1
    if max(dilations) == 1 or not (x.rank == 5 or is_strided_depthwise):
        return None
    dense = _interleave_zeros(weights, dilations)
    if dense.size > _MAX_GROWTH * weights.size and x.rank == 5:
        raise Obstacle(
            f"the NPU cannot dilate a Conv of volumes, and dilations of {list(dilations)} are too "
            "large to fill with zeros"
        )
    return op.again(x, dense, bias, dilations=None, kernel_shape=None)


@CONVOLUTION.rule(
    "Conv",
    "its kernel is widened with a column of zeros",
    fault="the NPU's Conv of 9 by 9 with a stride of 2 is wrong from 32 channels",
)
def _widen_kernel(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    if weights.shape[2:] != (9, 9) or op.quantized:
        return None
    rows, columns = read_windows(op, x.shape[2:], weights.shape[2:])
    if (rows.stride, columns.stride) != (2, 2):
        return None
    pads = [rows.before, columns.before, rows.after, columns.after + 1]
    wider = weights.pad([0], [1])
    return op.again(x, wider, bias, pads=pads, auto_pad=None, kernel_shape=None)


@CONVOLUTION.rule(
    "Conv",
    "its stride is taken by a Slice before it",
    fault="the NPU's depthwise Conv with a kernel of one element is wrong with a stride",
)
def _slice_first(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    windows = read_windows(op, x.shape[2:], weights.shape[2:])
    if math.prod(weights.shape[1:]) > 1 or all(w.stride == 1 for w in windows):
        return None
    x = x.pad([w.before for w in windows], [w.after for w in windows])
    for axis, window in enumerate(windows, start=2):
        x = window.take_element(x, axis, 0)
    return op.again(x, weights, bias, strides=None, pads=None, auto_pad=None)


def _find_crops(op: Site, x: Tensor, weights: Tensor) -> list[tuple[int, int]]:
    """Find what a ConvTranspose cuts from each end of its full result. A negative adds zeros."""
    rank = x.rank - 2
    strides, dilations = (op.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = op.attribute("pads", [0] * 2 * rank), op.attribute("output_padding", [0] * rank)
    automatic, asked = op.attribute("auto_pad", "NOTSET"), op.attribute("output_shape")
    crops = []
    for axis, length in enumerate(x.shape[2:]):
        start, end = pads[axis], pads[axis + rank]
        if asked is not None or automatic.startswith("SAME"):
            span = (weights.shape[2 + axis] - 1) * dilations[axis] + 1
            full = (length - 1) * strides[axis] + span + extra[axis]
            total = full - asked[axis - rank] if asked else max(0, full - length * strides[axis])
            start = max(0, total // 2 if automatic == "SAME_UPPER" else total - total // 2)
            end = total - start
        crops.append((start, end - extra[axis]))
    return crops


@CONVOLUTION.rule(
    "ConvTranspose",
    "given dense weights, or written as Conv over an input with zeros between its elements",
    fault="the NPU's ConvTranspose has no dilation, and is wrong for many depthwise and 3D forms",
)
def _write_as_conv(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    rank, groups, kernel = x.rank - 2, op.attribute("group", 1), weights.shape[2:]
    strides, dilations = (op.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    crops = _find_crops(op, x, weights)
    is_uniform = len({*zip(strides, kernel, crops, strict=True)}) == 1
    is_usual = is_uniform and strides[0] <= kernel[0] <= 4
    if groups > 1 and weights.shape[1] == 1:
        is_sound = is_usual and strides[0] <= 2 and rank < 3
    else:
        is_sound = rank < 3 or (is_usual and max(crops[0]) < kernel[0])
    if is_sound and max(dilations) == 1:
        return None
    is_small = groups * weights.size <= _MOST_DENSE_WEIGHTS and weights.shape[:2] == (groups, 1)
    if is_small and rank < 3 and max(dilations) == 1 and get_constant(weights.value) is not None:
        diagonal = np.eye(groups).reshape(groups, groups, *[1] * rank)
        return op.again(x, weights * diagonal, bias, group=None)
    grouped = weights.reshape(groups, -1, weights.shape[1], math.prod(kernel))
    mirrored = grouped.transpose(0, 2, 1, 3).flip(3).reshape(groups * weights.shape[1], -1, *kernel)
    reach = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    pads = reach + [size + max(-end, 0) for size, (_, end) in zip(reach, crops, strict=True)]
    spread = _interleave_zeros(x, strides)
    y = op("Conv", spread, mirrored, bias, group=groups, dilations=dilations, pads=pads)
    for axis, (start, end) in enumerate(crops, start=2):
        y = y.slice(axis, start, y.shape[axis] - max(end, 0))
    return y


@CONVOLUTION.rule(
    "ConvTranspose",
    "its padding is spelled out, and the part that no input reaches is padded on",
    fault="the NPU misplaces the output when `output_padding` or `output_shape` extends it",
)
def _pad_output(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    crops = _find_crops(op, x, weights)
    missing = [max(-end, 0) for _, end in crops]
    is_given = op.attribute("auto_pad", "NOTSET") == "NOTSET" and not op.attribute("output_shape")
    if is_given and not any(missing):
        return None
    pads = [start for start, _ in crops] + [max(end, 0) for _, end in crops]
    changes = {"pads": pads, "auto_pad": None, "output_padding": None, "output_shape": None}
    if not any(missing):
        return op.again(x, weights, bias, **changes)
    y = op.again(x, weights, **changes).pad([0] * len(missing), missing)
    return y + bias.reshape(-1, *[1] * len(missing)) if bias else y


@CONVOLUTION.rule("Col2Im", "written as ConvTranspose")
def _col2im(op: Site, columns: Tensor, image: Tensor, block: Tensor) -> Tensor:
    lengths, kernel = tuple(op.integers(image)), tuple(op.integers(block))
    windows, area = read_windows(op, lengths, kernel), math.prod(kernel)
    blocks = columns.reshape(-1, area, *(w.outputs for w in windows))
    identity = columns.like(np.eye(area).reshape(area, 1, *kernel))
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    placed = op("ConvTranspose", blocks, identity, strides=strides, dilations=dilations)
    reached = placed.shape[2:]
    unreached = [max(0, w.before + w.length - n) for w, n in zip(windows, reached, strict=True)]
    placed = placed.pad([0] * len(windows), unreached)
    for axis, w in enumerate(windows, start=2):
        placed = placed.slice(axis, w.before, w.before + w.length)
    return placed.reshape(columns.shape[0], -1, *lengths)
