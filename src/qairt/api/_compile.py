"""`qairt.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from time import perf_counter
from typing import Any

from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.conversion import specialize
from qairt._compiler.lower.settings import list_ignored
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, suggest, warn
from qairt._runtime.record import ACTIVE, GraphProfile, ProfilingData
from qairt.api._options import make_compile_options
from qairt.api._placement import find_target
from qairt.api.compiled_model import CompiledModel
from qairt.api.compiler.config import CompileConfig, TuneConfig
from qairt.api.configs._backend import parse_backend
from qairt.api.configs.common import BackendType
from qairt.api.model import Model

_Shapes = Mapping[str, Sequence[int]]


def compile(
    model: Model | Sequence[Model],
    *,
    backend: BackendType | str | None = None,
    config: CompileConfig | None = None,
    shapes: Sequence[_Shapes] | None = None,
) -> CompiledModel:
    """Compile for one chip, by default for the HTP of SM8650, or on a Snapdragon for its own.

    Args:
        model: A model, or a list of them for one binary with a graph for each.
        backend: What to compile for, if there is no `config`; by default, what `convert` was told.
        config: The chip, and how to compile.
        shapes: A list of `{input: shape}`, for a graph each. A call takes the one that fits.

    Returns:
        The compiled model, to call or to save.

    Raises:
        QairtError: A node cannot run on the backend, a shape is open, or an option does not fit.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    for each in models or [None]:
        if not isinstance(each, Model):
            raise ArgumentError(
                f"`compile` takes a Model or a list of them, but got {type(each).__name__}. "
                "Make one with qairt.convert(path)."
            )
    config = _choose_config(backend or (None if config else models[0]._made_for), config)
    given = parts = [each._model for each in models]
    if shapes is not None:
        parts = list(_specialize_each(given, shapes))

    recording, start = ACTIVE.get(), perf_counter()
    names = [part.name for part in parts] if shapes else [n for m in models for n in m.graph_names]
    options, level = make_compile_options(config, names, recording)
    if shapes is not None:
        options = _share_graph_config(options, given[0].name, names)
    tuning = None
    if config.tune:
        from qairt._tuning.search import tune

        search = TuneConfig() if config.tune is True else config.tune
        device = search.device and find_target(search.device)
        options, tuning = tune(parts, options, search.seconds, device, search.executor)
    artifact = compile_sources(parts, options, chosen_by_shape=shapes is not None)
    for setting, reason in list_ignored(options, artifact.manifest).items():
        warn(f"{setting} was not applied to {given[0].name!r}: {reason}.")
    if recording is not None:
        recording.add(_make_profile(artifact, options, str(level), perf_counter() - start))
    compiled = CompiledModel._wrap(replace(artifact, name=given[0].name))
    compiled._tuning = tuning
    return compiled


def _choose_config(
    backend: BackendType | str | None, config: CompileConfig | None
) -> CompileConfig:
    if config is None:
        return CompileConfig(backend=parse_backend(backend or BackendType.HTP))
    if not isinstance(config, CompileConfig):
        raise ArgumentError(f"config is a {type(config).__name__}. Expected a CompileConfig.")
    if backend is not None and parse_backend(backend) != config.backend:
        raise ArgumentError(
            f"backend is {backend}, but the config is for {config.backend}. Give it only once."
        )
    return config


def _specialize_each(models: Sequence[AnyModel], shapes: Sequence[_Shapes]) -> list[Source]:
    source = models[0]
    if len(models) != 1 or not isinstance(source, Source):
        raise ArgumentError("`shapes` applies to one ONNX model. Pass that model alone.")
    example = "Expected a list such as [{'x': (1, 80)}, {'x': (1, 160)}]."
    if not isinstance(shapes, list | tuple) or not shapes:
        raise ArgumentError(f"shapes is {shapes!r}. {example}")
    inputs = [tensor.name for tensor in source.spec.inputs]
    sources: dict[object, Source] = {}
    for entry in shapes:
        if not isinstance(entry, Mapping) or not all(map(_is_shape, entry.values())):
            raise ArgumentError(f"shapes holds {entry!r}. {example}")
        if unknown := [name for name in entry if name not in inputs]:
            raise ArgumentError(
                f"shapes names {unknown[0]!r}, which is no input. {suggest(unknown[0], inputs)}"
            )
        special = specialize(source, {name: tuple(map(int, s)) for name, s in entry.items()}, {})
        if special.spec.inputs in sources:
            raise ArgumentError(f"shapes holds {entry!r} twice. Keep one.")
        sources[special.spec.inputs] = special
    return [
        replace(special, name=source.name if len(sources) == 1 else f"{source.name}_{index}")
        for index, special in enumerate(sources.values())
    ]


def _is_shape(shape: object) -> bool:
    return isinstance(shape, list | tuple) and all(
        isinstance(size, Integral) and int(size) >= 0 for size in shape
    )


def _share_graph_config(
    options: CompileOptions, model: str, graphs: Sequence[str]
) -> CompileOptions:
    """Apply a graph config with the model's name to each graph that has none of its own."""
    settings = {graph.name: graph for graph in options.engine.graphs}
    if shared := settings.pop(model, None):
        settings = {name: shared._replace(name=name) for name in graphs} | settings
    return replace(options, engine=options.engine._replace(graphs=tuple(settings.values())))


def _make_profile(
    artifact: Artifact, options: CompileOptions, level: str, seconds: float
) -> ProfilingData:
    return ProfilingData(
        "compile",
        artifact.name,
        level,
        "optrace" if options.engine.optrace else None,
        options.backend.name,
        options.chip.name,
        emulated=False,
        load_seconds=seconds,
        load_events=artifact.compile_events,
        graphs=[GraphProfile(g.name, source_map=g.source_map) for g in artifact.manifest.graphs],
    )
