"""Fourier transforms as products with their basis, which is how the NPU computes them fastest."""

import numpy as np

from qairt._core.tensors import Array
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

FOURIER = RuleSet("rewrite-fourier")

# The basis grows with the square of the length: 32 MB in fp16 here, for a one-sided transform.
_LONGEST = 4096


def _make_basis(samples: int, bins: int, length: int, sign: int) -> Array:
    """Make a real matrix that does the complex product: [samples, 2, bins, 2]."""
    if length > _LONGEST:
        raise Obstacle(
            f"its length is {length}, and the NPU, which has no FFT, can afford {_LONGEST}",
            "Compute this transform before or after the model.",
        )
    angle = sign * 2 * np.pi / length * (np.outer(range(samples), range(bins)) % length)
    cos, sin = np.cos(angle, dtype=np.float32), np.sin(angle, dtype=np.float32)
    return np.stack([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)], 1)


@FOURIER.rule("DFT", "written as a product with its basis")
def _dft(op: Site, x: Tensor, size: Tensor | None, axis_input: Tensor | None) -> Tensor:
    default_axis = -2 if op.opset >= 20 else 1
    axis = op.integers(axis_input)[0] if axis_input else op.attribute("axis", default_axis)
    axis %= x.rank
    inverse, one_sided = op.attribute("inverse", 0), op.attribute("onesided", 0)
    given, to_real = x.shape[axis], inverse and one_sided
    length = op.integers(size)[0] if size else 2 * (given - 1) if to_real else given
    half = length // 2 + 1
    samples = min(given, half if to_real else length)
    bins = half if one_sided and not inverse else length

    basis = _make_basis(samples, bins, length, 1 if inverse else -1)[:, : x.shape[-1]]
    if to_real:
        # Each frequency also stands for its mirror image, unless it is its own.
        counts = np.where(2 * np.arange(samples) % length == 0, 1, 2)
        basis = basis[..., :1] * counts.reshape(-1, 1, 1, 1)
    if inverse:
        basis = basis / length
    lines = x.slice(axis, 0, samples).move_axis(axis, -2)
    rows = lines.reshape(-1, samples * x.shape[-1])
    # Between these Reshapes, a MatMul fails to compile for some sizes.
    product = op("Gemm", rows, x.like(basis.reshape(rows.shape[1], -1)))
    return product.reshape(*lines.shape[:-2], bins, -1).move_axis(-2, axis)


@FOURIER.rule("STFT", "written as Conv with its basis", fault="the provider crashes on STFT")
def _stft(
    op: Site, x: Tensor, step: Tensor, window: Tensor | None, size: Tensor | None
) -> Tensor | None:
    if size is None and window is None:
        return None
    length = op.integers(size)[0] if size else window.size if window else 0
    bins = length // 2 + 1 if op.attribute("onesided", 1) else length
    signal = x.reshape(*x.shape[:2], -1).transpose(0, 2, 1)
    basis = _make_basis(length, bins, length, -1)[:, : signal.shape[1]].transpose(2, 3, 1, 0)
    filters = x.like(basis.reshape(2 * bins, -1, length)) * (window or 1)
    frames = op("Conv", signal, filters, strides=op.integers(step))
    return frames.transpose(0, 2, 1).reshape(x.shape[0], -1, bins, 2)
