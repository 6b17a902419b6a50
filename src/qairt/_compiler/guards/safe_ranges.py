"""Gives a float graph's inputs the ranges within which it does not overflow."""

from dataclasses import replace

from qairt._compiler.artifact import Artifact
from qairt._formats.manifest import GraphManifest


def add_safe_ranges(artifact: Artifact, graph: GraphManifest) -> GraphManifest:
    source, options = artifact.sources[graph.name], artifact.options
    if source.quantized or options is None or not options.backend.narrow:
        return graph
    ranges = artifact.entry.note(subject := f"safe ranges {graph.name}")
    if ranges is None:
        from qairt._compiler.guards.probing import find_safe_ranges
        from qairt._compiler.lower.lowering import load_repaired_graph

        ranges = find_safe_ranges(load_repaired_graph(source, options), source.samples())
        artifact.entry.set_note(subject, ranges)
    inputs = (
        binding._replace(safe_range=(found[0], found[1]))
        if (found := ranges.get(binding.source.name))
        else binding
        for binding in graph.inputs
    )
    return replace(graph, inputs=tuple(inputs))
