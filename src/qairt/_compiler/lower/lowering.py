"""Repairs a source graph for a chip and lowers it to QNN, or says which nodes cannot go there."""

import functools
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qairt._compiler import boundary
from qairt._compiler.conversion import follow_source_map, load_graph
from qairt._compiler.guards.watches import add_watches
from qairt._compiler.legalize.reasons import require_precision
from qairt._compiler.legalize.registry import fit_kernels_again, repair
from qairt._compiler.lower.blocks import pack_blocks
from qairt._compiler.lower.culprits import CulpritSearch
from qairt._compiler.lower.projections import join_projections
from qairt._compiler.lower.toolchain import Toolchain, require_compilable
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._compiler.speed.registry import Outcome, speed_up
from qairt._core.errors import CompileError, CompilerFailedError, cite
from qairt._core.findings import AppliedRepair, InputLimit, Rejection, make_placement_error
from qairt._core.range_proof import RangeProof
from qairt._core.source_map import SourceMap, TensorOrigin
from qairt._formats.manifest import Binding, GraphManifest
from qairt._graph.graphs import get_name, get_spec
from qairt._graph.passes import PassContext
from qairt._graph.site import FIX_THE_INPUT, Obstacle
from qairt._protocol.messages import Dlc, LowerResult

_FOLLOWS_THE_DATA = "its sizes or axes follow from the data, but the NPU needs them in advance"
_FLOAT_PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (float[1, 4] x) => (float[1, 4] y) { [relu] y = Relu(x) }"""
_INTEGER_PROBE = """<ir_version: 10, opset_import: ["": 21]>
probe (uint8[1, 4] x) => (uint8[1, 4] y) <float s = {0.5}, uint8 z = {0}>
{ a = DequantizeLinear(x, s, z)  b = Sigmoid(a)  y = QuantizeLinear(b, s, z) }"""


class NotOneGraphError(CompileError):
    """The provider made no graph of a model, or several."""


class Assessment(NamedTuple):
    """What the repairs do. Nodes have the source's names, except within `model`."""

    applied: list[AppliedRepair]
    input_limits: dict[str, InputLimit]
    model: ir.Model
    """The repaired graph, with the source's inputs and outputs."""
    renamed: dict[str, TensorOrigin]
    source_map: SourceMap
    """Of `model`."""


class Lowered(NamedTuple):
    """A DLC with one graph."""

    path: Path
    graph: GraphManifest
    range_proof: RangeProof | None = None
    declined: tuple[str, ...] = ()
    """The rewrites that could be made in more places."""


@dataclass
class _Draft:
    """A graph on its way to the provider."""

    source: Source
    model: ir.Model
    context: PassContext
    exposed: list[Binding]
    keeps_layers: bool
    """Whether nothing is joined or packed: that would hide tensors which `debug` shows."""
    proof: RangeProof | None = None
    outcome: Outcome = field(default_factory=Outcome)

    @functools.cached_property
    def source_map(self) -> SourceMap:
        """Of the graph as it is when this is first read."""
        return follow_source_map(self.source.source_map, self.model, self.context.renamed)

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
    draft = _make_draft(source, options)
    context = draft.context
    return Assessment(
        draft.applied, context.input_limits, draft.model, context.renamed, draft.source_map
    )


def lower(source: Source, options: CompileOptions, folder: Path, finalize: bool = False) -> Lowered:
    """Lower a source whole, or raise `PlacementError`.

    With `finalize`, a node counts as rejected if the last step of compiling fails on it.
    """
    draft = _make_draft(source, options)
    if not finalize and _add_extras(draft, options):
        if whole := _lower_whole(draft, options, folder):
            return whole
        if draft.outcome.made:
            plain = lower(source, replace(options, rewrites=None), folder)
            if options.forced_rewrites:
                raise CompileError(
                    f"Cannot compile {source.name!r} with the rewrites "
                    f"{cite(options.forced_rewrites)}: the NPU rejects the result. Leave them out."
                )
            return plain
        draft = _make_draft(source, options)
    graph, provider = _bind_draft(draft), _Provider(source, options, folder, finalize)
    if draft.model.graph.outputs:
        search = CulpritSearch(draft.model, options.chip, provider.attempt)
        if rejected := search.run(draft.context.rejected, provider.require_sound):
            provider.require_floating_point()
            place = f"{options.backend} of {options.chip}"
            raise make_placement_error(source.name, place, _trace_rejections(rejected, draft))
    if len(provider.dlcs) != 1:
        raise NotOneGraphError(
            f"Cannot compile {source.name!r}: its outputs do not depend on its inputs, so "
            "there is nothing for the NPU to do. Run it with backend='CPU'."
            if not provider.dlcs
            else f"Cannot compile {source.name!r}: it was lowered as {len(provider.dlcs)} "
            "unconnected graphs. Export each as a model of its own, and compile them as a list."
        )
    return Lowered(provider.dlcs[0], graph, declined=draft.outcome.declined)


def _lower_whole(draft: _Draft, options: CompileOptions, folder: Path) -> Lowered | None:
    """Lower a draft that has watches or rewrites, or return None unless the NPU takes all of it."""
    graph, provider = _bind_draft(draft), _Provider(draft.source, options, folder, finalize=False)
    reply = provider.attempt(draft.model)
    is_whole = len(provider.dlcs) == 1 and not (reply.rejected or reply.failure)
    return (
        Lowered(provider.dlcs[0], graph, draft.proof, draft.outcome.declined) if is_whole else None
    )


