"""Quantizes a model layer by layer, with the quantizer's encodings and its rounding by feedback.

All graphs and binaries must agree on every encoding, so these are chosen before any is written.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from qairt._core.cache import Entry, find_or_build, make_key
from qairt._core.digests import digest_bytes
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._formats.encodings import Encoding
from qairt._language.architecture import Architecture
from qairt._language.balancing import level_channels, make_rotation, rotate_layer
from qairt._language.calibration_texts import tokenize_texts, write_texts
from qairt._language.checkpoint import Checkpoint, Layer
from qairt._language.reference import embed, multiply, normalize, read_in_blocks
from qairt._language.text import Tokenizer
from qairt._language.weights import EMBEDDINGS_PEAK, PeakLayer, Weights
from qairt._quantization.algorithms.feedback import round_with_feedback
from qairt._quantization.ranges import encode_blocks, encode_weight

# These have few weights, and lose the most at 4 bits.
_ALWAYS_8_BITS = ("k", "v")
# Other texts reach further. That costs 16 bits little, while 8 have none to spare.
_HEADROOM = 1.5
# A hidden score saturates at the lowest, which must be this far under any other.
_SCORE_GAP = 20.0
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.02, 0.05
# How much of the earlier layers' error a matrix is fitted to undo. All of it would overfit.
_CORRECTION = 0.5
_TEXTS_FOR_RANGES = 16
_BLOCK = 32
# As many channels as the NPU handles at once. As one block, even 4-bit weights take the highest
# of 8 bits, so they suffer less from its dropping a sum's lowest.
_OUTLIERS, _OUTLIER_RATIO = 32, 4

_Groups: TypeAlias = dict[str, Array | slice]
"""Some of a matrix's input channels, by the role of the matrix that they become."""


class _FittingLayer(PeakLayer):
    """Rounds each matrix when it is first used, on the inputs that the rounded model gives it.

    The first half of the texts runs with float weights and the second, which repeats it, with the
    rounded ones.
    """

    def __init__(self, architecture: Architecture, weights: Layer, bits: int) -> None:
        super().__init__(architecture, weights)
        self._bits = bits
        self.rounded = dict(weights)

    def project(self, role: str, x: Array, residual: Array | None = None) -> Array:
        matrix, half = self.weights[role], len(x) // 2
        result = multiply(x, matrix)
        hessian, aim = _fit(matrix, x, result, residual)
        groups: _Groups = self._set_outliers_apart(x) if role == "down" else {role: slice(None)}
        del self.rounded[role]
        rounded = self._round(hessian, aim, groups, 8 if role in _ALWAYS_8_BITS else self._bits)
        for name in groups.keys() - {role}:
            for text in x:
                some = self.note(f"{name}_input", text[:, groups[name]])
                self.note(name, multiply(some, rounded[:, groups[name]]))
        result[half:] = multiply(x[half:], rounded)
        result += self.weights.get(f"{role}.bias", 0)
        return result

    def _round(self, hessian: Array, aim: Array, groups: _Groups, bits: int) -> Array:
        """Keep each group as a matrix with its own scales, and give the whole in real numbers."""
        encodings = {name: _encode(aim[:, channels], bits) for name, channels in groups.items()}
        scales = np.empty_like(aim)
        for name, channels in groups.items():
            own, shape = encodings[name], aim[:, channels].shape
            scales[:, channels] = own.spread_scales(shape, 0) * own.spread_factors(shape, 0)
        steps = round_with_feedback(hessian[None], aim.T[None], scales.T[None], bits)[0].T
        rounded: Array = steps * scales
        for name, channels in groups.items():
            scale = encodings[name].scale
            stored = np.rint(rounded[:, channels] / scale[:, None]).astype(np.int8)
            self.rounded |= {name: stored, f"{name}.scale": scale}
        return rounded

    def _set_outliers_apart(self, x: Array) -> _Groups:
        """Give the MLP's few huge channels a matrix of their own, and move them to the end.

        The NPU's product is only as exact as a share of its range, which they would stretch.
        """
        rounded, peaks = self.rounded, np.maximum(x.max((0, 1)), -x.min((0, 1)))
        order = np.argsort(peaks)
        usual, huge = order[:-_OUTLIERS], order[-_OUTLIERS:]
        if not usual.size or peaks.max() < _OUTLIER_RATIO * peaks[usual[-1]]:
            return {"down": slice(None)}
        for name in [name for name in rounded if name.partition(".")[0] in ("gate", "up")]:
            rounded[name] = rounded[name][order]
        return {"down_usual": usual, "down_huge": huge}


