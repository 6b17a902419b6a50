"""Checks a compiled model that is about to be saved, and completes its manifest."""

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qairt._accuracy.judged import JudgedExecutor
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import Artifact
from qairt._compiler.source import Source
from qairt._compiler.stages.sources import make_stage_source, measure_samples
from qairt._core.errors import AccuracyError, QairtError, format_count, warn
from qairt._core.findings import Verification, find_least_sure
from qairt._core.tensors import Values
from qairt._formats.manifest import GraphManifest, Stage
from qairt._targets.local import LOCAL

_NEVER_RUN = Verification("skipped", "it had no samples and had never run")
_NO_BINARY = Verification("skipped", "a DLC is not compiled yet")
_NOT_ASKED = Verification("skipped", "it was saved without verifying")
_CANNOT_RUN = Verification("skipped", "it could not be verified where it was saved")


def prepare_for_saving(artifact: Artifact, verify: bool) -> Artifact:
    """Add each graph's origin, limits and verdict. A loaded artifact has them already."""
    if artifact.options is None:
        return artifact
    graphs = []
    for graph in artifact.manifest.graphs:
        # A graph that came from a DLC has no source, and has its origin and limits from there.
        source = artifact.sources.get(graph.name)
        verdict = _verify(artifact, graph.name, source) if verify else _NOT_ASKED
        if source is not None:
            origin = source.origin and source.origin | {"quantized": source.quantized}
            graph = replace(_add_safe_ranges(artifact, graph), origin=origin)
        graphs.append(replace(graph, verified=verdict))
    return replace(artifact, manifest=replace(artifact.manifest, graphs=tuple(graphs)))


def _add_safe_ranges(artifact: Artifact, graph: GraphManifest) -> GraphManifest:
    """Give a float graph's inputs the ranges within which it does not overflow."""
    source, options = artifact.sources[graph.name], artifact.options
    if source.quantized or options is None or not options.backend.narrow:
        return graph

    def probe(own: GraphManifest, stage: Stage | None = None) -> Mapping[str, Any]:
        ranges: Mapping[str, Any] | None = artifact.entry.note(subject := f"safe ranges {own.name}")
        if ranges is None:
            from qairt._compiler.guards.probing import find_safe_ranges
            from qairt._compiler.lower.lowering import load_repaired_graph

            part = source
            if stage:
                part = make_stage_source(source, own.name, stage.inputs, stage.outputs, True)
                part = part.with_samples(measure_samples(source, stage.inputs))
            ranges = find_safe_ranges(load_repaired_graph(part, options), part.list_samples())
            artifact.entry.set_note(subject, ranges)
        return ranges

    if not graph.stages:
        return _set_safe_ranges(graph, probe(graph))
    # The host's stages have float32, and those with open shapes have files to be verified against.
    found = {g.name: probe(g, s) for s in graph.stages if not s.sha256 for g in s.graphs}
    graph = graph.map_staged_graphs(lambda g: _set_safe_ranges(g, found.get(g.name, {})))
    return _set_safe_ranges(graph, ChainMap(*map(dict, found.values())))


def _set_safe_ranges(graph: GraphManifest, ranges: Mapping[str, Any]) -> GraphManifest:
    inputs = (
        binding._replace(safe_range=(found[0], found[1]))
        if (found := ranges.get(binding.source.name))
        else binding
        for binding in graph.inputs
    )
    return replace(graph, inputs=tuple(inputs))


def _verify(artifact: Artifact, graph: str, source: Source | None) -> Verification:
    samples = _pick_samples([*source.sample_data, *source.calibration_samples] if source else [])
    if not artifact.is_compiled:
        return _NO_BINARY
    if not samples:
        earlier = artifact.find_verified(graph)
        return Verification("passed", f"in a call; {earlier.reason}") if earlier else _NEVER_RUN
    if stored := artifact.entry.note(subject := f"verified on samples {graph}"):
        return Verification(*stored)
    with contextlib.closing(JudgedExecutor(artifact)) as judged:
        try:
            runs = [
                judged.run(dict(x), RunOptions(verify="always"), LOCAL, graph).run for x in samples
            ]
        except AccuracyError as error:
            error.args = (
                f"{artifact.name!r} was not saved, because it gets one of its own samples wrong. "
                f"{error.result.run.verified.reason} To save it all the same, pass "
                "verify=False, or --no-verify.",
            )
            raise
        except QairtError as error:
            warn(f"{graph!r} is saved unverified, because it cannot run here. {error}")
            return _CANNOT_RUN
    verdict = find_least_sure([run.verified for run in runs])
    if verdict.status != "passed":
        # Its reason may quote a path.
        warn(f"{graph!r} is saved unverified: {verdict.reason}")
        return _CANNOT_RUN
    place = "the emulator" if runs[0].emulated else "the NPU"
    count = format_count(len(samples), "sample")
    verdict = Verification("passed", f"on {count}, on {place}; {verdict.reason}")
    artifact.entry.set_note(subject, verdict)
    return verdict


def _pick_samples(samples: Sequence[Values]) -> list[Values]:
    """Pick the first, the largest and the smallest: each costs a run of the emulator."""
    sizes = [
        max((np.abs(a).max(initial=0) for a in sample.values() if a.dtype.kind == "f"), default=0)
        for sample in samples
    ]
    chosen = {0, int(np.argmax(sizes)), int(np.argmin(sizes))} if samples else set()
    return [samples[index] for index in sorted(chosen)]