def _add_extras(draft: _Draft, options: CompileOptions) -> bool:
    """Add the watches and the rewrites for speed, and return whether there are any."""
    model, context = draft.model, draft.context
    if context.rejected or not len(model.graph):
        return False
    if options.watch:
        draft.proof, bindings = add_watches(model)
        draft.exposed += bindings
    if options.may_rewrite:
        draft.outcome = speed_up(model, dict(options.rewrites or ()))
    if draft.outcome.made:
        fit_kernels_again(model, PassContext(options.chip))
    return bool(options.watch or draft.outcome.made)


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
    context = PassContext(options.chip, source.list_samples(), (), options.keep_integer_weights)
    repair(model, context, options.repairs)
    draft = _Draft(source, model, context, exposed, keeps_layers=options.debug)
    if options.debug:
        taken = [*source.spec.outputs, *(binding.source for binding in exposed)]
        exposed += boundary.expose_layers(model, draft.source_map, taken, specs, fixed_only=True)
    return draft


def _bind_draft(draft: _Draft) -> GraphManifest:
    """Give the graph the boundary that the NPU has."""
    model, source, context = draft.model, draft.source, draft.context
    if not draft.keeps_layers:
        pack_blocks(model)
        join_projections(model)
    applied, source_map = tuple(draft.applied), draft.source_map
    inputs, outputs = boundary.bind(model, source.spec, host_constants=True)
    inputs = [b._replace(limit=context.input_limits.get(b.source.name)) for b in inputs]
    boundary.narrow_to_half(model)
    common.RemoveUnusedNodesPass()(model)
    names = boundary.use_qnn_names(model)
    inputs, outputs = (
        [b._replace(native=names.get(b.native or "", b.native)) for b in side]
        for side in (inputs, outputs + draft.exposed)
    )
    graph = boundary.make_manifest(model, source.name, inputs, outputs, source_map)
    return replace(graph, repairs=applied, rewrites=draft.outcome.made)


class _Provider:
    """ONNX Runtime's QNN provider, for a source's graph and the parts of it."""

    def __init__(
        self, source: Source, options: CompileOptions, folder: Path, finalize: bool
    ) -> None:
        self._source, self._options = source, options
        self._folder, self._finalize = folder, finalize
        self.dlcs: list[Path] = []
        """What the last attempt wrote."""

    def attempt(self, model: ir.Model) -> LowerResult:
        name, toolchain = self._source.name, Toolchain(self._options)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for earlier in self.dlcs:
            shutil.rmtree(earlier.parent, ignore_errors=True)
        try:
            reply = toolchain.lower(self._source, ir.to_proto(model).SerializeToString(), folder)
            self.dlcs = list(folder.glob("*.dlc"))
            if self._finalize and len(self.dlcs) == 1 and not (reply.rejected or reply.failure):
                toolchain.finalize([Dlc(str(self.dlcs[0]), name)], name, folder / "trial")
        except CompilerFailedError as error:
            return LowerResult((), str(error).partition(f"{self._options.chip}: ")[2] or str(error))
        return reply

    def _probe(self, text: str) -> LowerResult:
        return self.attempt(ir.from_proto(onnx.parser.parse_model(text)))

    def require_sound(self, failure: str) -> None:
        """Raise if the failure is not a node's, since the simplest of graphs fails too."""
        self.require_floating_point()
        if self._probe(_INTEGER_PROBE if self._source.quantized else _FLOAT_PROBE).failure:
            raise CompilerFailedError(
                f"Cannot compile {self._source.name!r} for {self._options.backend} of "
                f"{self._options.chip}: {failure}\n"
                "A graph of one node fails too, so check the options, and run `qairt doctor`."
            )

    def require_floating_point(self) -> None:
        """Ask the compiler whether a chip has floating point, where the table does not say."""
        source, options = self._source, self._options
        is_unknown = options.backend.per_chip and options.chip.fp16 is None
        if is_unknown and not source.quantized and self._probe(_FLOAT_PROBE).rejected:
            require_compilable(source, replace(options, chip=replace(options.chip, fp16=False)))


def _trace_rejections(rejected: list[Rejection], draft: _Draft) -> list[Rejection]:
    """Give one entry for each source node, in the source's order."""
    order = {node.name: (index, node.op_type) for index, node in enumerate(draft.source_map.source)}
    found: dict[str, Rejection] = {}
    # A rejected quantizer only follows the node that it belongs to, whose reason says more.
    for rejection in sorted(rejected, key=lambda r: r.op_type.endswith("uantizeLinear")):
        name = draft.trace_node(rejection.node)
        op_type = order[name][1] if name in order else rejection.op_type
        if not draft.source.parameter_inputs and rejection.remedy == FIX_THE_INPUT:
            rejection = rejection._replace(reason=_FOLLOWS_THE_DATA, remedy=Obstacle.remedy)
        if name in order or not rejection.op_type.endswith("uantizeLinear") or not found:
            found.setdefault(name, rejection._replace(node=name, op_type=op_type))
    return sorted(found.values(), key=lambda r: order.get(r.node, (len(order), ""))[0])
