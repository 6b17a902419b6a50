"""Repairs a source graph for a chip and lowers it to QNN, or says which nodes cannot go there."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qairt._compiler import boundary
from qairt._compiler.conversion import follow_source_map, load_graph
from qairt._compiler.guards.watches import add_watches
from qairt._compiler.legalize.reasons import explain, require_precision
from qairt._compiler.legalize.registry import repair
from qairt._compiler.lower.pin_to_cpu import pin_to_cpu
from qairt._compiler.lower.projections import join_projections
from qairt._compiler.lower.toolchain import Toolchain, require_compilable
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.chips import Chip
from qairt._core.errors import CompileError
from qairt._core.findings import AppliedRepair, InputLimit, Rejection, make_placement_error
from qairt._core.range_proof import RangeProof
from qairt._core.source_map import SourceMap, TensorOrigin
from qairt._formats.manifest import Binding, GraphManifest
from qairt._graph.graphs import get_name, get_spec, save_model
from qairt._graph.passes import PassContext
from qairt._protocol.messages import LowerResult
from qairt._protocol.options import FileFormat
from qairt._protocol.scratch import make_scratch_folder

# The provider judges convolutions and their like only after changing their layout, and then fails.
_REJECTED_LATE = re.compile(
    r"Node '(.*?)(?:_token_\d+)?' OpType:\w+ with domain:com.ms.internal.nhwc"
)
_FLOAT_PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (float[1, 4] x) => (float[1, 4] y) { [relu] y = Relu(x) }"""


class Assessment(NamedTuple):
    """What compiling would do. Nodes have the source's names, except within `model`."""

    applied: list[AppliedRepair]
    rejected: list[Rejection]
    input_limits: dict[str, InputLimit]
    model: ir.Model
    """The repaired graph, with the source's inputs and outputs."""
    renamed: dict[str, TensorOrigin]
    source_map: SourceMap
    """Of `model`."""


class Lowered(NamedTuple):
    """A DLC, or for a model with nodes on the CPU, an EPContext model."""

    path: Path
    graph: GraphManifest
    range_proof: RangeProof | None = None


@dataclass
class _Draft:
    """A graph on its way to the provider."""

    source: Source
    model: ir.Model
    context: PassContext
    source_map: SourceMap
    exposed: list[Binding]

    def trace_node(self, node: str) -> str:
        sources = self.source_map.find_sources(node) or self.source.source_map.find_sources(node)
        # Of fused nodes, the one that gave its name, else the one that gives the result.
        namesakes = [name for name in sources if node.startswith(name) or node.endswith(name)]
        return max(namesakes, key=len, default=sources[-1] if sources else node)

    @property
    def applied(self) -> list[AppliedRepair]:
        own = (r._replace(node=self.trace_node(r.node)) for r in self.context.applied)
        return [*self.source.repairs, *own]


def assess(source: Source, options: CompileOptions) -> Assessment:
    """Find what compiling would repair and reject, without finalizing."""
    require_compilable(source, options)
    draft = _make_draft(source, options)
    model, context = draft.model, draft.context
    draft.model = model.clone()
    with make_scratch_folder() as folder:
        _, rejected = _lower_draft(draft, options, Path(folder), mixed=False)
    return Assessment(
        draft.applied, rejected, context.input_limits, model, context.renamed, draft.source_map
    )


def lower(source: Source, options: CompileOptions, folder: Path) -> Lowered:
    if options.watch and (watched := _lower_with_watches(source, options, folder / "watched")):
        return watched
    draft = _make_draft(source, options)
    # Lowering changes the graph, and a mixed model needs it again.
    spare = replace(draft, model=draft.model.clone()) if options.allow_cpu_fallback else None
    graph, rejected = _lower_draft(draft, options, folder, mixed=False)
    if not rejected:
        parts = list(folder.glob("*.dlc"))
        if len(parts) != 1:
            raise CompileError(
                f"Cannot compile {source.name!r}: its outputs do not depend on its inputs, so "
                "there is nothing for the NPU to do. Run it with backend='CPU'."
                if not parts
                else f"Cannot compile {source.name!r}: it was lowered as {len(parts)} unconnected "
                "graphs. Export each as a model of its own, and compile them as a list."
            )
        return Lowered(parts[0], graph)
    if spare is None:
        place = f"{options.backend} of {options.chip}"
        raise make_placement_error(source.name, place, rejected, source.parameter_inputs)

    graph, rejected = _lower_draft(spare, options, folder, mixed=True)
    path = folder / FileFormat.ONNX.value
    if not path.exists():
        # The provider writes nothing when it takes no node at all.
        save_model(spare.model, path)
    return Lowered(path, replace(graph, cpu_nodes=tuple(dict.fromkeys(r.node for r in rejected))))


def _lower_with_watches(source: Source, options: CompileOptions, folder: Path) -> Lowered | None:
    """Lower with watches, or return None unless all of it goes to the NPU."""
    draft = _make_draft(source, options)
    if draft.context.rejected or not len(draft.model.graph):
        return None
    proof, bindings = add_watches(draft.model)
    draft.exposed += bindings
    folder.mkdir()
    graph, rejected = _lower_draft(draft, options, folder, mixed=False)
    parts = list(folder.glob("*.dlc"))
    return Lowered(parts[0], graph, proof) if len(parts) == 1 and not rejected else None


