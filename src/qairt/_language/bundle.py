"""All that a built language model consists of. Using one imports no `onnx`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qairt._compiler.artifact import Artifact
from qairt._core.cache import Entry
from qairt._core.chips import Chip
from qairt._core.tensors import Array
from qairt._language.architecture import Architecture
from qairt._language.checkpoint import Checkpoint
from qairt._language.layout import Layout
from qairt._language.text import TOKENIZER, Conventions, Tokenizer

EMBEDDINGS_FILE, PROBE_FILE = "embeddings.bin", "probe.bin"
TABLES = (EMBEDDINGS_FILE, PROBE_FILE, TOKENIZER)
PROBE_ROWS = 3
WEIGHT_BITS = {"fp16": None, "w8a16": 8, "w4a16": 4}


@dataclass(frozen=True)
class Description:
    """What `language_model.json` says of a model."""

    name: str
    precision: str
    architecture: Architecture
    layout: Layout
    conventions: Conventions
    probe: tuple[int, ...]
    """A prompt for whose last tokens `PROBE_FILE` has the float model's logits."""


@dataclass(frozen=True, eq=False)
class Bundle:
    """A description, the files in `TABLES`, and the binaries."""

    description: Description
    chip: Chip
    tables: Entry
    find_binaries: Callable[[bool], Sequence[Artifact]]
    """Gives those whose two graphs share their weights, or those that the emulator can load."""
    checkpoint: Checkpoint | None = None
    """The float model, if it is at hand."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        name, conventions = self.description.name, self.description.conventions
        return Tokenizer(self.tables.folder / TOKENIZER, name, conventions)

    @functools.cached_property
    def embeddings(self) -> Array:
        """A row for each token, as the first binary takes it."""
        arch, is_float = self.description.architecture, self.description.precision == "fp16"
        path, dtype = self.tables.folder / EMBEDDINGS_FILE, np.float32 if is_float else np.uint16
        return np.asarray(np.memmap(path, dtype, "r", shape=(arch.vocabulary, arch.width)))

    def read_probe_logits(self) -> Array:
        return np.fromfile(self.tables.folder / PROBE_FILE, np.float32).reshape(PROBE_ROWS, -1)
