"""A converted ONNX model, as it lies in the cache. Using one imports no `onnx`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qairt._core.backends import CPU
from qairt._core.cache import Entry
from qairt._core.digests import digest_bytes
from qairt._core.findings import AppliedRepair
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Array, GraphSpec, Values
from qairt._formats.external_data import GRAPH_FILE, WEIGHTS_FILE
from qairt._formats.manifest import source_map_from_json, spec_from_json


@dataclass(frozen=True, eq=False)
class Source:
    """A converted model: a graph in the cache, with the samples that go with it."""

    name: str
    entry: Entry
    float_source: "Source | None" = None
    """The model that this one was quantized from."""
    sample_data: Sequence[Values] = field(default=(), repr=False)
    learnt: Sequence[Values] = field(default=(), repr=False)
    """Inputs that it once got wrong, and gets right with them as samples."""
    calibration_samples: Sequence[Values] = field(default=(), repr=False)
    """The first few that it was quantized on."""
    as_written: "Source | None" = None
    """The same model with its integer weights and their operators, where this one has floats."""

    # What an `Artifact` says of itself, so that most code need not tell the two apart.
    backend = CPU
    chip = None
    chosen_by_shape = False

    @property
    def key(self) -> str:
        return self.entry.key

    @property
    def path(self) -> Path:
        return self.entry.folder / GRAPH_FILE

    @property
    def companions(self) -> tuple[Path, ...]:
        """The files that must lie beside `path`."""
        weights = self.entry.folder / WEIGHTS_FILE
        return (weights,) if weights.exists() else ()

    @functools.cached_property
    def spec(self) -> GraphSpec:
        return replace(spec_from_json(self.entry.facts["spec"]), name=self.name)

    @property
    def graphs(self) -> dict[str, GraphSpec]:
        return {self.name: self.spec}

    @functools.cached_property
    def source_map(self) -> SourceMap:
        return source_map_from_json(self.entry.facts["source_map"])

    @property
    def quantized(self) -> bool:
        """Whether its activations are integers. Integer weights alone leave it a float model."""
        return bool(self.entry.facts["quantized"])

    @property
    def repairs(self) -> tuple[AppliedRepair, ...]:
        """What conversion did to the dialects of the user's file."""
        return tuple(AppliedRepair(*fields) for fields in self.entry.facts["repairs"])

    @property
    def came_dynamic(self) -> bool:
        """Whether the user's file rounds activations by dynamic quantization, and this does not."""
        return any(each.repair == "drop-dynamic-quantization" for each in self.repairs)

    @property
    def parameter_inputs(self) -> Sequence[str]:
        """Inputs that only give axes, sizes or a branch."""
        return tuple(self.entry.facts["parameter_inputs"])

    @property
    def multiply_adds(self) -> int:
        return int(self.entry.facts["multiply_adds"])

    @property
    def is_static(self) -> bool:
        """Whether one compilation serves every call."""
        return not self.parameter_inputs and all(tensor.is_fixed for tensor in self.spec.inputs)

    @property
    def report(self) -> dict[str, Any]:
        """What the rewrite that made this model had to say."""
        return dict(self.entry.facts["report"])

    @property
    def origin(self) -> dict[str, Any] | None:
        """How to make it, or the float model behind it, again. See `origin.py`."""
        return self.entry.facts["origin"] or None

    def list_samples(self) -> Sequence[Values]:
        """List the typical inputs, from which repairs measure ranges."""
        return (*self.sample_data, *self.learnt)

    @functools.cached_property
    def samples_key(self) -> tuple[object, ...]:
        return tuple(map(make_arrays_key, self.list_samples()))

    def with_samples(self, samples: Sequence[Values]) -> "Source":
        return replace(self, sample_data=tuple(samples), learnt=())

    def with_learnt(self, samples: Sequence[Values]) -> "Source":
        return replace(self, learnt=tuple(samples))


def make_arrays_key(arrays: Values) -> tuple[object, ...]:
    """Describe named arrays for a cache key."""
    return tuple(
        (name, array.dtype.name, array.shape, digest_bytes(_view_contents(array)))
        for name, array in sorted(arrays.items())
    )


def _view_contents(array: Array) -> bytes | memoryview:
    if array.dtype.hasobject:
        return repr(array.tolist()).encode()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
