"""AffineGrid, and GridSample in the modes and ranks that the NPU lacks."""

import itertools

import numpy as np

from qairt._graph.builder import Operand, Tensor
from qairt._graph.rules import RuleSet, Site

SAMPLING = RuleSet("rewrite-sampling")

_CUBIC_COEFFICIENT = -0.75


@SAMPLING.rule("AffineGrid", "written as MatMul with the coordinates")
def _affine_grid(op: Site, transform: Tensor, size: Tensor) -> Tensor:
    batch, _, *lengths = op.integers(size)
    axes = [
        np.linspace(-1, 1, n) * (1 if op.attribute("align_corners", 0) else (n - 1) / n)
        for n in lengths
    ]
    coordinates = np.meshgrid(*axes, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(lengths)]).reshape(len(lengths) + 1, -1)
    return (transform @ points).transpose(0, 2, 1).reshape(batch, *lengths, len(lengths))


@SAMPLING.rule(
    "GridSample",
    "written as Gathers of the neighbouring pixels",
    fault="the NPU's GridSample is right only for linear sampling of images",
)
def _grid_sample(op: Site, x: Tensor, grid: Tensor) -> Tensor | None:
    mode = op.attribute("mode", "linear").removeprefix("bi")
    if (mode == "linear" and x.rank == 4) or not x.is_float:
        return None
    batch, channels, *lengths = x.shape
    pixels = x.reshape(batch, channels, -1).transpose(0, 2, 1).reshape(-1, channels)
    # The grid lists a point's coordinates from the last axis to the first.
    coordinates = grid.cast(x.dtype).reshape(batch, -1, len(lengths)).split(2, len(lengths))[::-1]
    taps = [_list_taps(op, mode, *pair) for pair in zip(coordinates, lengths, strict=True)]

    terms = []
    for corner in itertools.product(*taps):
        row = op.constant(np.arange(batch).reshape(-1, 1, 1), np.int32)
        weight: Operand = 1
        for length, (index, share) in zip(lengths, corner, strict=True):
            row = row * length + index
            weight = weight * share
        terms.append(pixels.take(row.reshape(batch, -1)) * weight)
    return sum(terms[1:], terms[0]).transpose(0, 2, 1).reshape(batch, channels, *grid.shape[1:-1])


def _list_taps(
    op: Site, mode: str, coordinate: Tensor, length: int
) -> list[tuple[Tensor, Operand]]:
    """List the indices along one axis that a point reads, and their weights."""
    extent = length - 1 if op.attribute("align_corners", 0) else length
    position = coordinate * (extent / 2) + (length - 1) / 2
    # A cubic's taps are each brought inside; the other modes move the point itself.
    if mode != "cubic":
        position = _bring_inside(op, position, length, extent)
    taps: list[tuple[Tensor, Operand]]
    if mode == "nearest":
        taps = [(op("Round", position), 1)]
    else:
        below = op("Floor", position)
        t = position - below
        if mode == "linear":
            taps = [(below, 1 - t), (below + 1, t)]
        else:
            weights = _weigh_far(t), _weigh_near(t), _weigh_near(1 - t), _weigh_far(1 - t)
            taps = [
                (_bring_inside(op, below + offset, length, extent), weight)
                for offset, weight in enumerate(weights, start=-1)
            ]

    inside = []
    for tap, weight in taps:
        # Quantized arithmetic may miss a whole number by a step.
        whole = op("Round", tap).cast(np.int32) if op.awaits_quantizing else tap
        index = whole.clip(0, length - 1)
        if op.attribute("padding_mode", "zeros") == "zeros":
            weight = index.equals(whole).cast(tap.dtype) * weight
        inside.append((index.cast(np.int32), weight))
    return inside


def _bring_inside(op: Site, position: Tensor, length: int, extent: int) -> Tensor:
    padding = op.attribute("padding_mode", "zeros")
    if padding == "reflection" and extent:
        edge = (length - 1 - extent) / 2
        offset = position - edge
        position = abs(offset - op("Round", offset / (2 * extent)) * (2 * extent)) + edge
    return position if padding == "zeros" else position.clip(0, length - 1)


def _weigh_near(t: Tensor) -> Tensor:
    """Compute the cubic's weight at a distance of t."""
    return (t * (_CUBIC_COEFFICIENT + 2) - (_CUBIC_COEFFICIENT + 3)) * t * t + 1


def _weigh_far(t: Tensor) -> Tensor:
    """Compute the cubic's weight at a distance of 1 + t."""
    rest = 1 - t
    return t * rest * rest * _CUBIC_COEFFICIENT
