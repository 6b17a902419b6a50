"""Decides what a target loads for a model, a backend and a set of options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qairt._backends.webgpu import safe_options
from qairt._compiler.artifact import Artifact
from qairt._compiler.compilation import compile_sources, for_onnx_runtime, lower_source
from qairt._compiler.lower.sdk_tools import with_graphs_renamed
from qairt._compiler.lower.settings import ignored
from qairt._compiler.lower.toolchain import require_compilable
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.backends import AIC, CPU, GPU, HTP, BackendSpec
from qairt._core.chips import Chip, resolve_chip
from qairt._core.errors import ArgumentError, UnsupportedError, listed, suggest
from qairt._core.findings import InputLimit
from qairt._formats.manifest import GraphManifest
from qairt._protocol.options import EngineOptions, FileFormat, GraphOptions
from qairt._runtime.compatibility import require_compatible, require_unchanged
from qairt._runtime.options import RunOptions
from qairt._targets.gpu import gpu_route
from qairt._targets.interface import Program, Target, TargetFacts

QNN_PROVIDER = "QNNExecutionProvider"
_WEBGPU_PROVIDER = "WebGpuExecutionProvider"
_INT64_ON_WEBGPU = InputLimit(
    -(2**31), 2**31 - 1, "WebGPU computes int64 in 32 bits, unless allow_cpu_fallback is set"
)


class Prepared(NamedTuple):
    artifact: Artifact
    graph: GraphManifest
    program: Program
    engine: EngineOptions
    emulated: bool
    unapplied: Mapping[str, str]
    must_place_all: bool = False
    """Whether nodes that a provider leaves to the CPU are an error."""


def backend_of(model: Source | Artifact, options: RunOptions) -> BackendSpec:
    if isinstance(model, Source):
        return options.backend or CPU
    if options.engine.provider is not None:
        raise ArgumentError(
            f"An execution provider runs ONNX, but {model.name!r} is already lowered to QNN. "
            "Leave `provider` out, or call the model that `qairt.convert` gives."
        )
    own = model.manifest.backend
    if model.format is not FileFormat.DLC and options.backend not in (None, own):
        raise ArgumentError(
            f"{model.name!r} is compiled for {own} and cannot run on {options.backend}. Leave "
            f"`backend` out, or call the uncompiled model with backend='{options.backend}'."
        )
    return options.backend or own


def needs_fixed_shapes(options: RunOptions, target: Target) -> bool:
    """Whether a source is specialized to each call's shapes and parameter inputs."""
    if options.engine.provider is not None:
        return options.engine.provider in (QNN_PROVIDER, _WEBGPU_PROVIDER)
    if options.backend not in (None, CPU) or options.engine.library is not None:
        return True
    return not target.facts(CPU).runs_onnx


def prepare(model: Source | Artifact, graph: str, options: RunOptions, target: Target) -> Prepared:
    backend = backend_of(model, options)
    _require_options_fit(backend, options)
    provider = options.engine.provider
    facts = target.facts(backend if provider is None else CPU)
    if provider is not None:
        assert isinstance(model, Source)
        return _on_provider(model, backend, options, facts)
    if backend in (CPU, GPU) and isinstance(model, Source) and options.engine.library is None:
        if backend == CPU and facts.runs_onnx:
            return _on_provider(model, backend, options, facts)
        if backend == GPU and gpu_route(facts.chip, target.is_local) == "webgpu":
            return _on_webgpu(model, options, facts)
    return _on_qnn(model, graph, backend, options, facts, target)


def _require_options_fit(backend: BackendSpec, options: RunOptions) -> None:
    if options.htp_configs and (backend != HTP or options.engine.provider):
        where = "an execution provider" if options.engine.provider else f"backend {backend}"
        raise ArgumentError(
            f"{' and '.join(options.htp_configs)} configure the HTP backend, but this call runs on "
            f"{where}. Pass backend='HTP', or leave that out."
        )
    if options.chip is not None and backend in (CPU, GPU):
        raise ArgumentError(
            f"soc_details names the NPU to emulate, but this call runs on {backend}. Pass "
            "backend='HTP', or leave soc_details out."
        )
    for package in options.engine.op_packages:
        if backend == CPU and package.target == "HTP":
            raise ArgumentError(
                f"Op package {package.path!r} is for HTP, but this call runs on the CPU. Pass "
                "backend='HTP', or the package's CPU build."
            )


def _chip_for(
    facts: TargetFacts, options: RunOptions, built_for: Chip | None, unapplied: dict[str, str]
) -> Chip:
    if facts.chip and options.chip and facts.chip.soc_model != options.chip.soc_model:
        unapplied["soc_details"] = f"the device is {facts.chip}, not {options.chip}"
    return facts.chip or options.chip or built_for or resolve_chip()


def _program(artifact: Artifact, backend: BackendSpec, chip: Chip | None) -> Program:
    manifest = artifact.manifest
    graphs = tuple(graph.native for graph in manifest.graphs)
    return Program(
        artifact.format,
        artifact.path,
        backend,
        graphs,
        chip,
        artifact.companions,
        manifest.sdk_version,
    )


