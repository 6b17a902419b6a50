"""Builds a bundle from a checkpoint, through the cache and one binary at a time."""

import functools
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qairt._compiler.artifact import Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.conversion import convert_model
from qairt._compiler.lower.toolchain import collect_graphs
from qairt._compiler.request import CompileOptions, ConvertOptions
from qairt._compiler.source import Source
from qairt._core.cache import Entry, find_or_build, make_key
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError
from qairt._core.fixed_point import quantize
from qairt._core.progress import track
from qairt._core.tensors import Array
from qairt._frontends.interface import Frontend
from qairt._language.architecture import Architecture
from qairt._language.bundle import (
    EMBEDDINGS_FILE,
    PROBE_FILE,
    PROBE_ROWS,
    WEIGHT_BITS,
    Bundle,
    Description,
)
from qairt._language.calibration import calibrate
from qairt._language.checkpoint import Checkpoint
from qairt._language.layout import EMBEDDINGS, Layout
from qairt._language.text import TOKENIZER, Tokenizer, read_tokenizer
from qairt._language.weights import EMBEDDINGS_PEAK, FloatWeights, Weights, encode_peak, run_probe
from qairt._protocol.options import EngineOptions

if TYPE_CHECKING:
    import onnx_ir as ir

_PROBE = (
    "The lamp in the old lighthouse was lit at 6:45 each evening, and the keeper wrote down why"
)
_MOST_PROBE_TOKENS = 24
# Compiling takes several times a binary's weights, so a binary holds a small share of them. Each
# costs a call for every token, though, and ONNX holds 2 GB.
_PARTS, _FEWEST_WEIGHTS, _MOST_WEIGHTS = 12, 24_000_000, 400_000_000


class _Graph(Frontend):
    """One graph of a decoder, which is written only after a miss."""

    size = 0
    was_written = False

    def __init__(self, weights: Weights, layout: Layout, part: int, tokens: int) -> None:
        self._arguments = (weights, layout, part, tokens)
        self.name = self.origin = layout.name_graph(part, tokens)

    @property
    def content_key(self) -> tuple[str, ...]:
        weights, *others = self._arguments
        return (make_key(weights.key, others),)

    def read(self) -> "ir.Model":
        from qairt._language.graphs import write_graph

        self.was_written = True
        return write_graph(*self._arguments)


def build_bundle(
    checkpoint: Checkpoint,
    chip: Chip,
    precision: str,
    context_length: int,
    texts: Sequence[str] | None,
) -> Bundle:
    name, arch, bits = checkpoint.name, checkpoint.architecture, WEIGHT_BITS[precision]
    chip.require_htp()
    if bits is None and chip.fp16 is False:
        raise UnsupportedError(
            f"Cannot build {name!r} in fp16 for {chip}, which has no floating point. Set precision "
            "to 'w8a16' or 'w4a16'."
        )
    tokenizer = read_tokenizer(checkpoint.folder, name)
    checkpoint.require_whole()
    layout = Layout(context_length, divide_layers(arch))
    key = make_key("language", checkpoint.digests, arch, tokenizer.definition)
    length = min(_MOST_PROBE_TOKENS, layout.chunk + PROBE_ROWS - 1)
    probe = np.resize(tokenizer.encode(_PROBE, length), length).astype(int) % arch.vocabulary
    probed = _run_probe(checkpoint, key, probe)
    weights: Weights
    if bits is None:
        weights = FloatWeights(checkpoint, probed.key, probed.facts["shrinkage"])
    else:
        weights = calibrate(checkpoint, tokenizer, key, bits, texts)
    description = Description(
        name, precision, arch, layout, tokenizer.conventions, tuple(probe.tolist())
    )
    find_binaries = functools.cache(functools.partial(_compile, name, weights, layout, chip))
    tables = _write_tables(weights, tokenizer, probed)
    return Bundle(description, chip, tables, find_binaries, checkpoint)


def _run_probe(checkpoint: Checkpoint, key: str, tokens: Array) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        logits, shrinkage = run_probe(checkpoint, tokens)
        logits[-PROBE_ROWS:].tofile(folder / PROBE_FILE)
        return {"shrinkage": shrinkage}

    return find_or_build(make_key("probe", key, tokens.tolist()), build)


def _write_tables(weights: Weights, tokenizer: Tokenizer, probed: Entry) -> Entry:
    def build(folder: Path) -> dict[str, Any]:
        shutil.copyfile(probed.folder / PROBE_FILE, folder / PROBE_FILE)
        (folder / TOKENIZER).write_bytes(tokenizer.definition.encode())
        encoding = weights.peaks and encode_peak(weights.peaks[EMBEDDINGS_PEAK])
        with (folder / EMBEDDINGS_FILE).open("wb") as file:
            for rows in weights.read_embeddings():
                file.write((quantize(rows, encoding) if encoding else rows).data)
        return {}

    return find_or_build(make_key("tables", weights.key, probed.key), build)


def _compile(
    name: str, weights: Weights, layout: Layout, chip: Chip, shares_weights: bool
) -> list[Artifact]:
    # A rewrite could give the two graphs different weights, and they are in their best forms.
    engine, is_float = EngineOptions(weight_sharing=shares_weights), weights.peaks is None
    is_divided, binaries = len(layout.ends) > 1, []
    options = CompileOptions(chip, engine=engine, rewrites=None, saves_memory=is_divided)
    for part in track(layout.parts, f"Compiling {name}", len(layout.parts)):
        # Genie's table of embeddings cannot be in halves, and it converts float32 to them wrongly.
        wide = (EMBEDDINGS,) if is_float and part == 0 else ()
        boundary = ConvertOptions(half_boundary=is_float, preserved=wide)
        graphs = (_Graph(weights, layout, part, tokens) for tokens in (layout.chunk, 1))
        binaries.append(compile_sources([_convert(graph, boundary) for graph in graphs], options))
    return binaries


def _convert(graph: _Graph, options: ConvertOptions) -> Source:
    source = convert_model(graph, options)
    if graph.was_written:
        collect_graphs()
    return source


def divide_layers(arch: Architecture) -> tuple[int, ...]:
    """Divide the layers evenly among binaries, and give where those of each end."""
    each = arch.width * (3 * arch.mlp_width + 2 * (arch.heads + arch.kv_heads) * arch.head_size)
    room = min(max(each * arch.layers / _PARTS, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    parts = math.ceil(arch.layers / max(room // each, 1))
    return tuple(arch.layers * (part + 1) // parts for part in range(parts))
