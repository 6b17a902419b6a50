"""Quantizes a model layer by layer, with the quantizer's encodings and its rounding by feedback.

All graphs and binaries must agree on every encoding, so these are chosen before any is written.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qairt._core.cache import Entry, find_or_build, make_key
from qairt._core.digests import digest_bytes
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._language.architecture import Architecture
from qairt._language.balancing import level_channels, make_rotation, rotate_layer
from qairt._language.calibration_texts import tokenize_texts, write_texts
from qairt._language.checkpoint import Checkpoint, Layer
from qairt._language.reference import embed, multiply, normalize, read_in_blocks
from qairt._language.text import Tokenizer
from qairt._language.weights import EMBEDDINGS_PEAK, PeakLayer, Weights
from qairt._quantization.algorithms.feedback import round_with_feedback
from qairt._quantization.ranges import encode_weight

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
# As many channels as the NPU handles at once.
_OUTLIERS, _OUTLIER_RATIO = 32, 4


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
        matrix, (exact, noisy) = self.weights[role], np.split(x, 2)
        wanted = multiply(exact, matrix)
        error, rows = wanted - multiply(noisy, matrix), noisy
        if residual is not None:
            before, drifted = np.split(residual, 2)
            # The next norm divides by this, so a token with a huge sum counts no more than others.
            size = np.sqrt(np.square(before + wanted).mean(-1, keepdims=True)) + 1e-12
            error, rows = (error + before - drifted) / size, noisy / size
        rows, error = (each.reshape(-1, each.shape[-1]) for each in (rows, error))
        hessian, trust = rows.T @ rows, min(len(rows) / rows.shape[1] / 4, 1)
        damping = _DAMPING + _DAMPING_FOR_FEW_ROWS * (1 - trust)
        hessian[np.diag_indices(len(hessian))] += damping * hessian.diagonal().mean() or 1
        aim = matrix + _CORRECTION * trust * np.linalg.solve(hessian, rows.T @ error).T

        bits = 8 if role in _ALWAYS_8_BITS else self._bits
        encoding = encode_weight(aim, bits, 0)
        scales = encoding.spread_scales(aim.shape, 0)
        steps = round_with_feedback(hessian[None], aim.T[None], scales.T[None], bits)[0].T
        self.rounded |= {role: steps.astype(np.int8), f"{role}.scale": encoding.scale}
        both = np.concatenate([wanted, multiply(noisy, steps * scales)])
        if role == "down":
            self._set_outliers_apart(x)
        return np.asarray(both + self.weights.get(f"{role}.bias", 0))

    def _set_outliers_apart(self, x: Array) -> None:
        """Give the MLP's few huge channels a matrix of their own, and move them to the end.

        The NPU's product is only as exact as a share of its range, which they would stretch.
        """
        rounded, peaks = self.rounded, np.maximum(x.max((0, 1)), -x.min((0, 1)))
        order = np.argsort(peaks)
        usual, huge = order[:-_OUTLIERS], order[-_OUTLIERS:]
        if not usual.size or peaks.max() < _OUTLIER_RATIO * peaks[usual[-1]]:
            return
        for name in [name for name in rounded if name.partition(".")[0] in ("gate", "up")]:
            rounded[name] = rounded[name][order]
        steps, scales = rounded["down"], rounded["down.scale"]
        for role, channels in (("down_usual", usual), ("down_huge", huge)):
            rounded |= {role: steps[:, channels], f"{role}.scale": scales}
            some = self.note(f"{role}_input", x[..., channels])
            self.note(role, multiply(some, rounded[role]) * scales)
        del rounded["down"], rounded["down.scale"]
        # It also drops a sum's lowest bits, so these few weights take the highest of 8.
        factor = 1 << (8 - self._bits)
        rounded |= {"down_huge": rounded["down_huge"] * factor, "down_huge.scale": scales / factor}


class RoundedWeights(Weights):
    """What `calibrate` has left in the cache."""

    def __init__(self, checkpoint: Checkpoint, entry: Entry, bits: int) -> None:
        self._checkpoint, self._entry, self._bits = checkpoint, entry, bits
        self.architecture, self.epsilon = checkpoint.architecture, checkpoint.architecture.epsilon
        self.key, self.peaks = entry.key, entry.facts

    def read_layer(self, index: int) -> Layer:
        from ml_dtypes import int4

        with np.load(self._entry.folder / f"{index}.npz") as file:
            layer = dict(file)
        matrices = (role for role in layer if f"{role}.scale" in layer and self._bits == 4)
        narrow = (role for role in matrices if role not in (*_ALWAYS_8_BITS, "down_huge", "head"))
        return layer | {role: layer[role].astype(int4) for role in narrow}

    def read_head(self) -> Layer:
        return self.read_layer(self.architecture.layers)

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
    return RoundedWeights(checkpoint, entry, bits)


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
        _save(folder / f"{index}.npz", layer.rounded)
        peaks |= {f"{index}.{role}": _HEADROOM * peak for role, peak in layer.peaks.items()}
        peaks |= {f"{index}.cached_{role}": layer.peaks[role] for role in ("keys", "values")}
        peaks[f"{index}.scores"] += _SCORE_GAP
    head, own = _round_head(checkpoint, normalize(x[len(tokens) :], arch.epsilon))
    _save(folder / f"{arch.layers}.npz", head)
    return peaks | {f"{arch.layers}.{role}": _HEADROOM * peak for role, peak in own.items()}


def _round_head(checkpoint: Checkpoint, x: Array) -> tuple[Layer, dict[str, float]]:
    """Round the last matrix to the nearest of 8 bits, which is as good as floats."""
    gains, turn = checkpoint.read_last_norm(), make_rotation(checkpoint.architecture.width)
    steps, scales, peak = [], [], 0.0
    for rows in read_in_blocks(checkpoint, "head"):
        encoding = encode_weight(rows := rows * gains @ turn, 8, 0)
        steps.append(encoding.steps(rows, 0).astype(np.int8))
        scales.append(encoding.scale)
        peak = max(peak, *(float(np.abs(multiply(text, rows)).max()) for text in x))
    head = {"head": np.concatenate(steps), "head.scale": np.concatenate(scales)}
    peaks = {"head_norm": float(np.abs(x).max()), "head": peak}
    return head | {"head_norm": np.ones_like(gains)}, peaks


def _save(path: Path, layer: Layer) -> None:
    np.savez(path, **layer)  # type: ignore[arg-type]
