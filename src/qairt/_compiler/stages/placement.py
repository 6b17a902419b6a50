"""Lowers a source whole or, where that is allowed and needed, in stages."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qairt._compiler.conversion import load_graph, specialize
from qairt._compiler.lower.lowering import Lowered, NotOneGraphError, lower
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._compiler.stages.files import store_stage
from qairt._compiler.stages.partition import Part, Place, partition
from qairt._compiler.stages.sources import make_stage_source, measure_samples
from qairt._core import operator_traits as traits
from qairt._core.errors import UnsupportedError, cite, format_count
from qairt._core.findings import (
    ON_THE_CPU,
    PlacementError,
    Rejection,
    format_share,
    make_placement_error,
)
from qairt._core.tensors import GraphSpec
from qairt._formats.manifest import Binding, GraphManifest, Stage, measure_npu_share
from qairt._graph.graphs import get_name, get_op, get_spec
from qairt._graph.subgraphs import list_operands
from qairt._graph.work import count_multiply_adds

_MAX_SHAPES_AHEAD = 8
_OR_FALL_BACK = ", or pass `allow_cpu_fallback"


class Placed(NamedTuple):
    """A source's graph, and the DLCs that go into the binary for it."""

    graph: GraphManifest
    pieces: list[Lowered]


def place(source: Source, options: CompileOptions, folder: Path, finalize: bool = False) -> Placed:
    """Lower a source, or raise `PlacementError`. `folder` is a cache entry with a `scratch`."""
    try:
        whole = lower(source, options, _make_scratch(folder), finalize)
        return Placed(whole.graph, [whole])
    except PlacementError as error:
        rejected = list(error.rejected)
    staging = _Staging(source, options, folder, finalize)
    while True:
        parts = staging.divide(rejected)
        try:
            return staging.build(parts)
        except PlacementError as error:
            # A node that the NPU takes among its neighbours, it may not take at a stage's edge.
            known = {rejection.node for rejection in rejected}
            if not (more := [each for each in error.rejected if each.node not in known]):
                raise
            rejected += more


def _make_scratch(folder: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=folder / "scratch"))