def load_repaired_graph(source: Source, options: CompileOptions) -> ir.Model:
    """Load the graph as the NPU gets it, with the source's inputs and outputs."""
    return _make_draft(source, replace(options, debug=False, set_output_tensors=())).model


def list_repairs(source: Source, options: CompileOptions) -> tuple[AppliedRepair, ...]:
    return tuple(_make_draft(source, options).applied)


def _make_draft(source: Source, options: CompileOptions) -> _Draft:
    model = load_graph(source)
    if source.quantized and options.backend.per_chip:
        require_precision(model, options.chip)
    exposed = boundary.expose(model, options.set_output_tensors, source.source_map)
    specs = {}
    if options.debug:
        values = (value for node in model.graph for value in node.outputs)
        specs = {get_name(v): get_spec(v) for v in values if isinstance(v.type, ir.TensorType)}
        specs = {name: spec for name, spec in specs.items() if spec.is_fixed}
    context = PassContext(options.chip, source.list_samples())
    repair(model, context, options.repairs)
    # Joining would hide the products before their biases, which `debug` shows.
    if not options.debug:
        join_projections(model)
    source_map = follow_source_map(source.source_map, model, context.renamed)
    if options.debug:
        taken = [*source.spec.outputs, *(binding.source for binding in exposed)]
        exposed += boundary.expose_layers(model, source_map, taken, specs, fixed_only=True)
    return _Draft(source, model, context, source_map, exposed)


def _lower_draft(
    draft: _Draft, options: CompileOptions, folder: Path, mixed: bool
) -> tuple[GraphManifest, list[Rejection]]:
    """Have the provider write its files into `folder`."""
    model, source, context = draft.model, draft.source, draft.context
    inputs, outputs = boundary.bind(model, source.spec, not mixed, host_constants=not mixed)
    inputs = [b._replace(limit=context.input_limits.get(b.source.name)) for b in inputs]
    outputs += draft.exposed
    common.RemoveUnusedNodesPass()(model)
    if not mixed:
        names = boundary.use_qnn_names(model)
        inputs, outputs = (
            [b._replace(native=names.get(b.native or "", b.native)) for b in side]
            for side in (inputs, outputs)
        )
    graph = boundary.make_manifest(model, source.name, inputs, outputs, draft.source_map)
    graph = replace(graph, repairs=tuple(draft.applied))
    if not model.graph.outputs:
        return graph, []

    nodes = {get_name(node): node for node in model.graph.all_nodes()}
    refused = {r.node: r for r in context.rejected if r.node in nodes}
    pin_to_cpu(model, [nodes[name] for name in refused])
    while True:
        serialized = ir.to_proto(model).SerializeToString()
        reply = Toolchain(options).lower(source, serialized, folder, mixed)
        if reply.failure or reply.rejected:
            _require_floating_point(source, options)
        late = _REJECTED_LATE.match(reply.failure or "")
        if not late or late[1] not in nodes or late[1] in refused:
            break
        refused[late[1]] = explain(nodes[late[1]], "", options.chip)
        pin_to_cpu(model, [nodes[late[1]]])
    rejected = [*refused.values(), *_explain_rejections(reply, nodes, refused, options.chip)]
    if reply.failure and not rejected:
        raise CompileError(
            f"Cannot compile {source.name!r} for {options.chip}: {reply.failure} Try it with "
            "backend='CPU': if that fails too, the model itself is at fault."
        )
    return graph, _trace_rejections(rejected, draft)


def _require_floating_point(source: Source, options: CompileOptions) -> None:
    """Ask the compiler whether a chip has floating point, where the table does not say."""
    if not options.backend.per_chip or options.chip.fp16 is not None or source.quantized:
        return
    probe = onnx.parser.parse_model(_FLOAT_PROBE).SerializeToString()
    with make_scratch_folder() as folder:
        reply = Toolchain(options).lower(source, probe, Path(folder), mixed=False)
    if reply.rejected:
        require_compilable(source, replace(options, chip=replace(options.chip, fp16=False)))


def _explain_rejections(
    reply: LowerResult, nodes: Mapping[str, ir.Node], refused: Container[str], chip: Chip
) -> list[Rejection]:
    rejections = []
    for name, op_type, reason in reply.rejected:
        if not name or name.rpartition("/")[0] in refused:
            continue
        if name in nodes:
            rejections.append(explain(nodes[name], reason, chip))
        else:
            rejections.append(Rejection(name, op_type, reason or "The provider did not take it."))
    return rejections


def _trace_rejections(rejected: list[Rejection], draft: _Draft) -> list[Rejection]:
    """Give one entry for each source node, in the source's order."""
    order = {node.name: (index, node.op_type) for index, node in enumerate(draft.source_map.source)}
    found: dict[str, Rejection] = {}
    # A rejected quantizer only follows the node that it belongs to, whose reason says more.
    for rejection in sorted(rejected, key=lambda r: r.op_type.endswith("uantizeLinear")):
        name = draft.trace_node(rejection.node)
        op_type = order[name][1] if name in order else rejection.op_type
        if name in order or not rejection.op_type.endswith("uantizeLinear") or not found:
            found.setdefault(name, rejection._replace(node=name, op_type=op_type))
    return sorted(found.values(), key=lambda r: order.get(r.node, (len(order), ""))[0])
