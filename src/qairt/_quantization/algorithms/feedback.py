"""Rounding that passes each weight's error on to those that are not rounded yet.

Arrays are [groups, inputs, outputs], and the Hessian H is [groups, inputs, inputs]. With H = U U'
for an upper U, an output's error is |U'(weights - rounded)|, which is made small term by term.
"""

import numpy as np

from qairt._core.tensors import Array

_BLOCK = 128


def round_with_feedback(hessian: Array, weights: Array, scales: Array, bits: int) -> Array:
    """Give the weights' steps. `hessian` is used up."""
    # The weights that matter most go first, while most others can still make up for them.
    order = np.argsort(-np.einsum("gii->i", hessian))
    for axis in (1, 2):
        hessian[:] = hessian.take(order[::-1], axis)
    lower = _factor(hessian)[:, ::-1, ::-1].swapaxes(1, 2)
    return _round(lower, weights[:, order], scales[:, order], bits)[:, np.argsort(order)]


def _factor(matrix: Array) -> Array:
    """Leave Cholesky's factor in the lower triangle. numpy's makes three copies in float64."""
    for start in range(0, matrix.shape[1], _BLOCK):
        part = slice(start, start + _BLOCK)
        panel = matrix[:, start:, part]
        panel -= matrix[:, start:, :start] @ matrix[:, part, :start].swapaxes(1, 2)
        corner = panel[:, :_BLOCK] = np.linalg.cholesky(panel[:, :_BLOCK])
        panel[:, _BLOCK:] = panel[:, _BLOCK:] @ np.linalg.inv(corner).swapaxes(1, 2)
    return matrix


def _round(lower: Array, weights: Array, scales: Array, bits: int) -> Array:
    """Round in the order of the inputs. `lower` is U'."""
    size, top = weights.shape[1], 2 ** (bits - 1)
    steps, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, size, _BLOCK):
        rows = np.ascontiguousarray(lower[:, start : start + _BLOCK])
        earlier = rows[:, :, :start] @ errors[:, :start]
        for index in range(start, min(size, start + _BLOCK)):
            row, scale = rows[:, index - start], scales[:, index]
            nearer = (row[:, None, start:index] @ errors[:, start:index])[:, 0]
            aim = weights[:, index] + (earlier[:, index - start] + nearer) / row[:, index, None]
            steps[:, index] = np.rint(aim / scale).clip(-top, top - 1)
            errors[:, index] = weights[:, index] - steps[:, index] * scale
    return steps
