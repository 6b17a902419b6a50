"""A file that an engine can load, with its description and, where known, its sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.cache import Entry
from qairt._core.findings import Verification
from qairt._core.range_proof import RangeProof
from qairt._formats.external_data import WEIGHTS_FILE
from qairt._formats.manifest import Manifest
from qairt._protocol.options import FileFormat
from qairt._protocol.profile import ProfileEvent


@dataclass(frozen=True, eq=False)
class Artifact:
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
        return cls(
            name,
            FileFormat(entry.facts["file"]),
            entry,
            Manifest.from_json(entry.facts["manifest"]),
        )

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

    def range_proof(self, graph: str) -> RangeProof | None:
        """For a graph that was compiled with watches."""
        stored = self.entry.facts.get("range_proofs", {}).get(graph)
        return stored and RangeProof.from_json(stored)

    @property
    def compile_events(self) -> list[ProfileEvent]:
        return [ProfileEvent(*event) for event in self.entry.facts.get("events", ())]


def facts_of(format: FileFormat, manifest: Manifest, **more: object) -> dict[str, Any]:
    """What a cache entry must hold to become an `Artifact`."""
    return {"file": format.value, "manifest": manifest.to_json(), **more}
