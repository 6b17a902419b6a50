"""What conversion and compilation are asked to do, as plain values that also make cache keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qairt._core.backends import HTP, BackendSpec
from qairt._core.chips import Chip
from qairt._core.preprocess import ImagePreprocess
from qairt._core.tensors import Values
from qairt._protocol.options import EngineOptions

BACKEND_BINARY = "backend.bin"
"""The name in a cache entry of the file that `backend_binary` asks for."""


class TensorRequest(NamedTuple):
    """How the caller has an input or wants an output. None keeps the model's own."""

    name: str
    shape: tuple[int, ...] | None = None
    layout: str | None = None
    dtype: np.dtype[Any] | None = None
    optional: bool = False


@dataclass(frozen=True)
class ConvertOptions:
    """The shapes, constants and boundary that a conversion is to give a model."""

    batch: int | None = None
    symbols: tuple[tuple[str, int], ...] = ()
    inputs: tuple[TensorRequest, ...] = ()
    outputs: tuple[TensorRequest, ...] = ()
    constants: Values = field(default_factory=dict, repr=False)
    label_layouts: bool = False
    preserved: tuple[str, ...] | None = ()
    """Tensors that stay floats in a quantized graph; None is all."""
    start_at: tuple[str, ...] = ()
    end_at: tuple[str, ...] = ()
    half_boundary: bool = False
    """Whether float inputs and outputs that are not `preserved` are float16 in a binary."""
    preprocess: ImagePreprocess | None = None
    fold_preprocess: bool = False


@dataclass(frozen=True)
class CompileOptions:
    """What a model is to be compiled for, and how."""

    chip: Chip
    backend: BackendSpec = HTP
    repairs: tuple[str, ...] | None = None
    """None is all."""
    allow_cpu_fallback: bool = False
    debug: bool = False
    set_output_tensors: tuple[str, ...] = ()
    engine: EngineOptions = field(default_factory=EngineOptions)
    sdk_root: Path | None = None
    backend_binary: Path | None = None
    rewrites: tuple[tuple[str, bool], ...] | None = ()
    """The rewrites for speed that are forced on or off. None turns all of them off."""
    keep_integer_weights: bool = False
    watch: bool = False
    """Whether float graphs get an output from which a guard can tell that nothing overflowed."""
    saves_memory: bool = False
    """Whether each step gives its memory back before the next, as for any large model."""

    @property
    def may_rewrite(self) -> bool:
        """Rewrites rely on the repairs, and would hide tensors that `debug` shows."""
        is_plain = self.backend.per_chip and self.repairs is None and not self.debug
        return is_plain and self.rewrites is not None

    @property
    def forced_rewrites(self) -> list[str]:
        return [name for name, is_on in self.rewrites or () if is_on]
