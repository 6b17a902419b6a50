"""Operators that pad, join or rearrange a tensor."""

import itertools

import numpy as np

from qairt._core import operator_traits as traits
from qairt._graph.graphs import get_op
from qairt._graph.rules import RuleSet, Site, Tensor

LAYOUT = RuleSet("rewrite-layout")

# Up to so many, slices of an image are joined sooner than its elements are gathered.
_MOST_SLICES = 9


def read_padding(op: Site, x: Tensor, pads: Tensor, axes: Tensor | None) -> list[tuple[int, int]]:
    """Read what a Pad node adds before and after each axis."""
    amounts = op.integers(pads)
    chosen = op.integers(axes) if axes else range(x.rank)
    padding = [(0, 0)] * x.rank
    for index, axis in enumerate(chosen):
        padding[axis] = amounts[index], amounts[index + len(chosen)]
    return padding


def _crop(x: Tensor, padding: list[tuple[int, int]]) -> tuple[Tensor, list[tuple[int, int]]]:
    """Apply the negative amounts of a padding, and return the rest."""
    for axis, (before, after) in enumerate(padding):
        x = x.slice(axis, max(-before, 0), x.shape[axis] - max(-after, 0))
    return x, [(max(before, 0), max(after, 0)) for before, after in padding]


@LAYOUT.rule(
    "Pad",
    "the border is read with Slice or Gather",
    fault="the NPU pads rightly only with a constant or a short reflection",
)
def _pad_from_contents(
    op: Site, x: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None
) -> Tensor | None:
    mode = op.attribute("mode", "constant")
    if mode == "constant":
        return None
    padding = read_padding(op, x, pads, axes)
    is_short = all(0 <= min(p) <= max(p) < n for p, n in zip(padding, x.shape, strict=True))
    if mode == "reflect" and is_short and x.is_float and x.rank <= 4 and not axes:
        return None
    x, padding = _crop(x, padding)
    for axis, amounts in enumerate(padding):
        positions = np.pad(np.arange(x.shape[axis]), amounts, mode)
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        if axis > 1 and x.rank == 4 and x.is_float and len(runs) <= _MOST_SLICES:
            x = op.concat([x.slice(axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)
        else:
            x = x.take(positions, axis)
    return x


@LAYOUT.rule("Pad", "written with Slice and Concat")
def _pad_with_constant(
    op: Site, x: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None
) -> Tensor | None:
    if op.attribute("mode", "constant") != "constant" or x.size == 0:
        return None
    padding = read_padding(op, x, pads, axes)
    fill = fill if fill and fill.size else None
    is_native = x.is_float and (fill is None or fill.constant is not None)
    if is_native and not axes and min(map(min, padding), default=0) >= 0:
        return None
    filler = fill or x.like(0)
    if any(max(-a, 0) + max(-b, 0) >= n for (a, b), n in zip(padding, x.shape, strict=True)):
        return filler.expand(*(a + n + b for (a, b), n in zip(padding, x.shape, strict=True)))
    x, padding = _crop(x, padding)
    if is_native:
        before, after = zip(*padding, strict=True)
        return x.pad(before, after, op.known(fill).item() if fill else 0)
    return add_border(op, x, padding, filler)


def add_border(op: Site, x: Tensor, padding: list[tuple[int, int]], filler: Tensor) -> Tensor:
    """Pad as Concat, which takes any type and value."""
    for axis, amounts in enumerate(padding):
        left, right = (
            [filler.expand(*x.shape[:axis], amount, *x.shape[axis + 1 :])] if amount else []
            for amount in amounts
        )
        x = op.concat([*left, x, *right], axis)
    return x


@LAYOUT.rule(
    "Pad",
    "written as Concat",
    fault="the NPU leaves stale values in padding that only follows its innermost axis",
)
def _pad_by_concat(
    op: Site, x: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None
) -> Tensor | None:
    if op.attribute("mode", "constant") != "constant" or op.quantized or x.size == 0:
        return None
    padding = read_padding(op, x, pads, axes)
    # The provider may make any axis the innermost, but of an image it is always the channels.
    result = op.node.outputs[0]
    readers = map(get_op, result.consumers())
    is_image = not result.is_graph_output() and traits.IMAGE_FILTERS.issuperset(readers)
    if not any(before == 0 < after for before, after in (padding[1:2] if is_image else padding)):
        return None
    return add_border(op, *_crop(x, padding), fill if fill and fill.size else x.like(0))


@LAYOUT.rule(
    "Tile",
    "an axis of one element is repeated with Expand",
    fault="the NPU may drop a Tile of an axis of one element that comes before arithmetic",
)
def _expand_first(op: Site, x: Tensor, _: Tensor) -> Tensor | None:
    shape = op.outputs[0].shape
    widened = tuple(new if old == 1 else old for old, new in zip(x.shape, shape, strict=True))
    if widened == x.shape or not x.is_float or op.quantized or x.size == 0:
        return None
    x = x.expand(*widened)
    repeats = [new // old for old, new in zip(widened, shape, strict=True)]
    return x if widened == shape else op.again(x, repeats)


@LAYOUT.rule("Concat", "its empty inputs are dropped")
def _concat(op: Site, *parts: Tensor) -> Tensor | None:
    filled = [part for part in parts if part.size]
    return op.concat(filled, op.attribute("axis")) if 0 < len(filled) < len(parts) else None


@LAYOUT.rule("Split", "written as Slices, without its empty parts")
def _split(op: Site, x: Tensor, *_: Tensor | None) -> list[Tensor | None] | None:
    empty = [index for index, part in enumerate(op.outputs) if not part.size]
    if not empty or any(map(op.wants, empty)):
        return None
    axis = op.attribute("axis", 0)
    bounds = itertools.accumulate((part.shape[axis] for part in op.outputs), initial=0)
    return [x.slice(axis, a, b) if a < b else None for a, b in itertools.pairwise(bounds)]


@LAYOUT.rule(
    "SpaceToDepth", "written as Transpose", fault="the NPU's SpaceToDepth ignores the mode CRD"
)
def _space_to_depth(op: Site, x: Tensor) -> Tensor | None:
    if op.attribute("mode", "DCR") == "DCR":
        return None
    block = op.attribute("blocksize")
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch * channels, height // block, block, width // block, block)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(batch, -1, height // block, width // block)
