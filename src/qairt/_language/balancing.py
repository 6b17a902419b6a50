"""Evens out a layer's tensors before rounding. The model's function stays the same.

A few channels between layers are thousands of times larger than the rest. Rotating that space, as
QuaRot does, spreads them over all, and makes the weights that read it easier to round too.
"""

import functools

import numpy as np

from qairt._core.tensors import Array
from qairt._language.architecture import Architecture
from qairt._language.checkpoint import Layer
from qairt._language.reference import FloatLayer

_READERS = {"attention_norm": ("q", "k", "v"), "mlp_norm": ("gate", "up")}
_MOST_FACTOR = 64.0


@functools.lru_cache(maxsize=2)
def make_rotation(size: int) -> Array:
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size, size), np.float32)).Q


def rotate_layer(arch: Architecture, layer: Layer) -> Layer:
    """Have a layer read and write the rotated space, and rotate each head of values within it."""
    turn, layer = make_rotation(arch.width), dict(layer)
    for norm, readers in _READERS.items():
        # Only a norm without gains gives the same in either space.
        layer |= {role: layer[role] * layer[norm] @ turn for role in readers}
        layer[norm] = np.ones_like(layer[norm])
    for role in layer.keys() & {"o", "o.bias", "down", "down.bias"}:
        layer[role] = turn.T @ layer[role]
    inner = make_rotation(arch.head_size)
    for role in layer.keys() & {"v", "v.bias"}:
        heads = layer[role].reshape(arch.kv_heads, arch.head_size, -1)
        layer[role] = (inner.T @ heads).reshape(layer[role].shape)
    layer["o"] = (layer["o"].reshape(-1, arch.head_size) @ inner).reshape(arch.width, -1)
    return layer


class _Watched(FloatLayer):
    def note(self, role: str, x: Array) -> Array:
        if role == "keys":
            # RoPE mixes the two numbers of a pair, so they take one factor.
            self.keys = np.tile(np.hypot(*np.split(x, 2, -1)).max((0, 2, 3)), 2)
        return x


def level_channels(arch: Architecture, layer: Layer, x: Array) -> Layer:
    """Level what shares one scale: the columns of `down`, and the channels of the 8-bit keys."""
    watched, layer = _Watched(arch, layer), dict(layer)
    lengths = _find_factors(np.linalg.norm(layer["down"], axis=0))
    layer["down"] = layer["down"] / lengths
    _scale_rows(layer, "up", lengths)
    watched.run(x)
    peaks = watched.keys.max(0, keepdims=True) if arch.normalizes_heads else watched.keys
    factors = _find_factors(peaks)
    if arch.normalizes_heads:
        _scale_rows(layer, "k_norm", 1 / factors)
        _scale_rows(layer, "q_norm", factors)
    else:
        _scale_rows(layer, "k", 1 / factors)
        _scale_rows(layer, "q", factors.repeat(arch.heads // arch.kv_heads, 0))
    return layer


def _find_factors(sizes: Array) -> Array:
    return np.asarray(sizes / (np.median(sizes) or 1)).clip(1 / _MOST_FACTOR, _MOST_FACTOR)


def _scale_rows(layer: Layer, role: str, factors: Array) -> None:
    for name in layer.keys() & {role, f"{role}.bias"}:
        layer[name] = (layer[name].T * factors.ravel()).T
