"""Makes the files that engines load, from sources and DLCs, through the cache."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qairt._compiler.artifact import AnyModel, Artifact, make_facts
from qairt._compiler.conversion import load_graph
from qairt._compiler.lower import settings
from qairt._compiler.lower.binding import bind_to_built
from qairt._compiler.lower.toolchain import Toolchain, describe, require_compilable
from qairt._compiler.request import BACKEND_BINARY, CompileOptions
from qairt._compiler.source import Source
from qairt._core.atomic import copy_into, replace_atomically
from qairt._core.backends import CPU, HTP
from qairt._core.cache import find_or_build, make_key
from qairt._core.errors import ArgumentError, CompilerFailedError, UnsupportedError, suggest
from qairt._core.findings import add_to_refusal
from qairt._formats.external_data import GRAPH_FILE
from qairt._formats.manifest import GraphManifest, Manifest
from qairt._protocol.messages import Description, Dlc
from qairt._protocol.options import FileFormat
from qairt._targets.libraries import require_wheel


def compile_sources(
    models: Sequence[AnyModel], options: CompileOptions, chosen_by_shape: bool = False
) -> Artifact:
    """Compile one binary with a graph for each source and for each graph of a DLC."""
    names = [name for model in models for name in model.graphs]
    options = settings.fit_to_chip(options, names)
    sources = {model.name: model for model in models if isinstance(model, Source)}
    for model in models:
        require_compilable(model, options)

    def build(folder: Path) -> dict[str, Any]:
        (folder / "scratch").mkdir()
        try:
            return _build_binary(models, options, manifest, folder, finalize=False)
        except CompilerFailedError:
            if not sources or options.forced_rewrites:
                raise
        # This time each graph is finalized alone and without rewrites, which finds the culprit.
        return _build_binary(models, options, manifest, folder, finalize=True)

    manifest = Manifest(
        options.backend,
        (),
        options.chip,
        quantized=any(model.quantized for model in models),
        weight_sharing=options.engine.weight_sharing,
        debug=options.debug,
        chosen_by_shape=chosen_by_shape,
        profiling_level=options.engine.profiling_level,
    )
    key = make_key("compile", identify_request(models, options), chosen_by_shape)
    artifact = Artifact.from_entry(names[0], find_or_build(key, build))
    if options.backend_binary is not None:
        with replace_atomically(options.backend_binary) as file:
            copy_into(file, artifact.entry.folder / BACKEND_BINARY)
    origins = (model.unchecked for model in models if isinstance(model, Artifact))
    unchecked = " or ".join(filter(None, origins)) or None
    return replace(artifact, sources=sources, options=options, unchecked=unchecked)


class LoweredModels(NamedTuple):
    """The graphs of some models, and the DLCs that make their binary."""

    graphs: list[GraphManifest]
    dlcs: list[Dlc]
    options: CompileOptions
    """With settings for each DLC."""
    range_proofs: dict[str, object]
    declined: list[str]
    """The rewrites that could be made in more places."""


def lower_models(
    models: Sequence[AnyModel], options: CompileOptions, folder: Path, finalize: bool = False
) -> LoweredModels:
    sources = [model for model in models if isinstance(model, Source)]
    lowered = LoweredModels([], [], options, {}, [])
    for model in models:
        if isinstance(model, Artifact):
            lowered.graphs.extend(model.manifest.graphs)
            lowered.dlcs.append(_make_dlc(model, options))
            continue
        Toolchain(options).start()
        from qairt._compiler.stages.placement import place

        graph, pieces = place(model, _select_outputs(options, model, sources), folder, finalize)
        lowered.graphs.append(graph)
        for piece in pieces:
            lowered.dlcs.append(Dlc(str(piece.path), piece.graph.name))
            lowered.range_proofs[piece.graph.name] = piece.range_proof
            lowered.declined.extend(n for n in piece.declined if n not in lowered.declined)
    return lowered._replace(options=settings.spread_over_stages(options, lowered.graphs))


def _build_binary(
    models: Sequence[AnyModel],
    options: CompileOptions,
    manifest: Manifest,
    folder: Path,
    finalize: bool,
) -> dict[str, Any]:
    graphs, dlcs, spread, proofs, declined = lower_models(models, options, folder, finalize)
    binary = Description(sdk_version=require_wheel().sdk_version, graphs=())
    if dlcs:
        name = ", ".join(graph.name for graph in graphs)
        binary = Toolchain(spread).finalize(dlcs, name, folder / FileFormat.BINARY.value)
    shutil.rmtree(folder / "scratch", ignore_errors=True)

    by_name = {graph.name: graph for graph in binary.graphs}
    # The SDK's own generator keeps the DLCs' names for the graphs.
    pairs = zip((each for graph in graphs for each in graph.built), binary.graphs, strict=True)
    bound = {g.name: bind_to_built(g, by_name.get(g.name, built), spread) for g, built in pairs}

    def bind(graph: GraphManifest) -> GraphManifest:
        if not graph.stages:
            return bound[graph.name]
        graph = graph.map_staged_graphs(bind)
        return replace(graph, settings=next((each.settings for each in graph.built), {}))

    chip = settings.complete_chip(options, binary.arch if dlcs else options.chip.arch)
    finished = replace(
        manifest, graphs=tuple(map(bind, graphs)), chip=chip, sdk_version=binary.sdk_version
    )
    more = {"events": binary.events, "range_proofs": proofs, "declined": declined}
    return make_facts(FileFormat.BINARY, finished, **more)


def lower_source(source: Source, options: CompileOptions) -> Artifact:
    """Lower a source to a DLC."""
    require_compilable(source, options)
    # A DLC is for any chip, and its tensors can be asked for.
    whole = replace(options, allow_cpu_fallback=False, rewrites=None)

    def build(folder: Path) -> dict[str, Any]:
        Toolchain(options).start()
        from qairt._compiler.stages.placement import place

        (folder / "scratch").mkdir()
        with add_to_refusal("A DLC holds no stages, so compile the ONNX model with that option."):
            (lowered,) = place(source, whole, folder).pieces
        path = lowered.path.rename(folder / FileFormat.DLC.value)
        shutil.rmtree(folder / "scratch")
        graph = bind_to_built(lowered.graph, describe(path, FileFormat.DLC).graphs[0], options)
        version = require_wheel().sdk_version
        manifest = Manifest(HTP, (graph,), sdk_version=version, quantized=source.quantized)
        return make_facts(FileFormat.DLC, manifest)

    entry = find_or_build(make_key("lower", _identify(source), _drop_log_level(options)), build)
    artifact = Artifact.from_entry(source.name, entry)
    return replace(artifact, sources={source.name: source}, options=options)


def prepare_for_onnx_runtime(
    source: Source, debug: bool, set_output_tensors: Sequence[str]
) -> Artifact:
    """Give a source the outputs that were asked for, and integers at a quantized boundary."""
    if not (source.quantized or debug or set_output_tensors):
        graph = GraphManifest.as_is(source.spec, stored_map=source.entry.facts["source_map"])
        manifest = Manifest(CPU, (graph,))
        return Artifact(source.name, FileFormat.ONNX, source.entry, manifest, {source.name: source})

    def build(folder: Path) -> dict[str, Any]:
        from qairt._compiler import boundary
        from qairt._graph.graphs import infer_shapes, save_model, tidy

        model, source_map = load_graph(source), source.source_map
        infer_shapes(model)
        exposed = boundary.expose(model, set_output_tensors, source_map)
        if debug:
            taken = [*source.spec.outputs, *(binding.source for binding in exposed)]
            exposed += boundary.expose_layers(model, source_map, taken, {}, fixed_only=False)
        inputs, outputs = boundary.bind(model, source.spec, host_constants=False)
        tidy(model)
        save_model(model, folder / GRAPH_FILE)
        graph = boundary.make_manifest(model, source.name, inputs, outputs + exposed, source_map)
        return make_facts(FileFormat.ONNX, Manifest(CPU, (graph,), quantized=source.quantized))

    key = make_key("expose", source.key, source.name, debug, tuple(set_output_tensors))
    artifact = Artifact.from_entry(source.name, find_or_build(key, build))
    return replace(artifact, sources={source.name: source})


def identify_request(models: Sequence[AnyModel], options: CompileOptions) -> object:
    """Give all that decides a binary, for a cache key."""
    return list(map(_identify, models)), _drop_log_level(options), Toolchain(options).key


def _drop_log_level(options: CompileOptions) -> CompileOptions:
    """Keep `log_level` out of a cache key: it changes no result."""
    return replace(options, engine=options.engine._replace(log_level=None))


def _identify(model: AnyModel) -> object:
    if isinstance(model, Source):
        return (model.name, model.key, model.samples_key)
    return (model.entry.key, list(model.graphs))


def _select_outputs(
    options: CompileOptions, source: Source, sources: Sequence[Source]
) -> CompileOptions:
    """Keep the `set_output_tensors` that this graph has, and those that no graph has."""

    def has(model: Source, name: str) -> bool:
        return any(name in node.outputs for node in model.source_map.graph)

    names = (
        name
        for name in options.set_output_tensors
        if has(source, name) or not any(has(other, name) for other in sources)
    )
    return replace(options, set_output_tensors=tuple(names))


def _make_dlc(dlc: Artifact, options: CompileOptions) -> Dlc:
    graphs = dlc.manifest.graphs
    exposed: Sequence[str] = options.set_output_tensors
    if options.debug or exposed:
        maps = [graph.source_map for graph in graphs if graph.source_map]
        if any(own.source != own.graph for own in maps):
            raise UnsupportedError(
                f"The DLC {dlc.name!r} no longer has its source's layouts, so it cannot give "
                "intermediate tensors. Use debug or set_output_tensors on the ONNX model."
            )
        known = [name for own in maps for node in own.graph for name in node.outputs]
        if unknown := set(exposed) - set(known):
            name = min(unknown)
            raise ArgumentError(
                f"set_output_tensors names {name!r}, which no node computes. {suggest(name, known)}"
            )
        exposed = known if options.debug else exposed
    return Dlc(str(dlc.path), graphs[0].name if len(graphs) == 1 else None, tuple(exposed))
