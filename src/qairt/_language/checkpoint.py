"""A model's files from Hugging Face: data alone, never code or pickles."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qairt._core.digests import digest_file
from qairt._core.errors import ArgumentError, cite
from qairt._core.paths import as_path
from qairt._core.tensors import Array, format_shape
from qairt._formats.text import read_config
from qairt._language.architecture import Architecture, read_architecture
from qairt._language.extras import explain_missing_extra

Layer: TypeAlias = dict[str, Array]
"""Weights by role, such as `q` and `q.bias`. A matrix has a row for each output."""

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
]
_FLOATS = ("F16", "BF16", "F32", "F64")
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_GET_AGAIN = "Download or save the model again."


class _Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Checkpoint:
    """A folder of weights. They are read a layer at a time, and none is kept."""

    name: str
    folder: Path
    architecture: Architecture

    @functools.cached_property
    def digests(self) -> tuple[str, ...]:
        return tuple(digest_file(self.folder / name) for name in _list_shards(self.folder))

    @functools.cached_property
    def _places(self) -> dict[str, str]:
        places: dict[str, str] = {}
        for shard in _list_shards(self.folder):
            with self._open(shard) as file:
                places |= dict.fromkeys(file.keys(), shard)
        return places

    def read_layer(self, index: int) -> Layer:
        """Read a layer, with attention's factor taken into the weights of the queries."""
        layer = {role: self._read(each) for role, each in self._list_layer(index).items()}
        last = ["q_norm"] if "q_norm" in layer else layer.keys() & {"q", "q.bias"}
        return layer | {role: layer[role] * self.architecture.head_size**-0.5 for role in last}

    def read_last_norm(self) -> Array:
        return self._read(_Stored("model.norm.weight", (self.architecture.width,)))

    def read_table(self, role: str, rows: range) -> Array:
        """Read some tokens' rows of the `embeddings`, or of the `head` that gives logits."""
        arch = self.architecture
        is_own = role == "head" and (not arch.is_tied or "lm_head.weight" in self._places)
        name = "lm_head.weight" if is_own else "model.embed_tokens.weight"
        return self._read(_Stored(name, (arch.vocabulary, arch.width)), rows)

    def _list_layer(self, index: int) -> dict[str, _Stored]:
        arch, prefix = self.architecture, f"model.layers.{index}"
        width, queries, keys = (
            arch.width,
            *(n * arch.head_size for n in (arch.heads, arch.kv_heads)),
        )
        modules: dict[str, tuple[str, tuple[int, ...]]] = {
            "attention_norm": ("input_layernorm", (width,)),
            "q": ("self_attn.q_proj", (queries, width)),
            "k": ("self_attn.k_proj", (keys, width)),
            "v": ("self_attn.v_proj", (keys, width)),
            "o": ("self_attn.o_proj", (width, queries)),
            "mlp_norm": ("post_attention_layernorm", (width,)),
            "gate": ("mlp.gate_proj", (arch.mlp_width, width)),
            "up": ("mlp.up_proj", (arch.mlp_width, width)),
            "down": ("mlp.down_proj", (width, arch.mlp_width)),
        }
        if arch.normalizes_heads:
            modules |= {n: (f"self_attn.{n}", (arch.head_size,)) for n in ("q_norm", "k_norm")}
        stored = {}
        for role, (module, shape) in modules.items():
            stored[role] = _Stored(f"{prefix}.{module}.weight", shape)
            if role in arch.biased:
                stored[f"{role}.bias"] = _Stored(f"{prefix}.{module}.bias", shape[:1])
        return stored

    def require_whole(self) -> None:
        """Refuse weights that are not those of the configuration, before any is read."""
        expected = {"model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"}
        for index in range(self.architecture.layers):
            for stored in self._list_layer(index).values():
                expected.add(stored.name)
                self._read(stored, range(1))
        self.read_last_norm()
        for role in ("embeddings", "head"):
            self.read_table(role, range(1))
        # Older files also hold RoPE's frequencies, which follow from the configuration.
        if extra := [n for n in self._places if n not in expected and "rotary_emb" not in n]:
            raise ArgumentError(
                f"{self.name!r} has weights that its config.json has no place for: "
                f"{cite(extra, most=3)}. Check that both are of one model. {_GET_AGAIN}"
            )

    def _read(self, stored: _Stored, rows: range | None = None) -> Array:
        if stored.name not in self._places:
            raise ArgumentError(f"{self.name!r} lacks the weight {stored.name!r}. {_GET_AGAIN}")
        # Closing the file gives its mapped pages back.
        with self._open(self._places[stored.name]) as file:
            tensor = file.get_slice(stored.name)
            shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
            if shape != stored.shape or dtype not in _FLOATS:
                raise ArgumentError(
                    f"The weight {stored.name!r} of {self.name!r} is {dtype}{format_shape(shape)}, "
                    f"but its config.json means floats {format_shape(stored.shape)}. {_GET_AGAIN}"
                )
            array = tensor[rows.start : rows.stop] if rows else file.get_tensor(stored.name)
        return np.asarray(array, np.float32)

    @contextlib.contextmanager
    def _open(self, shard: str) -> Iterator[Any]:
        with explain_missing_extra():
            import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
            from safetensors import SafetensorError, safe_open
        try:
            with safe_open(self.folder / shard, "numpy") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise ArgumentError(
                f"Damaged file: cannot read {shard} of {self.name!r} ({error}). {_GET_AGAIN}"
            ) from None


