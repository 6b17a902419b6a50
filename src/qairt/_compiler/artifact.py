"""A file that an engine can load, with its description and, where known, its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.backends import BackendSpec
from qairt._core.cache import Entry
from qairt._core.chips import Chip
from qairt._core.findings import Verification
from qairt._core.range_proof import RangeProof
from qairt._core.tensors import GraphSpec
from qairt._formats.external_data import WEIGHTS_FILE
from qairt._formats.manifest import GraphManifest, Manifest
from qairt._protocol.messages import ProfileEvent
from qairt._protocol.options import FileFormat


@dataclass(frozen=True, eq=False)
class Artifact:
    """A context binary, a DLC or an ONNX file in the cache, with its manifest."""

    name: str
    format: FileFormat
    entry: Entry
    manifest: Manifest
    sources: Mapping[str, Source] = field(default_factory=dict)
    """By graph name."""
    options: CompileOptions | None = None
    """What `sources` were compiled with."""
    unchecked: str | None = None
    """The file that it comes from, if that had no checksum."""
    folder: Path | None = None
    """Where it was loaded from."""

    @classmethod
    def from_entry(cls, name: str, entry: Entry) -> "Artifact":
        manifest = Manifest.from_json(entry.facts["manifest"])
        return cls(name, FileFormat(entry.facts["file"]), entry, manifest)

    @property
    def graphs(self) -> dict[str, GraphSpec]:
        return {graph.name: graph.spec for graph in self.manifest.graphs}

    @property
    def backend(self) -> BackendSpec:
        return self.manifest.backend

    @property
    def chip(self) -> Chip | None:
        return self.manifest.chip

    @property
    def quantized(self) -> bool:
        return self.manifest.quantized

    @property
    def chosen_by_shape(self) -> bool:
        return self.manifest.chosen_by_shape

    @property
    def is_compiled(self) -> bool:
        """Whether it is bound to a backend and a chip, as a DLC is not."""
        return self.format is not FileFormat.DLC

    def get_graph(self, name: str) -> GraphManifest:
        return next(graph for graph in self.manifest.graphs if graph.name == name)

    @property
    def path(self) -> Path:
        return self.entry.folder / self.format.value

    @property
    def companions(self) -> tuple[Path, ...]:
        """The files that must lie beside `path`."""
        files = (self.entry.folder / name for name in self.entry.facts.get("files", [WEIGHTS_FILE]))
        return tuple(file for file in files if file.exists())

    @property
    def recipe(self) -> CompileOptions | None:
        """The options with which `sources` give it again; None if a graph has no source."""
        return self.options if len(self.sources) == len(self.manifest.graphs) else None

    def note_verified(self, graph: str, verdict: Verification) -> None:
        """Remember that a graph has given a right result, for the manifest that `save` writes."""
        if self.find_verified(graph) is None:
            self.entry.set_note(f"verified {graph}", verdict)

    def find_verified(self, graph: str) -> Verification | None:
        stored = self.entry.note(f"verified {graph}")
        return stored and Verification(*stored)

    def get_range_proof(self, graph: str) -> RangeProof | None:
        """Give the proof of a graph that was compiled with watches."""
        stored = self.entry.facts.get("range_proofs", {}).get(graph)
        return stored and RangeProof.from_json(stored)

    @property
    def compile_events(self) -> list[ProfileEvent]:
        return [ProfileEvent(*event) for event in self.entry.facts.get("events", ())]


AnyModel: TypeAlias = Source | Artifact
"""Both have `name`, `graphs`, `backend`, `chip`, `quantized` and `chosen_by_shape`."""


def make_facts(format: FileFormat, manifest: Manifest, **more: object) -> dict[str, Any]:
    """Give what a cache entry must hold to become an `Artifact`."""
    return {"file": format.value, "manifest": manifest.to_json(), **more}