def _require_onnx_runtime_takes(engine: EngineOptions, backend: object) -> None:
    if engine.platform_options is not None:
        raise UnsupportedError(
            f"platform_options {engine.platform_options!r} are for a QNN backend library, but "
            f"this model runs on {backend} through ONNX Runtime. Leave them out."
        )
    if engine.profiling_level == "linting":
        raise UnsupportedError(
            "The profiling level 'linting' needs a model that runs wholly on HTP. Use 'detailed'."
        )


def _on_provider(
    source: Source, backend: BackendSpec, options: RunOptions, facts: TargetFacts
) -> Prepared:
    """ONNX Runtime runs the source: on its CPU provider, or on the one that the options name."""
    engine, chip = options.engine, None
    unapplied: dict[str, str] = {}
    _require_onnx_runtime_takes(engine, backend)
    if options.strict:
        unapplied["cache_compatibility_mode"] = "only a context binary has a compatibility to check"
    if engine.provider == QNN_PROVIDER and backend == HTP:
        chip = _chip_for(facts, options, None, unapplied)
        given = dict(engine.provider_options)
        require_compilable(source, CompileOptions(chip))
        if chip.vtcm_mb is not None and int(given.get("vtcm_mb", 0)) > chip.vtcm_mb:
            raise ArgumentError(
                f"QNN option vtcm_mb is {given['vtcm_mb']}, but {chip.name} has {chip.vtcm_mb} MB. "
                "Lower it or leave it out."
            )
        given["soc_model"] = str(chip.soc_model)
        engine = engine._replace(provider_options=tuple(given.items()))
    if engine.provider == _WEBGPU_PROVIDER:
        given = safe_options(source) | dict(engine.provider_options)
        engine = engine._replace(provider_options=tuple(given.items()))
    artifact = for_onnx_runtime(source, options.debug, options.set_output_tensors)
    if options.debug:
        engine = engine._replace(exact_quantization=engine.provider is None)
    strictly = engine.provider is not None and not options.allow_cpu_fallback
    program = _program(artifact, backend, chip)
    return Prepared(
        artifact, artifact.manifest.graphs[0], program, engine, False, unapplied, strictly
    )


def _on_webgpu(source: Source, options: RunOptions, facts: TargetFacts) -> Prepared:
    narrow = not options.allow_cpu_fallback
    settings = (("enableInt64", "1"),) if narrow else ()
    engine = options.engine._replace(provider=_WEBGPU_PROVIDER, provider_options=settings)
    prepared = _on_provider(source, GPU, replace(options, engine=engine), facts)
    inputs = tuple(
        binding._replace(limit=_INT64_ON_WEBGPU)
        if narrow and binding.source.dtype == np.int64
        else binding
        for binding in prepared.graph.inputs
    )
    return prepared._replace(graph=replace(prepared.graph, inputs=inputs))


def _on_qnn(
    model: Source | Artifact,
    name: str,
    backend: BackendSpec,
    options: RunOptions,
    facts: TargetFacts,
    target: Target,
) -> Prepared:
    unapplied: dict[str, str] = {}
    is_compiled = isinstance(model, Artifact) and model.format is not FileFormat.DLC
    chip = _chip_for(
        facts, options, model.manifest.chip if isinstance(model, Artifact) else None, unapplied
    )
    if backend == HTP:
        chip.require_htp()
    watch = backend == HTP and options.may_watch and (target.is_device or not facts.emulated)
    if isinstance(model, Artifact) and is_compiled:
        require_unchanged(model, _graph_named(model, name), options)
        artifact = _with_watches(model) if watch else model
    elif backend in (CPU, GPU):
        # These backends prepare a graph where it runs.
        artifact = _as_dlc(model, _compile_options(options, backend, chip, [name]))
    else:
        names = [name] if isinstance(model, Source) else [g.name for g in model.manifest.graphs]
        asked = _compile_options(options, backend, chip, names)
        is_float = isinstance(model, Source) and not model.quantized
        artifact = compile_sources([model], replace(asked, watch=watch and is_float))
        unapplied |= ignored(asked, artifact.manifest)
    if artifact.manifest.weight_sharing and facts.emulated:
        artifact = _without_shared_weights(artifact, unapplied)
    if artifact.format is not FileFormat.DLC:
        require_compatible(artifact, chip, facts, target.label, options.strict)

    natives = {graph.name: graph.native.name for graph in artifact.manifest.graphs}
    enabled = tuple(natives[graph] for graph in options.engine.enable_graphs)
    engine = options.engine._replace(graphs=(), weight_sharing=False, enable_graphs=enabled)
    if engine.extension is not None:
        engine = engine._replace(extension=with_graphs_renamed(engine.extension, natives))
    if artifact.format is FileFormat.ONNX:
        engine = _for_mixed_model(artifact, engine, chip, unapplied)
    program = _program(artifact, backend, None if backend in (CPU, GPU, AIC) else chip)
    return Prepared(
        artifact, _graph_named(artifact, name), program, engine, facts.emulated, unapplied
    )


