"""A graph in stages: those of the NPU run on the target, and those of the host in this process."""

import threading
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from qairt._backends.interface import Backend, LoadPlan
from qairt._backends.options import RunOptions
from qairt._backends.selection import select_backend
from qairt._compiler.artifact import AnyModel
from qairt._compiler.conversion import specialize
from qairt._compiler.lower.settings import DEFAULT_VTCM_MB
from qairt._compiler.source import Source
from qairt._compiler.stages.files import open_stage
from qairt._core import operator_traits as traits
from qairt._core.backends import CPU
from qairt._core.errors import ArgumentError, UnsupportedError, warn
from qairt._core.findings import PlacementError
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.tensors import Array, TensorSpec, Values
from qairt._formats.manifest import Binding, GraphManifest, Stage, measure_npu_share
from qairt._protocol.options import EngineOptions, GraphOptions
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.sessions import SessionPool, make_room
from qairt._targets.interface import Inference, LoadReport, Session, Target
from qairt._targets.local import LOCAL

_SHAPES_WITHOUT_WARNING = 2


def load_graph_on(
    model: AnyModel, name: str, options: RunOptions, target: Target, pool: SessionPool
) -> LoadedGraph:
    """Compile a graph if need be, and load it."""
    backend = select_backend(model, options, target)
    plan = backend.plan(model, name)
    if not plan.graph.stages:
        return LoadedGraph(model, backend, plan, options, pool)
    graph = plan.graph
    if options.engine.batch_multiplier > 1:
        _require_fixed(graph.spec.outputs)
    native = replace(
        graph.native,
        inputs=tuple(_as_passed(b, options.is_native_input(b.source.name)) for b in graph.inputs),
        outputs=tuple(_as_passed(b, options.native_outputs) for b in graph.outputs),
    )
    plan = plan._replace(graph=replace(graph, native=native))
    return StagedGraph(model, backend, plan, options, pool)


def _require_fixed(outputs: Sequence[TensorSpec]) -> None:
    if found := next((tensor for tensor in outputs if not tensor.is_fixed), None):
        raise UnsupportedError(
            f"batch_multiplier joins the results of its parts, but the size of {found} depends on "
            "the data. Pass a list of inputs instead."
        )


def _as_passed(binding: Binding, is_native: bool) -> TensorSpec:
    """Describe a tensor of the model as the session has it: a native one as its integers."""
    tensor = binding.source
    if is_native and tensor.quantization and tensor.dtype.kind == "f":
        return replace(tensor, dtype=tensor.quantization.dtype)
    return replace(tensor, quantization=None)


class StagedGraph(LoadedGraph):
    """A loaded graph whose session runs other loaded graphs in turn."""

    def _open_session(self) -> Session:
        nodes = self.manifest.source_map.source if self.manifest.source_map else ()
        layers = (node for node in nodes if node.op_type not in traits.QUANTIZERS)
        self._layers = [name for node in layers for name in node.outputs if self.options.debug]
        return _StagedSession(self.model, self.backend, self.plan, self.options, self.pool)

    def make_step(self, inputs: Values, inference: Inference, skip: Collection[str] = ()) -> Step:
        step = super().make_step(inputs, inference, skip)
        if step.outputs is None:
            return step
        stages = inference.stages
        runs = [
            _split_by_part(stages, part) for part in range(self.options.engine.batch_multiplier)
        ]
        for name in self._layers:
            # Parts whose shapes follow the data, and scalars, do not make up a batch.
            shapes = {values[name].shape for values in runs if name in values}
            if name not in step.outputs and len(shapes) == 1 and (len(runs) == 1 or all(shapes)):
                step.outputs[name] = _join([values[name] for values in runs])
        ran = [each for pair in stages for each in _describe_as_run(*pair)]
        on_host = (node for stage in ran if stage.kind == "host" for node in stage.nodes)
        step.record = self.record._replace(
            cpu_nodes=tuple(dict.fromkeys(on_host)), npu_share=measure_npu_share(ran)
        )
        return step


def _split_by_part(stages: Sequence[tuple[Stage, Step]], part: int) -> dict[str, Array]:
    """Give the tensors of one part of a multiplied batch, for which the stages ran once more."""
    count = len({id(stage) for stage, _ in stages})
    own = stages[part * count : (part + 1) * count]
    return {name: array for _, step in own for name, array in (step.outputs or {}).items()}