def _with_makers(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Add the nodes that make the sequences which these read, and of which a stage has copies."""
    found = list(nodes)
    for node in found:
        read = (v for v in list_operands(node) if isinstance(v.type, ir.SequenceType))
        found += [maker for v in read if (maker := v.producer()) and maker not in found]
    return [*reversed(found[len(nodes) :]), *nodes]


class _Staging:
    """The division of one source into stages."""

    def __init__(
        self, source: Source, options: CompileOptions, folder: Path, finalize: bool
    ) -> None:
        self._source, self._folder, self._finalize = source, folder, finalize
        self._options = replace(options, watch=False)
        self._model = load_graph(source)

    def _name_sources(self, nodes: Sequence[ir.Node]) -> tuple[str, ...]:
        """Name the user's nodes that these compute. Quantizers count only where they are all."""
        layers = [node for node in nodes if get_op(node) not in traits.QUANTIZERS]
        origins = self._source.source_map.origins
        names: dict[str, None] = {}
        for node in (node for node in layers or nodes if get_op(node) != "Constant"):
            if (origin := origins.get(get_name(node))) is None:
                names[get_name(node)] = None
            elif not origin.inserted or not layers:
                names |= dict.fromkeys(origin.nodes)
        return tuple(names)

    def divide(self, rejected: Sequence[Rejection]) -> list[Part]:
        """Give the parts, or raise if the CPU was not asked for, or would do all the work."""
        names = {rejection.node for rejection in rejected}
        refused = {
            node
            for node in self._model.graph
            if node.name in names
            or (get_op(node) not in traits.QUANTIZERS and names & {*self._name_sources([node])})
        }
        parts = partition(self._model.graph, refused) if refused else []
        share = measure_npu_share(list(map(self._outline, parts))) if parts else 0
        if share and self._options.allow_cpu_fallback:
            return parts
        if not share:
            rejected = [r._replace(remedy=r.remedy.partition(_OR_FALL_BACK)[0]) for r in rejected]
        place = f"{self._options.backend} of {self._options.chip}"
        advice = "\n".join(self._advise(rejected, parts, share))
        raise make_placement_error(self._source.name, place, rejected, advice)

    def _advise(
        self, rejected: Sequence[Rejection], parts: Sequence[Part], share: float
    ) -> Iterator[str]:
        source = self._source
        if source.parameter_inputs:
            yield (
                "These inputs only choose sizes, axes or branches, so constant_inputs can fix "
                f"them: {cite(source.parameter_inputs)}."
            )
        if not share:
            yield (
                "None of the work would stay on the NPU, so allow_cpu_fallback=True does not "
                "help. Change the model, or run it with backend='CPU'."
            )
            return
        stages = format_count(sum(part.place is not Place.HOST for part in parts), "stage")
        yield (
            f"With allow_cpu_fallback=True, {format_share(share)} of the work would stay on the "
            f"NPU, in {stages}, {ON_THE_CPU}"
        )
        first = next((n for n in source.source_map.source if n.name == rejected[0].node), None)
        ends = list(filter(source.source_map.find_producer, first.inputs if first else ()))
        if ends and all(part.place is Place.HOST for part in parts[1:]):
            yield f"Or end the model before {rejected[0].node!r}: convert it with end_at={ends}."

    def _outline(self, part: Part) -> Stage:
        inputs, outputs = (tuple(map(get_name, side)) for side in (part.inputs, part.outputs))
        kind = "host" if part.place is Place.HOST else "npu"
        work = count_multiply_adds(part.nodes)
        return Stage(kind, self._name_sources(_with_makers(part.nodes)), inputs, outputs, work)

    def build(self, parts: Sequence[Part]) -> Placed:
        source, options = self._source, self._options
        if options.engine.extension is not None:
            raise UnsupportedError(
                f"{source.name!r} needs the host for some nodes, and options that only the SDK's "
                "tools apply cannot be given to its stages. Leave them out, or use end_at."
            )
        samples = measure_samples(source, (get_name(v) for part in parts for v in part.inputs))
        stages, pieces = [], []
        extra: list[Binding] = []
        for index, part in enumerate(parts):
            stage = self._outline(part)
            own = {get_name(value): value for node in part.nodes for value in node.outputs}
            wanted = [name for name in options.set_output_tensors if name in own]
            if part.place is not Place.NPU:
                stage = stage._replace(outputs=tuple(dict.fromkeys([*stage.outputs, *wanted])))
            extra += (Binding(get_spec(own[name]), name) for name in wanted)
            name, on_npu = f"{source.name}_stage{index + 1}", part.place is not Place.HOST
            piece = make_stage_source(source, name, stage.inputs, stage.outputs, on_npu)
            piece = piece.with_samples([{n: each[n] for n in stage.inputs} for each in samples])
            lowered = []
            if on_npu and piece.is_static:
                lowered = [self._lower(piece, stage, wanted)]
            else:
                stage = stage._replace(sha256=store_stage(piece, self._folder))
                lowered = list(self._lower_ahead(piece, stage)) if on_npu else []
            stages.append(stage._replace(graphs=tuple(each.graph for each in lowered)))
            pieces += lowered
        return Placed(self._describe(stages, extra), pieces)

    def _lower(self, piece: Source, stage: Stage, wanted: Sequence[str] = ()) -> Lowered:
        options = replace(self._options, set_output_tensors=tuple(wanted))
        try:
            return lower(piece, options, _make_scratch(self._folder), self._finalize)
        except NotOneGraphError:
            reason = "the NPU cannot make a stage of it and its neighbours"
            rejected = [Rejection(node, "Node", reason) for node in stage.nodes]
            raise make_placement_error(piece.name, str(options.chip), rejected) from None

    def _lower_ahead(self, piece: Source, stage: Stage) -> Iterator[Lowered]:
        """Lower a stage with open shapes for those of the samples. Calls compile the others."""
        seen = (tuple(array.shape for array in each.values()) for each in piece.list_samples())
        chosen = [] if piece.parameter_inputs else list(dict.fromkeys(seen))[:_MAX_SHAPES_AHEAD]
        for index, shapes in enumerate(chosen):
            special = specialize(piece, dict(zip(stage.inputs, shapes, strict=True)), {})
            # A call with these shapes then finds out which nodes need the host.
            with contextlib.suppress(PlacementError):
                yield self._lower(replace(special, name=f"{piece.name}_{index}"), stage)

    def _describe(self, stages: Sequence[Stage], extra: Sequence[Binding]) -> GraphManifest:
        spec = self._source.spec
        known = {tensor.name for tensor in spec.outputs}
        inputs = tuple(Binding(tensor, tensor.name) for tensor in spec.inputs)
        outputs = [Binding(tensor, tensor.name) for tensor in spec.outputs]
        outputs += (binding for binding in extra if binding.native not in known)
        # Between the stages, and so at the boundary, tensors are as the source has them.
        sides = (tuple(replace(b.source, quantization=None) for b in s) for s in (inputs, outputs))
        on_host = (node for stage in stages if stage.kind == "host" for node in stage.nodes)
        repairs = (each for stage in stages for graph in stage.graphs for each in graph.repairs)
        return GraphManifest(
            spec.name,
            inputs,
            tuple(outputs),
            GraphSpec(spec.name, *sides),
            cpu_nodes=tuple(dict.fromkeys(on_host)),
            repairs=tuple(dict.fromkeys([*self._source.repairs, *repairs])),
            stored_map=self._source.entry.facts["source_map"],
            stages=tuple(stages),
        )
