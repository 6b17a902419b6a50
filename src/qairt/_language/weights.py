"""A model's weights as its graphs take them: in floats, or rounded and with ranges."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array, Quantization
from qairt._language.architecture import Architecture
from qairt._language.checkpoint import Checkpoint, Layer
from qairt._language.reference import FloatLayer, compute_logits, embed, read_in_blocks

EMBEDDINGS_PEAK = "-1.output"
"""The embeddings count as the output of a layer before the first."""

# A quarter of fp16's range, since other texts reach further than the one that was measured.
_SAFE_PEAK = 2.0**14
_SHRINKING = ("o", "o.bias", "up", "up.bias", "down.bias")


class Weights(ABC):
    """What the graphs of one precision are written from."""

    architecture: Architecture
    epsilon: float
    """Of the norms between layers."""
    key: str
    """Stands for all of it in a cache key."""
    peaks: Mapping[str, float] | None = None
    """Of a quantized model, the largest magnitude that each tensor holds, such as `3.gate`."""

    @abstractmethod
    def read_layer(self, index: int) -> Layer:
        """Read a layer. A rounded matrix holds its steps, and `<role>.scale` their sizes."""

    @abstractmethod
    def read_last_norm(self) -> Array:
        """Read the gains of the norm before the head."""

    @abstractmethod
    def read_head(self) -> Iterator[tuple[Array, Array | None]]:
        """Read the matrix of the logits in blocks of rows, with their scales if it is rounded."""

    @abstractmethod
    def read_embeddings(self) -> Iterator[Array]:
        """Read the table in blocks of rows, as real numbers."""


def encode_peak(peak: float, dtype: type[np.unsignedinteger] = np.uint16) -> Quantization:
    """Give the symmetric encoding that reaches a magnitude."""
    half = np.iinfo(dtype).max // 2
    return Quantization(float(np.float32(max(peak, 1e-4) / half)), -half - 1, np.dtype(dtype))


class PeakLayer(FloatLayer):
    """A layer that remembers the largest magnitude of each of its tensors."""

    def __init__(self, architecture: Architecture, weights: Layer) -> None:
        super().__init__(architecture, weights)
        self.peaks: dict[str, float] = {}

    def note(self, role: str, x: Array) -> Array:
        # A pair's length bounds both its numbers, at whatever position RoPE turns it.
        sizes = np.hypot(*np.split(x, 2, -1)) if role in ("queries", "keys") else x
        self.peaks[role] = float(np.max([sizes.max(), -sizes.min(), self.peaks.get(role, 0)]))
        return x


def run_probe(checkpoint: Checkpoint, tokens: Array) -> tuple[Array, float]:
    """Give a text's logits, and the power of two that keeps sums between layers within fp16."""
    x, peak = embed(checkpoint, tokens[None]), _SAFE_PEAK
    with np.errstate(all="ignore"):
        for index in range(checkpoint.architecture.layers):
            layer = PeakLayer(checkpoint.architecture, checkpoint.read_layer(index))
            x = layer.run(x)
            peak = max(peak, *(layer.peaks[r] for r in ("o", "middle", "gated", "down", "output")))
        logits = compute_logits(checkpoint, x[0])
    if not np.isfinite(logits).all():
        raise ArgumentError(
            f"The logits of {checkpoint.name!r} hold NaN or infinity even in float32, so some of "
            "its weights do. Download or save the model again."
        )
    return logits, float(2.0 ** -math.ceil(math.log2(peak / _SAFE_PEAK)))


class FloatWeights(Weights):
    """The checkpoint's own, with the sums between layers times `shrinkage`, which norms undo."""

    def __init__(self, checkpoint: Checkpoint, key: str, shrinkage: float) -> None:
        self._checkpoint, self.key, self._shrinkage = checkpoint, key, shrinkage
        self.architecture = checkpoint.architecture
        self.epsilon = self.architecture.epsilon * shrinkage**2

    def read_layer(self, index: int) -> Layer:
        layer = self._checkpoint.read_layer(index)
        return layer | {role: layer[role] * self._shrinkage for role in _SHRINKING if role in layer}

    def read_last_norm(self) -> Array:
        return self._checkpoint.read_last_norm()

    def read_head(self) -> Iterator[tuple[Array, None]]:
        return ((rows, None) for rows in read_in_blocks(self._checkpoint, "head"))

    def read_embeddings(self) -> Iterator[Array]:
        return (rows * self._shrinkage for rows in read_in_blocks(self._checkpoint, "embeddings"))