def _fit(matrix: Array, x: Array, product: Array, residual: Array | None) -> tuple[Array, Array]:
    """Give the Hessian of the rounded model's inputs, and the matrix that is best for those."""
    (wanted, found), rows = np.split(product, 2), x[len(x) // 2 :]
    error = wanted - found
    if residual is not None:
        before, drifted = np.split(residual, 2)
        # The next norm divides by this, so a token with a huge sum counts no more than others.
        size = np.sqrt(np.square(before + wanted).mean(-1, keepdims=True)) + 1e-12
        error, rows = (error + before - drifted) / size, rows / size
    rows, error = (each.reshape(-1, each.shape[-1]) for each in (rows, error))
    hessian, trust = rows.T @ rows, min(len(rows) / rows.shape[1] / 4, 1)
    damping = _DAMPING + _DAMPING_FOR_FEW_ROWS * (1 - trust)
    hessian[np.diag_indices(len(hessian))] += damping * hessian.diagonal().mean() or 1
    return hessian, matrix + _CORRECTION * trust * np.linalg.solve(hessian, rows.T @ error).T


def _encode(matrix: Array, bits: int) -> Encoding:
    """Give 4 bits a scale for each block where the NPU takes that. Compiling finds the blocks."""
    if bits == 4 and matrix.shape[1] % _BLOCK == 0:
        return encode_blocks(matrix, 0, _BLOCK)
    return encode_weight(matrix, bits, 0)


class RoundedWeights(Weights):
    """What `calibrate` has left in the cache."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry) -> None:
        self._checkpoint, self._entry = checkpoint, entry
        self.architecture, self.epsilon = checkpoint.architecture, checkpoint.architecture.epsilon
        self.key, self.peaks = entry.key, entry.facts

    def read_layer(self, index: int) -> Layer:
        from ml_dtypes import int4

        with np.load(self._entry.folder / f"{index}.npz") as file:
            layer = dict(file)
        # numpy's files have no type of 4 bits.
        matrices = (role for role in layer if f"{role}.scale" in layer)
        narrow = (role for role in matrices if -8 <= layer[role].min() <= layer[role].max() < 8)
        return layer | {role: layer[role].astype(int4) for role in narrow}

    def read_last_norm(self) -> Array:
        return np.ones(self.architecture.width, np.float32)

    def read_head(self) -> Iterator[tuple[Array, Array]]:
        """Round to the nearest of 8 bits, which is as good as floats."""
        for rows in _rotate_head(self._checkpoint):
            encoding = encode_weight(rows, 8, 0)
            yield encoding.steps(rows, 0).astype(np.int8), encoding.scale

    def read_embeddings(self) -> Iterator[Array]:
        turn = make_rotation(self.architecture.width)
        return (rows @ turn for rows in read_in_blocks(self._checkpoint, "embeddings"))


def calibrate(
    checkpoint: Checkpoint, tokenizer: Tokenizer, key: str, bits: int, texts: Sequence[str] | None
) -> RoundedWeights:
    """Quantize through the cache. `key` stands for the checkpoint and its tokenizer."""
    if texts is None:
        key = make_key("texts", key, tokenizer.conventions)
        own = find_or_build(key, lambda _: {"tokens": write_texts(checkpoint, tokenizer).tolist()})
        tokens = np.array(own.facts["tokens"])
    else:
        tokens = tokenize_texts(tokenizer, texts, checkpoint.architecture.vocabulary)
    key = make_key("round", key, bits, digest_bytes(tokens.tobytes()))
    entry = find_or_build(key, lambda folder: _round_model(checkpoint, tokens, bits, folder))
    return RoundedWeights(checkpoint, entry)


def _round_model(checkpoint: Checkpoint, tokens: Array, bits: int, folder: Path) -> dict[str, Any]:
    """Write each layer's weights, and give the peak of each tensor."""
    arch, turn = checkpoint.architecture, make_rotation(checkpoint.architecture.width)
    tables = (np.abs(rows @ turn).max() for rows in read_in_blocks(checkpoint, "embeddings"))
    peaks = {EMBEDDINGS_PEAK: float(max(tables))}
    x = np.tile(embed(checkpoint, tokens) @ turn, (2, 1, 1))
    for index in track(range(arch.layers), f"Quantizing {checkpoint.name}", arch.layers):
        weights = rotate_layer(arch, checkpoint.read_layer(index))
        weights = level_channels(arch, weights, x[: min(len(tokens), _TEXTS_FOR_RANGES)])
        layer = _FittingLayer(arch, weights, bits)
        x = layer.run(x)
        np.savez(folder / f"{index}.npz", **layer.rounded)  # type: ignore[arg-type]
        peaks |= {f"{index}.{role}": _HEADROOM * peak for role, peak in layer.peaks.items()}
        peaks |= {f"{index}.cached_{role}": layer.peaks[role] for role in ("keys", "values")}
        peaks[f"{index}.scores"] += _SCORE_GAP
    x = normalize(x[len(tokens) :], arch.epsilon)
    logits = (multiply(text, rows) for rows in _rotate_head(checkpoint) for text in x)
    own = {"head_norm": np.abs(x).max(), "head": max(np.abs(each).max() for each in logits)}
    return peaks | {f"{arch.layers}.{role}": _HEADROOM * float(peak) for role, peak in own.items()}


def _rotate_head(checkpoint: Checkpoint) -> Iterator[Array]:
    """Give the last matrix in blocks of rows, for the rotated space and with its norm's gains."""
    gains, turn = checkpoint.read_last_norm(), make_rotation(checkpoint.architecture.width)
    return (rows * gains @ turn for rows in read_in_blocks(checkpoint, "head"))
