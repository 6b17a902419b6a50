"""Runs a model in each stage of a comparison, on the same samples."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qairt._accuracy.compare.comparer import Comparer, Observation, make_float_form
from qairt._accuracy.compare.comparison import Comparison
from qairt._accuracy.compare.report import HTP, QUANTIZED
from qairt._accuracy.judged import JudgedExecutor
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.conversion import derive, load_graph
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, cite
from qairt._core.findings import add_to_refusal
from qairt._core.fixed_point import dequantize_outputs, quantize
from qairt._core.progress import track
from qairt._core.tensors import GraphSpec, Values, copy_values
from qairt._formats.manifest import GraphManifest
from qairt._runtime.result import ExecutionResult
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL

_CAME_QUANTIZED = (
    "The model came quantized, so its float form is the same weights without rounding between "
    "layers. To include the weights' error, compare the float model, with this one as `compiled`."
)
_CAME_DYNAMIC = (
    "The model came quantized dynamically, so its float form is the same weights without rounding "
    "the activations. A plain call on the CPU rounds them, as the file does."
)
_IN_STAGES = "To compare that, compile with the option and give the result as `compiled`."
_NO_LAYERS = (
    "The binary gives only its outputs. To see its layers, compile it with "
    "CompileConfig(debug=True), or compare without `compiled`."
)


def compare_models(
    source: Source,
    tested: AnyModel,
    samples: Iterable[Values],
    state: Mapping[str, str],
    options: RunOptions,
    target: Target,
    progress: bool,
) -> Comparison:
    """Set `tested`, which is `source` or was made from it, against the float model on the CPU."""
    reference, notes = source.float_source or source, []
    source_map, stored = reference.source_map, source.spec.outputs if reference.quantized else ()
    if reference.quantized:
        reference = derive(source, "float form to compare", make_float_form)
        notes.append(_CAME_QUANTIZED)
    notes += [_CAME_DYNAMIC] if reference.came_dynamic else []
    tested = _drop_limits(tested)
    graph = _find_graph(source.spec, tested)
    stored = stored or tested.graphs[graph or next(iter(tested.graphs))].outputs

    with contextlib.ExitStack() as stack, add_to_refusal(_IN_STAGES):
        feed = _Feed(samples, state or None, stack)
        inputs, expected = feed.tee(), feed.run(reference, RunOptions(debug=True), LOCAL, None)
        stages = {}
        on_cpu = tested if isinstance(tested, Source) else source
        if on_cpu.quantized:
            stages[QUANTIZED] = feed.observe(on_cpu, on_cpu, RunOptions(), LOCAL, None)
        layered = _expose_layers(tested)
        stages[HTP] = feed.observe(tested, layered, options, target, graph)
        notes += [] if layered else [_NO_LAYERS]
        if cpu_nodes := [node for each in _list_manifests(tested) for node in each.cpu_nodes]:
            notes.append(f"In the HTP stage, these nodes run on the CPU: {cite(cpu_nodes)}.")
        feed.start()
        comparer = Comparer(load_graph(reference), source_map, state, tested.quantized)
        rows: Iterable[Any] = zip(inputs, expected, *stages.values(), strict=True)
        if progress:
            rows = track(rows, f"Comparing {source.name}", None)
        for sample, floats, *results in rows:
            seen = {
                stage: Observation(*(dequantize_outputs(dict(r or ()), stored) for r in pair))
                for stage, pair in zip(stages, results, strict=True)
            }
            comparer.add(sample, dict(floats), seen)
            run = results[-1][0].run

    if changed := comparer.list_changed_by_exposing():
        notes.append(
            f"Exposing every layer changes {cite(changed)} on HTP, so the layers below may not "
            "show the fault. Expose a few at a time with CompileConfig(set_output_tensors=...)."
        )
    return Comparison(
        model=source.name,
        chipset=run.chipset,
        emulated=run.emulated,
        device=run.device,
        samples=comparer.samples,
        stages=tuple(stages),
        outputs={output.name: output for output in comparer.compare_outputs()},
        layers=tuple(comparer.compare_layers()),
        notes=tuple(notes),
    )


class _Feed:
    """The same samples for several runs. Read in step, they keep only a few in memory."""

    def __init__(
        self,
        samples: Iterable[Values],
        state: Mapping[str, str] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._unread: Iterator[Values] = map(copy_values, samples)
        self._state, self._stack = state, stack

    def tee(self) -> Iterator[Values]:
        self._unread, copy = itertools.tee(self._unread)
        return copy

    def start(self) -> None:
        """Stop keeping samples for further runs."""
        self._unread = iter(())

    def run(
        self, model: AnyModel, options: RunOptions, target: Target, graph: str | None
    ) -> Iterator[ExecutionResult]:
        # An executor of its own: the caller's keeps its sessions.
        judged = self._stack.enter_context(contextlib.closing(JudgedExecutor(model)))
        # A full-integer model takes integers where its float original takes real numbers.
        taken = model.graphs.get(graph or "") or next(iter(model.graphs.values()))
        own = {t.name: t.quantization for t in taken.inputs if t.dtype.kind in "iu"}
        samples = (
            {
                n: quantize(x, q) if (q := own.get(n)) and x.dtype.kind == "f" else x
                for n, x in each.items()
            }
            for each in self.tee()
        )
        return judged.map(samples, replace(options, verify="off"), [target], graph, self._state)

    def observe(
        self,
        model: AnyModel,
        layered: AnyModel | None,
        options: RunOptions,
        target: Target,
        graph: str | None,
    ) -> Iterator[tuple[ExecutionResult, ExecutionResult | None]]:
        """Give, for each sample, a result as users get it and one with the layers."""
        if layered is None:
            return ((result, None) for result in self.run(model, options, target, graph))
        exposed = self.run(layered, replace(options, debug=True), target, graph)
        if _has_layers(model):
            return ((result, result) for result in exposed)
        return zip(self.run(model, options, target, graph), exposed, strict=True)


def _list_manifests(model: AnyModel) -> tuple[GraphManifest, ...]:
    return model.manifest.graphs if isinstance(model, Artifact) else ()


def _drop_limits(model: AnyModel) -> AnyModel:
    """Let no limit stop a wrong result, which is what a comparison is there to show."""
    if isinstance(model, Source):
        return model

    def drop(graph: GraphManifest) -> GraphManifest:
        inputs = tuple(binding._replace(safe_range=None) for binding in graph.inputs)
        return replace(graph.map_staged_graphs(drop), inputs=inputs)

    graphs = map(drop, model.manifest.graphs)
    return replace(model, manifest=replace(model.manifest, graphs=tuple(graphs)))


def _has_layers(model: AnyModel) -> bool:
    built = (each for graph in _list_manifests(model) for each in graph.built)
    return any(output.debug_only for graph in built for output in graph.outputs)


def _expose_layers(model: AnyModel) -> AnyModel | None:
    """Give the same model in a form that can give every layer, if there is one."""
    if isinstance(model, Source) or _has_layers(model):
        return model
    if model.recipe is None:
        return None
    options = replace(model.recipe, debug=True)
    return compile_sources(list(model.sources.values()), options, model.chosen_by_shape)


def _find_graph(wanted: GraphSpec, model: AnyModel) -> str | None:
    """Name the graph that was made from `wanted`; None where shapes choose it."""
    graphs = list(model.graphs.values())

    def fits(graph: GraphSpec) -> bool:
        found = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
        return all(
            tensor.name in found
            and (not found[tensor.name].is_fixed or tensor.accepts(found[tensor.name].fixed_shape))
            for tensor in (*wanted.inputs, *wanted.outputs)
            if not tensor.optional
        )

    fitting = [graph.name for graph in graphs if fits(graph)]
    if not fitting:
        has, needs = (", ".join(map(str, (*g.inputs, *g.outputs))) for g in (graphs[0], wanted))
        raise ArgumentError(
            f"{model.name!r} was not compiled from {wanted.name!r}: it has {has}, and the model "
            f"has {needs}. Convert the model as it was for compiling, and keep the binary's .json "
            "file beside it."
        )
    if model.chosen_by_shape:
        return None
    if len(fitting) > 1 and wanted.name not in fitting:
        raise ArgumentError(
            f"The graphs {cite(fitting)} of {model.name!r} all fit {wanted.name!r}. Set "
            "model.name to the one that was compiled from it."
        )
    return wanted.name if wanted.name in fitting else fitting[0]