def open_checkpoint(source: str | os.PathLike[str], context_length: int) -> Checkpoint:
    """Open a folder, or else a repository, whose weights are fetched only if it can be built."""
    folder = as_path(source, "a Hugging Face repository or a folder")
    is_remote = not folder.exists() and isinstance(source, str) and _REPOSITORY.fullmatch(source)
    name = str(source) if is_remote else folder.resolve().name
    if is_remote:
        folder = _download(name, _SMALL_FILES, is_quiet=True)
    if not (folder / "config.json").is_file():
        raise ArgumentError(
            f"There is no config.json in {os.fspath(source)!r}. Expected a Hugging Face "
            "repository, such as 'HuggingFaceTB/SmolLM2-135M-Instruct', or a folder of its files."
        )
    architecture = read_architecture(read_object(folder / "config.json"), name, context_length)
    if is_remote and not all((folder / shard).exists() for shard in _list_shards(folder)):
        folder = _download(name, [*_SMALL_FILES, *_list_shards(folder)], is_quiet=False)
    if missing := [shard for shard in _list_shards(folder) if not (folder / shard).is_file()]:
        raise ArgumentError(
            f"{name!r} has no {missing[0]}. Weights are read from safetensors files only, since "
            "a pickle can run code. Write them with transformers' `save_pretrained`."
        )
    return Checkpoint(name, folder, architecture)


def read_object(path: Path) -> dict[str, Any]:
    """Read a JSON object; an empty one if there is no such file."""
    content = read_config(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} holds no JSON object. {_GET_AGAIN}")
    return content


def _list_shards(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    places = read_object(folder / _INDEX).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shards):
        raise ArgumentError(
            f"The weight_map of {folder / _INDEX} names {cite(shards, most=3)}. Expected "
            f"safetensors files in the same folder. {_GET_AGAIN}"
        )
    return shards


def _download(repository: str, files: list[str], is_quiet: bool) -> Path:
    with explain_missing_extra():
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
    try:
        with disable_progress_bars() if is_quiet else contextlib.nullcontext():
            return Path(snapshot_download(repository, allow_patterns=files))
    except Exception as error:  # Those of the hub and of its HTTP client have no common class.
        reason = str(error).strip().partition("\n")[0]
        raise ArgumentError(
            f"{repository!r} is no folder here, and cannot be fetched from Hugging Face: {reason}\n"
            "Check the name and the network. A gated model needs `hf auth login`."
        ) from error
