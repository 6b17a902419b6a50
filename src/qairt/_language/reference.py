"""The float model, in numpy. It holds one layer's weights at a time.

It shares no code with the graphs, so that a fault in either shows as a difference.
"""

from collections.abc import Iterator

import numpy as np

from qairt._core.tensors import Array
from qairt._language.architecture import Architecture
from qairt._language.checkpoint import Checkpoint, Layer

_ROWS_AT_ONCE = 4096
_QUERIES_AT_ONCE = 32


class FloatLayer:
    """One layer's computation. Calibration overrides `note` and `project`."""

    def __init__(self, architecture: Architecture, weights: Layer) -> None:
        self.architecture, self.weights = architecture, weights

    def note(self, role: str, x: Array) -> Array:
        return x

    def project(self, role: str, x: Array, residual: Array | None = None) -> Array:
        """Multiply by the weights of `role`. The result is about to be added to `residual`."""
        return multiply(x, self.weights[role]) + self.weights.get(f"{role}.bias", 0)

    def run(self, x: Array, start: int = 0, cache: Array | None = None) -> Array:
        """Run [texts, tokens, width] from a position. `cache` has earlier keys and values."""
        note = self.note
        x = note("middle", x + note("o", self.project("o", self._run_heads(x, start, cache), x)))
        return note("output", x + note("down", self.project("down", self._run_gates(x), x)))

    def _run_heads(self, x: Array, start: int, cache: Array | None) -> Array:
        note, end = self.note, start + x.shape[1]
        normal = self._normalize("attention_norm", x)
        queries, keys, values = (self._make_heads(role, normal) for role in "qkv")
        queries = note("queries", self._rotate(queries, start))
        keys, values = note("keys", self._rotate(keys, start)), note("values", values)
        if cache is not None:
            cache[..., start:end, :] = keys, values
            keys, values = cache[..., :end, :].astype(x.dtype)
        return note("context", self._attend(queries, keys, values, start))

    def _run_gates(self, x: Array) -> Array:
        """These are the largest tensors of a calibration, so they are changed in place."""
        note, normal = self.note, self._normalize("mlp_norm", x)
        gated = note("gate", self.project("gate", normal))
        for text in gated:
            text *= 0.5 + 0.5 * np.tanh(0.5 * text)
        note("silu", gated)
        gated *= note("up", self.project("up", normal))
        return note("gated", gated)

    def _normalize(self, role: str, x: Array) -> Array:
        return self.note(role, normalize(x, self.architecture.epsilon) * self.weights[role])

    def _make_heads(self, role: str, x: Array) -> Array:
        """Give [texts, heads of keys, heads for each of those, tokens, head size]."""
        arch, y = self.architecture, self.note(role, self.project(role, x))
        heads = y.reshape(*y.shape[:2], arch.kv_heads, -1, arch.head_size).transpose(0, 2, 3, 1, 4)
        return self._normalize(f"{role}_norm", heads) if f"{role}_norm" in self.weights else heads

    def _rotate(self, x: Array, start: int) -> Array:
        tables = self.architecture.make_rotations(start + x.shape[-2])
        (cos, sin), (first, second) = (table[start:] for table in tables), np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def _attend(self, queries: Array, keys: Array, values: Array, start: int) -> Array:
        parts, count = [], queries.shape[-2]
        for first in range(0, count, _QUERIES_AT_ONCE):
            last = min(first + _QUERIES_AT_ONCE, count)
            some = queries[..., first:last, :]
            scores = self.note("scores", some @ keys[..., : start + last, :].swapaxes(-1, -2))
            is_future = np.arange(start + last) > start + np.arange(first, last)[:, None]
            scores = np.where(is_future, -np.inf, scores)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            parts.append(shares @ values[..., : start + last, :] / shares.sum(-1, keepdims=True))
        return np.concatenate(parts, -2).transpose(0, 3, 1, 2, 4).reshape(len(queries), count, -1)


def normalize(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


def multiply(x: Array, matrix: Array) -> Array:
    """Multiply by a matrix with a row for each output, in one call of the BLAS."""
    return np.asarray(x.reshape(-1, x.shape[-1]) @ matrix.T).reshape(*x.shape[:-1], -1)


def read_in_blocks(checkpoint: Checkpoint, role: str) -> Iterator[Array]:
    tokens = range(checkpoint.architecture.vocabulary)
    for start in tokens[::_ROWS_AT_ONCE]:
        yield checkpoint.read_table(role, tokens[start : start + _ROWS_AT_ONCE])


def embed(checkpoint: Checkpoint, tokens: Array) -> Array:
    x = np.empty((*tokens.shape, checkpoint.architecture.width), np.float32)
    for index, block in enumerate(read_in_blocks(checkpoint, "embeddings")):
        is_here = tokens // _ROWS_AT_ONCE == index
        x[is_here] = block[tokens[is_here] % _ROWS_AT_ONCE]
    return x


def run_layers(
    checkpoint: Checkpoint, tokens: Array, start: int = 0, caches: Array | None = None
) -> Array:
    """Run [texts, tokens] through all layers."""
    x = embed(checkpoint, tokens)
    for index in range(checkpoint.architecture.layers):
        layer = FloatLayer(checkpoint.architecture, checkpoint.read_layer(index))
        x = layer.run(x, start, None if caches is None else caches[index])
    return x


def compute_logits(checkpoint: Checkpoint, hidden: Array) -> Array:
    x = normalize(hidden, checkpoint.architecture.epsilon) * checkpoint.read_last_norm()
    return np.concatenate([multiply(x, block) for block in read_in_blocks(checkpoint, "head")], -1)
