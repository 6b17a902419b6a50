"""Inputs for a model whose user gave none."""

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array, GraphSpec, TensorSpec


def make_random_inputs(graph: GraphSpec) -> dict[str, Array]:
    """Make up inputs. Open dimensions are 1, and integers 0 or 1: a valid index or mask."""
    generator = np.random.default_rng(0)

    def draw(tensor: TensorSpec) -> Array:
        if tensor.shape is None or tensor.dtype.kind not in "biuf":
            raise ArgumentError(
                f"Cannot make up values for {tensor}. Give --input, or `samples` in Python."
            )
        shape = [size if isinstance(size, int) else 1 for size in tensor.shape]
        if tensor.dtype.kind != "f" and tensor.quantization:
            limits = np.iinfo(tensor.dtype)
            return generator.integers(limits.min, limits.max, shape).astype(tensor.dtype)
        if tensor.dtype.kind != "f":
            return generator.integers(0, 2, shape).astype(tensor.dtype)
        if encoding := tensor.quantization:
            low, high = find_real_range(encoding)
            drawn = generator.normal((low + high) / 2, (high - low) / 6, shape)
            return np.asarray(np.clip(drawn, low, high), tensor.dtype)
        return np.asarray(generator.standard_normal(shape), tensor.dtype)

    return {tensor.name: draw(tensor) for tensor in graph.inputs}
