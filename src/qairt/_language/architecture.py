"""The decoders that can be built, as a `config.json` describes them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.tensors import Array

# What transformers takes for a key that a file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_LARGEST_SIZE = 1 << 24


@dataclass(frozen=True)
class Architecture:
    """The sizes and settings of one decoder."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    epsilon: float
    rope_theta: float
    rope_scaling: tuple[float, ...] | None
    """Llama 3's factor, its low and high frequency factors, and its original context."""
    biased: tuple[str, ...]
    """The projections that have a bias."""
    normalizes_heads: bool
    is_tied: bool
    """Whether the embeddings are also the last layer."""

    def make_rotations(self, length: int) -> tuple[Array, Array]:
        """Give the cosines and the sines of RoPE, a row for each position."""
        rates = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if self.rope_scaling is not None:
            factor, low, high, original = self.rope_scaling
            kept = ((original * rates / (2 * np.pi) - low) / (high - low)).clip(0, 1)
            rates = rates * (kept + (1 - kept) / factor)
        angles = np.arange(length)[:, None] * rates
        return np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)


def read_architecture(config: Mapping[str, Any], name: str, context_length: int) -> Architecture:
    """Read a configuration, and refuse by name whatever would not be computed as it says."""
    family, classes = config.get("model_type"), config.get("architectures")
    if str(family) not in _DEFAULTS or classes not in (None, [f"{str(family).title()}ForCausalLM"]):
        found = f"{family!r:.40}" + (f" ({classes!r:.100})" if classes else "")
        raise UnsupportedError(
            f"{name!r} has the model_type {found}, an architecture that cannot be built. Expected "
            "a causal language model of type llama (as SmolLM2 is), mistral, qwen2 or qwen3. For "
            "another, export its graphs and use `qairt.convert`."
        )
    fields = {**_DEFAULTS[str(family)], **config}

    def read_size(key: str, default: int | None = None) -> int:
        size = default if fields.get(key) is None else fields[key]
        if type(size) is not int or not 0 < size <= _LARGEST_SIZE:
            raise _make_invalid_error(name, key, size, "a positive whole number")
        return size

    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise _make_invalid_error(name, "rope_scaling", rope, "an object")
    rope = {"rope_theta": fields.get("rope_theta", 10000.0), **rope}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    _require_implemented(fields | rope | {"rope_type": rope_type}, name)
    _require_context(fields, name, context_length, read_size("max_position_embeddings"))

    width, heads = read_size("hidden_size"), read_size("num_attention_heads")
    kv_heads, size = read_size("num_key_value_heads", heads), read_size("head_dim", width // heads)
    if heads % kv_heads:
        raise _make_invalid_error(name, "num_key_value_heads", kv_heads, f"a divisor of {heads}")
    if size % 2:
        raise _make_invalid_error(name, "head_dim", size, "an even number")
    biased = ["q", "k", "v"] if family == "qwen2" else []
    if family in ("llama", "qwen3") and fields.get("attention_bias"):
        biased += ["q", "k", "v", "o"]
    if family == "llama" and fields.get("mlp_bias"):
        biased += ["gate", "up", "down"]
    scaling = (_read_number(rope, key, name) for key in _LLAMA3_KEYS)
    return Architecture(
        layers=read_size("num_hidden_layers"),
        width=width,
        mlp_width=read_size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        vocabulary=read_size("vocab_size"),
        epsilon=_read_number({"rms_norm_eps": 1e-6} | fields, "rms_norm_eps", name),
        rope_theta=_read_number(rope, "rope_theta", name),
        rope_scaling=tuple(scaling) if rope_type == "llama3" else None,
        biased=tuple(biased),
        normalizes_heads=family == "qwen3",
        is_tied=bool(fields.get("tie_word_embeddings")),
    )


def _require_implemented(fields: Mapping[str, Any], name: str) -> None:
    implemented: dict[str, tuple[object, ...]] = {
        "hidden_act": ("silu", "swish"),
        "rope_type": ("default", "llama3"),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "quantization_config": (None,),
    }
    for key, values in implemented.items():
        if fields.get(key) not in (None, *values):
            raise UnsupportedError(
                f"{name!r} sets {key} to {fields[key]!r:.100}, which is not implemented. Expected "
                f"{' or '.join(map(repr, values))}. Choose a variant of the model without it."
            )


def _require_context(fields: Mapping[str, Any], name: str, length: int, longest: int) -> None:
    if length > longest:
        raise ArgumentError(
            f"context_length is {length:,}, but {name!r} has {longest:,} positions "
            f"(max_position_embeddings). Set context_length to {longest} or less."
        )
    fields = {"sliding_window": 4096, **fields}
    family, window = fields["model_type"], fields["sliding_window"]
    slides = family == "mistral" or (family != "llama" and fields.get("use_sliding_window"))
    # A window that holds the whole context hides nothing.
    if slides and window is not None and _read_number(fields, "sliding_window", name) < length:
        raise UnsupportedError(
            f"{name!r} has a sliding_window of {window} tokens, which is not implemented. It has "
            f"no effect on a context that fits in it, so set context_length to {window} or less."
        )


def _read_number(fields: Mapping[str, Any], key: str, name: str) -> float:
    number = fields.get(key)
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        raise _make_invalid_error(name, key, number, "a positive number")
    return float(number)


def _make_invalid_error(name: str, key: str, found: object, expected: str) -> ArgumentError:
    return ArgumentError(
        f"The config.json of {name!r} gives {key} as {found!r:.60}. Expected {expected}. Correct "
        "the file, or download the model again."
    )