def _join(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _describe_as_run(stage: Stage, step: Step) -> Iterator[Stage]:
    """Correct a stage with open shapes by what this call's shapes made of it."""
    graph = step.graph
    if graph.manifest.stages:
        for inner in step.inference.stages:
            yield from _describe_as_run(*inner)
    elif stage.kind == "npu" and isinstance(graph.model, Source):
        kind = "host" if graph.backend.is_reference else "npu"
        yield stage._replace(kind=kind, multiply_adds=graph.model.multiply_adds)
    else:
        yield stage


class _StagedSession(Session):
    """The stages of one graph, with the tensors between them as the source has them."""

    concurrent = True

    def __init__(
        self,
        model: AnyModel,
        backend: Backend,
        plan: LoadPlan,
        options: RunOptions,
        pool: SessionPool,
    ) -> None:
        self._graph, self._parts = plan.graph, options.engine.batch_multiplier
        self._stages = [
            _LoadedStage(f"{plan.graph.name}_stage{index + 1}", stage, model, backend, plan, pool)
            for index, stage in enumerate(plan.graph.stages)
        ]
        sessions = {graph.session: None for each in self._stages for graph in each.graphs.values()}
        reports = [session.report for session in sessions]
        self.report = LoadReport(
            sum(report.seconds for report in reports),
            [event for report in reports for event in report.events],
            {name: reason for report in reports for name, reason in report.unapplied.items()},
        )

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        native, runs, steps = self._graph.native, [], []
        for part in range(self._parts):
            own = inputs if self._parts == 1 else [np.split(x, self._parts)[part] for x in inputs]
            values = {
                t.name: dequantize(x, t.quantization).astype(b.source.dtype)
                if t.quantization
                else x
                for t, b, x in zip(native.inputs, self._graph.inputs, own, strict=True)
            }
            for loaded in self._stages:
                step = loaded.run({name: values[name] for name in loaded.stage.inputs}, timeout)
                values |= step.outputs or {}
                steps.append((loaded.stage, step))
            runs.append(values)
        joined = ((t.quantization, _join([run[t.name] for run in runs])) for t in native.outputs)
        # A copy, since an output may be an input, or be read again to verify a stage.
        outputs = [quantize(y, encoding) if encoding else y.copy() for encoding, y in joined]
        return Inference(outputs, sum(step.inference.seconds for _, step in steps), stages=steps)

    def close(self) -> None:
        """Do nothing: the stages' sessions belong to the pool."""


class _LoadedStage:
    """One stage, with its loaded graphs by the shapes that each takes."""

    def __init__(
        self,
        name: str,
        stage: Stage,
        model: AnyModel,
        backend: Backend,
        plan: LoadPlan,
        pool: SessionPool,
    ) -> None:
        self.stage, self._plan, self._pool, self._target = stage, plan, pool, backend.target
        asked = backend.options
        self._options = RunOptions(
            backend.spec,
            plan.program.chip,
            asked.engine._replace(batch_multiplier=1, enable_graphs=(), graphs=()),
            allow_cpu_fallback=True,
            debug=asked.debug,
            verify="always",
            profiling_level=asked.profiling_level,
            timeout=asked.timeout,
        )
        self.graphs: dict[Hashable, LoadedGraph] = {}
        inner = plan._replace(engine=plan.engine._replace(batch_multiplier=1))
        for graph in stage.graphs:
            key = tuple(tensor.shape for tensor in graph.spec.inputs)
            own = inner._replace(graph=graph)
            self.graphs[key] = LoadedGraph(model, backend, own, self._options, pool)
        self._source: Source | None = None
        if stage.sha256 is not None:
            self._source = open_stage(plan.artifact.entry.folder, stage.sha256, name)
            if stage.kind == "host":
                self.graphs[None] = self._load_on_host(self._source)
        self._lock, self._compiled = threading.Lock(), 0

    def run(self, inputs: Values, timeout: float | None) -> Step:
        inputs = {name: np.asarray(array, order="C") for name, array in inputs.items()}
        graph = self._pick(inputs)
        try:
            return graph.run_once(inputs, timeout)
        except ArgumentError as error:
            if inputs.keys() - {tensor.name for tensor in self._plan.graph.native.inputs}:
                error.args = (f"In {graph.manifest.name!r}, a stage of the model: {error}",)
            raise

    def _pick(self, inputs: Values) -> LoadedGraph:
        source = self._source
        if source is None or self.stage.kind == "host":
            return next(iter(self.graphs.values()))
        constants = {name: inputs[name] for name in source.parameter_inputs}
        key = (*(a.shape for a in inputs.values()), *(a.tobytes() for a in constants.values()))
        with self._lock:
            if key not in self.graphs:
                shapes = {name: a.shape for name, a in inputs.items() if name not in constants}
                graph = self._compile(specialize(source, shapes, constants))
                make_room(self.graphs)
                self.graphs[key] = graph
            return self.graphs[key]

    def _compile(self, special: Source) -> LoadedGraph:
        self._compiled += 1
        if self._compiled == _SHAPES_WITHOUT_WARNING + 1:
            warn(
                f"The shapes of {special.name!r} depend on the data, and it has now been compiled "
                "for three of them. Each new one compiles again, once: the cache keeps it."
            )
        engine = self._options.engine._replace(graphs=_carry_settings(self._plan.graph, special))
        options = replace(self._options, engine=engine, compile=self._plan.artifact.options)
        if options.compile is not None:
            plain = options.compile.engine._replace(graphs=())
            compile = replace(options.compile, engine=plain, backend_binary=None)
            options = replace(options, compile=compile)
        try:
            return load_graph_on(special, special.name, options, self._target, self._pool)
        except PlacementError:
            # Such as for empty tensors. The call's record lists the nodes.
            return self._load_on_host(special)

    def _load_on_host(self, source: Source) -> LoadedGraph:
        asked = self._options.engine
        engine = EngineOptions(
            op_packages=tuple(each for each in asked.op_packages if each.target == CPU.name),
            profiling_level="detailed"
            if asked.profiling_level == "linting"
            else asked.profiling_level,
            # Under this profile, idle threads do not spin while the NPU's stages run.
            perf_profile="balanced",
        )
        options = replace(self._options, backend=CPU, chip=None, engine=engine)
        return load_graph_on(source, source.name, options, LOCAL, self._pool)


def _carry_settings(graph: GraphManifest, stage: Source) -> tuple[GraphOptions, ...]:
    """Give a stage the settings of its model, but for those that a binary reports by default."""
    values = (graph.settings.get(name) or None for name in GraphOptions._fields[1:])
    own = GraphOptions._make([stage.name, *values])
    return (own._replace(vtcm_mb=None) if own.vtcm_mb == DEFAULT_VTCM_MB else own,)
