"""Where the windows of a convolution or a pooling lie."""

from typing import NamedTuple

import numpy as np

from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.site import Site


class Window(NamedTuple):
    """The windows along one axis."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How far the last window passes the end. With `ceil_mode` that can exceed `after`."""
        return max(0, (self.outputs - 1) * self.stride + self.span - self.before - self.length)

    def list_positions(self) -> Array:
        """List the position that each element of each window reads; outside means padding."""
        starts = np.arange(self.outputs)[:, None] * self.stride - self.before
        return np.asarray(starts + np.arange(self.kernel) * self.dilation)

    def take_element(self, padded: Tensor, axis: int, index: int) -> Tensor:
        """Take one element of every window."""
        start = index * self.dilation
        return padded.slice(axis, start, start + (self.outputs - 1) * self.stride + 1, self.stride)


def read_windows(op: Site, lengths: tuple[int, ...], kernel: tuple[int, ...]) -> list[Window]:
    rank = len(lengths)
    strides, dilations = (op.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads, automatic = op.attribute("pads", [0] * 2 * rank), op.attribute("auto_pad", "NOTSET")
    windows = []
    for axis, length in enumerate(lengths):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = (pads[axis], pads[axis + rank]) if automatic == "NOTSET" else (0, 0)
        if automatic.startswith("SAME"):
            total = max(0, (length - 1) // stride * stride + span - length)
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            after = total - before
        room = before + length + after - span
        count = room // stride + 1
        if op.attribute("ceil_mode", 0) and room % stride and count * stride < before + length:
            count += 1
        windows.append(Window(length, kernel[axis], stride, dilations[axis], before, after, count))
    return windows


def list_pads(windows: list[Window]) -> list[int]:
    """Spell out the padding of these windows as the attribute `pads`."""
    return [w.before for w in windows] + [w.after for w in windows]
