"""Finds the source of a loaded binary by digest: in the cache, or beside the file."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qairt._compiler.artifact import Artifact
from qairt._compiler.conversion import convert_model, make_conversion_key, make_examples, specialize
from qairt._compiler.origin import read_steps
from qairt._compiler.request import ConvertOptions
from qairt._compiler.source import Source
from qairt._core.cache import find_entry, find_or_build, make_key
from qairt._core.errors import QairtError
from qairt._formats.manifest import GraphManifest
from qairt._frontends.selection import open_graph_file

# PyTorch's files are programs, so none is opened unasked.
_DATA_FILES = (".onnx", ".tflite")


def remember_sources(artifact: Artifact, digest: str) -> None:
    """Note in the cache which sources a saved file has."""
    keys = {
        graph: (source.key, source.float_source and source.float_source.key)
        for graph, source in artifact.sources.items()
    }
    if keys:
        find_or_build(make_key("sources of", digest), lambda _: keys)


def find_source(artifact: Artifact, graph: GraphManifest) -> Source | None:
    """Find a graph's source. If `convert` quantized it, that may be only the float model."""
    if source := artifact.sources.get(graph.name) or _find_remembered(artifact, graph.name):
        return source
    if graph.origin is None:
        return None
    conversion, *specializations = read_steps(graph.origin)
    entry = find_entry(make_conversion_key(tuple(graph.origin["sha256"]), conversion))
    source = (
        Source(graph.name, entry) if entry else _convert_beside(artifact, graph.origin, conversion)
    )
    if source is None:
        return None
    for step in specializations:
        shapes = {request.name: request.shape or () for request in step.inputs}
        source = specialize(source, shapes, step.constants)
    return replace(source, name=graph.name)


def _find_remembered(artifact: Artifact, graph: str) -> Source | None:
    pointer = find_entry(make_key("sources of", artifact.manifest.sha256))
    if pointer is None or graph not in pointer.facts:
        return None
    found = None
    for key in filter(None, reversed(pointer.facts[graph])):
        if (entry := find_entry(key)) is None:
            return None
        found = Source(graph, entry, float_source=found)
    return found


def _convert_beside(
    artifact: Artifact, origin: Mapping[str, Any], options: ConvertOptions
) -> Source | None:
    for path in sorted(artifact.folder.glob("*")) if artifact.folder else ():
        # A neighbour that cannot be read is not the source.
        with contextlib.suppress(OSError, QairtError):
            if path.suffix.lower() in _DATA_FILES and path.stat().st_size == origin["bytes"]:
                file = open_graph_file(path, make_examples(options))
                if list(file.content_key) == origin["sha256"]:
                    return convert_model(file, options)
    return None