def _with_watches(artifact: Artifact) -> Artifact:
    """The same compilation with the output that a guard reads, where there can be one."""
    options, manifest = artifact.recipe, artifact.manifest
    if options is None or manifest.quantized or artifact.format is not FileFormat.BINARY:
        return artifact
    options = replace(options, watch=True, backend_binary=None)
    return compile_sources(list(artifact.sources.values()), options, manifest.chosen_by_shape)


def _graph_named(artifact: Artifact, name: str) -> GraphManifest:
    return next(graph for graph in artifact.manifest.graphs if graph.name == name)


def require_enabled(graph: str, names: list[str], options: RunOptions) -> None:
    enabled = options.engine.enable_graphs
    for name in enabled:
        if name not in names:
            raise ArgumentError(
                f"enable_graphs names {name!r}, which is not a graph of the model. "
                f"{suggest(name, names)}"
            )
    if enabled and graph not in enabled:
        raise ArgumentError(
            f"Graph {graph!r} is not loaded, because enable_graphs lists only {listed(enabled)}. "
            "Add it to the list, or leave the list empty for all."
        )


def _compile_options(
    options: RunOptions, backend: BackendSpec, chip: Chip, graphs: list[str]
) -> CompileOptions:
    asked = options.engine
    base = options.compile or CompileOptions(chip)
    settings = {graph.name: graph for graph in (*base.engine.graphs, *asked.graphs)}
    if options.strict and backend == HTP:
        for name in graphs:
            graph = settings.get(name, GraphOptions(name))
            settings[name] = graph._replace(vtcm_mb=graph.vtcm_mb or 0)
    engine = base.engine._replace(
        library=asked.library,
        graphs=tuple(settings.values()),
        weight_sharing=asked.weight_sharing,
        op_packages=asked.op_packages,
        extension=asked.extension,
        # The lower levels need nothing from the compiler.
        profiling_level=None if asked.profiling_level == "basic" else asked.profiling_level,
        optrace=asked.optrace,
    )
    return replace(
        base,
        chip=chip,
        backend=backend,
        allow_cpu_fallback=options.allow_cpu_fallback,
        debug=options.debug,
        set_output_tensors=options.set_output_tensors,
        engine=engine,
    )


def _as_dlc(model: Source | Artifact, options: CompileOptions) -> Artifact:
    if isinstance(model, Source):
        return lower_source(model, options)
    if options.debug or options.set_output_tensors:
        raise UnsupportedError(
            f"Intermediate tensors of the DLC {model.name!r} can be had on HTP only. Use debug or "
            "set_output_tensors on the ONNX model."
        )
    return model


def _without_shared_weights(artifact: Artifact, unapplied: dict[str, str]) -> Artifact:
    reason = "the emulator cannot load a binary with shared weights"
    if (options := artifact.recipe) is None:
        raise UnsupportedError(
            f"Cannot run {artifact.name!r} here: {reason}. Run it on a device, or compile it "
            "without weight_sharing_enabled, which gives the same results."
        )
    unapplied["weight_sharing_enabled"] = f"{reason}, so it runs the same graphs without"
    options = replace(options, engine=options.engine._replace(weight_sharing=False))
    return compile_sources(list(artifact.sources.values()), options)


def _for_mixed_model(
    artifact: Artifact, engine: EngineOptions, chip: Chip, unapplied: dict[str, str]
) -> EngineOptions:
    """ONNX Runtime runs a model with nodes on the CPU, so the options go to its QNN provider."""
    _require_onnx_runtime_takes(engine, "HTP and the CPU")
    if engine.profiling_level == "detailed":
        raise UnsupportedError(
            f"{artifact.name!r} has nodes on the CPU, so the NPU's nodes cannot be profiled one by "
            "one. Use the level 'basic', or make every node run on the NPU."
        )
    profile = engine.perf_profile
    settings = {
        "backend_path": engine.library,
        "soc_model": chip.soc_model,
        "offload_graph_io_quantization": 0,
        "htp_performance_mode": None if profile in ("custom", "system_settings") else profile,
        "rpc_control_latency": engine.rpc_control_latency,
        "qnn_context_priority": engine.context_priority,
        "device_id": engine.device_id or None,
    }
    for name, given in (
        ("rpc_polling_time", engine.rpc_polling_time is not None),
        ("core_id", engine.core_id),
        ("pd_session", engine.signed_pd),
        ("use_mmap", engine.use_mmap),
    ):
        if given:
            unapplied[name] = "ONNX Runtime, which runs models with CPU nodes, has no such setting"
    return engine._replace(
        provider=QNN_PROVIDER,
        provider_options=tuple((k, str(v)) for k, v in settings.items() if v is not None),
        context_priority="normal",
        use_mmap=False,
    )
