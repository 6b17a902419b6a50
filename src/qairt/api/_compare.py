"""`qairt.compare`."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qairt._accuracy.compare.report import HTP, QUANTIZED, Comparison
from qairt._compiler.artifact import Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.conversion import derive, load_graph
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError, listed
from qairt._core.tensors import Array, GraphSpec
from qairt._quantization.recipe import Sample
from qairt._runtime.inputs import detached
from qairt.api._convert import convert
from qairt.api._load import load
from qairt.api._runnable import Runnable
from qairt.api.compiled_model import CompiledModel
from qairt.api.configs.common import ExecutionResult
from qairt.api.converter._dataset import read_samples
from qairt.api.model import Model

if TYPE_CHECKING:
    import onnx

    from qairt.api.configs.device import Device

_CAME_QUANTIZED = (
    "The model came quantized, so its float form is the same weights without rounding between "
    "layers. To include the weights' error, compare the float model, with this one as `compiled`."
)
_NO_LAYERS = (
    "The binary gives only its outputs. To see its layers, compile it with "
    "CompileConfig(debug=True), or compare without `compiled`."
)


def compare(
    model: "Model | str | os.PathLike[str] | onnx.ModelProto",
    samples: Any,
    *,
    compiled: CompiledModel | Model | str | os.PathLike[str] | None = None,
    state: Mapping[str, str] | None = None,
    soc_details: Any = None,
    device: "Device | None" = None,
    executor: Any = None,
    progress: bool = False,
) -> Comparison:
    """Set HTP, and a quantized model on the CPU, against float on the CPU, layer by layer.

    `samples` take any form that a calibration dataset takes. `compiled`, a binary or a quantized
    model made from `model`, runs in its place. `state={"output": "input"}` treats the samples as
    one stream. An `executor` (any `concurrent.futures.Executor`, or a Dask client) shares the runs
    on the emulator.
    """
    from qairt._accuracy.compare.comparer import Comparer, Observation, without_rounding

    source = _source_of(model)
    if state and executor is not None:
        raise ArgumentError(
            "With `state`, each inference needs the one before, so an executor cannot share the "
            "work. Leave it out."
        )
    reference, notes = source.float_source or source, []
    source_map = reference.source_map
    if reference.quantized:
        reference = derive(source, "float form to compare", without_rounding)
        notes.append(_CAME_QUANTIZED)
    program = source if compiled is None else _program_of(compiled)
    graph = _graph_for(source.spec, program)
    on_htp = {"backend": "HTP", "graph_names": graph, "device": device, "executor": executor}
    if soc_details is not None:
        on_htp["soc_details"] = soc_details

    with contextlib.ExitStack() as stack:
        feed = _Feed(read_samples(samples, source.spec, state or {}), state or None, stack)
        inputs, expected = feed.inputs(), feed.run(reference, debug=True)
        stages = {}
        on_cpu = program if isinstance(program, Source) else source
        if on_cpu.quantized:
            stages[QUANTIZED] = feed.observe(on_cpu, on_cpu)
        layered = _with_layers(program)
        stages[HTP] = feed.observe(program, layered, **on_htp)
        notes += [] if layered else [_NO_LAYERS]
        if cpu_nodes := _cpu_nodes(program):
            notes.append(f"In the HTP stage, these nodes run on the CPU: {listed(cpu_nodes)}.")
        feed.start()
        integers = program.quantized if isinstance(program, Source) else program.manifest.quantized
        comparer = Comparer(load_graph(reference), source_map, state or {}, integers)
        rows: Iterable[Any] = zip(inputs, expected, *stages.values(), strict=True)
        if progress:
            from qairt._core.progress import tracked

            rows = tracked(rows, f"Comparing {source.name}", None)
        for sample, floats, *results in rows:
            seen = {
                stage: Observation(dict(outputs), dict(exposed or ()))
                for stage, (outputs, exposed) in zip(stages, results, strict=True)
            }
            comparer.add(sample, dict(floats), seen)
            run = results[-1][0].run

    if changed := comparer.changed_by_exposing():
        notes.append(
            f"Exposing every layer changes {listed(changed)} on HTP, so the layers below may not "
            "show the fault. Expose a few at a time with CompileConfig(set_output_tensors=...)."
        )
    return Comparison(
        model=source.name,
        chipset=run.chipset,
        emulated=run.emulated,
        device=run.device,
        samples=comparer.samples,
        stages=tuple(stages),
        outputs={output.name: output for output in comparer.outputs()},
        layers=tuple(comparer.layers()),
        notes=tuple(notes),
    )


class _Feed:
    """Gives the same samples to several runs. Read in step, they keep only a few in memory."""

    def __init__(
        self,
        samples: Iterable[Sample],
        state: Mapping[str, str] | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._unread: Iterator[dict[str, Array]] = (detached(sample.inputs) for sample in samples)
        self._state, self._stack = state, stack

    def inputs(self) -> Iterator[dict[str, Array]]:
        self._unread, copy = itertools.tee(self._unread)
        return copy

    def start(self) -> None:
        """No more runs are added, so the samples need not be kept for one."""
        self._unread = iter(())

    def run(self, program: Source | Artifact, **fields: Any) -> Iterator[ExecutionResult]:
        # A model of its own: the caller's keeps its sessions and the options it was given.
        model = self._stack.enter_context(Runnable._of(program))
        return model.map(self.inputs(), state=self._state, verify="off", **fields)

    def observe(
        self, program: Source | Artifact, layered: Source | Artifact | None, **fields: Any
    ) -> Iterator[tuple[ExecutionResult, ExecutionResult | None]]:
        """For each sample, a result with the outputs as users get them, and one with the layers."""
        if layered is None:
            return ((result, None) for result in self.run(program, **fields))
        exposed = self.run(layered, debug=True, **fields)
        if _exposes_layers(program):
            return ((result, result) for result in exposed)
        return zip(self.run(program, **fields), exposed, strict=True)


def _source_of(model: Any) -> Source:
    held = (model if isinstance(model, Runnable) else convert(model))._runner.model
    if not isinstance(held, Source):
        raise ArgumentError(
            f"{held.name!r} holds no ONNX graph to run on the CPU. Pass the model that it was "
            "made from, and this one as `compiled`."
        )
    return held


def _program_of(compiled: Any) -> Source | Artifact:
    program = (compiled if isinstance(compiled, Runnable) else load(compiled))._runner.model
    if isinstance(program, Source):
        return program
    # A wrong result is what a comparison is there to show, so no limit may stop it.
    graphs = (
        replace(graph, inputs=tuple(b._replace(safe_range=None) for b in graph.inputs))
        for graph in program.manifest.graphs
    )
    return replace(program, manifest=replace(program.manifest, graphs=tuple(graphs)))


def _exposes_layers(program: Source | Artifact) -> bool:
    graphs = () if isinstance(program, Source) else program.manifest.graphs
    return any(output.debug_only for graph in graphs for output in graph.outputs)


def _with_layers(program: Source | Artifact) -> Source | Artifact | None:
    """The same program in a form that can give every layer, if there is one."""
    if isinstance(program, Source) or _exposes_layers(program):
        return program
    if program.recipe is None:
        return None
    options = replace(program.recipe, debug=True)
    return compile_sources(
        list(program.sources.values()), options, program.manifest.chosen_by_shape
    )


def _cpu_nodes(program: Source | Artifact) -> list[str]:
    graphs = () if isinstance(program, Source) else program.manifest.graphs
    return [node for graph in graphs for node in graph.cpu_nodes]


def _graph_for(wanted: GraphSpec, program: Source | Artifact) -> str | None:
    """The name of the graph that was made from `wanted`; None where shapes choose it."""
    graphs = (
        [program.spec] if isinstance(program, Source) else [g.spec for g in program.manifest.graphs]
    )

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
            f"{program.name!r} was not compiled from {wanted.name!r}: it has {has}, and the model "
            f"has {needs}. Convert the model as it was for compiling, and keep the binary's .json "
            "file beside it."
        )
    if isinstance(program, Artifact) and program.manifest.chosen_by_shape:
        return None
    if len(fitting) > 1 and wanted.name not in fitting:
        raise ArgumentError(
            f"The graphs {listed(fitting)} of {program.name!r} all fit {wanted.name!r}. Set "
            "model.name to the one that was compiled from it."
        )
    return wanted.name if wanted.name in fitting else fitting[0]
