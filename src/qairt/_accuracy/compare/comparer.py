"""Sets each stage's outputs and layers against the float model's, one sample at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qairt._accuracy.compare.report import (
    HTP,
    QUANTIZED,
    Difference,
    LayerComparison,
    OutputComparison,
)
from qairt._accuracy.compare.tally import Tally, is_lost
from qairt._accuracy.defects import PROBABILITIES
from qairt._accuracy.replay import find_origin, find_scaling_op, remove_rounding, replay
from qairt._accuracy.tolerances import BEHIND_CPU_DB, FAR_WORSE_DB, FP16, INTEGERS
from qairt._core import operator_traits as traits
from qairt._core.source_map import Node, SourceMap
from qairt._core.tensors import Array, Values
from qairt._graph.graphs import get_inputs, get_name, get_op
from qairt._graph.passes import PassContext

_MAX_OPERATORS_NAMED = 3


class _Limits(NamedTuple):
    """The SQNR under which a tensor, or one of its slices, counts as wrong."""

    integer_db: float
    float_db: float
    slice_margin_db: float


_FOR_LAYERS = _Limits(INTEGERS.layer_db, FP16.layer_db, slice_margin_db=0.0)
_FOR_OUTPUTS = _Limits(INTEGERS.quiet_db, FP16.quiet_db, slice_margin_db=FAR_WORSE_DB)


class Observation(NamedTuple):
    """What one stage made of one sample."""

    outputs: Values
    layers: Values
    """From a run of its own, outputs included: exposing layers can change how they are computed."""


class Comparer:
    """Tallies how far each stage is from the float model, for outputs and for layers."""

    def __init__(
        self, graph: ir.Model, source_map: SourceMap, state: Mapping[str, str], integers: bool
    ) -> None:
        """Compare with the float model `graph`. With `integers`, HTP runs a quantized one."""
        self._graph, self._nodes = graph, list(_restore_node_names(source_map))
        self._state, self._integers = state, integers
        self._values = ir.convenience.create_value_mapping(graph.graph)
        self._output_names = [get_name(value) for value in graph.graph.outputs]
        self._tallies: dict[tuple[str, str, str], Tally] = defaultdict(Tally)
        self._drift: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._fed_back: dict[str, dict[str, Array]] = defaultdict(dict)
        self._tensors: list[str] = []
        self.stages: tuple[str, ...] = ()
        self.samples = 0

    def add(self, inputs: Values, expected: Values, stages: Mapping[str, Observation]) -> None:
        """Tally one sample. `expected` has the float model's layers and outputs."""
        if not self.samples:
            self.stages = tuple(stages)
            known = [expected, self._values, *(seen.layers for seen in stages.values())]
            tensors = (tensor for node in self._nodes for tensor in node.outputs)
            self._tensors = [name for name in tensors if all(name in each for each in known)]
        self.samples += 1
        for stage, seen in stages.items():
            for name in self._output_names:
                if name in seen.outputs:
                    tally = self._tallies["output", stage, name]
                    sqnr_db = tally.add(expected[name], seen.outputs[name])
                    if self._state:
                        self._drift[stage, name].append(sqnr_db)
            if self._tensors:
                self._add_layers(stage, inputs, expected, seen.layers)

    def _add_layers(self, stage: str, inputs: Values, expected: Values, found: Values) -> None:
        layers = {name: found[name] for name in self._tensors}
        alone = replay(self._graph, {**self._fed_back[stage], **inputs}, layers)
        self._fed_back[stage] = {fed: found[output] for output, fed in self._state.items()}
        for name, actual in layers.items():
            self._tallies["total", stage, name].add(expected[name], actual)
            self._tallies["own", stage, name].add(alone.get(name, expected[name]), actual)

    def compare_outputs(self) -> Iterator[OutputComparison]:
        for name in self._output_names:
            if ("output", HTP, name) in self._tallies:
                found = self._list_differences("output", name)
                drift = {stage: self._drift[stage, name] for stage in found if self._state}
                error = max(difference.largest_error for difference in found.values())
                # A probability near zero is judged on its scale of 0 to 1, not by its own size.
                is_close = error < self._allow_error(self._values[name])
                wrong_in = None if is_close else self._blame_stage(found, _FOR_OUTPUTS)
                yield OutputComparison(name, found, drift, wrong_in)

    def _allow_error(self, value: ir.Value) -> float:
        operator = find_scaling_op(value)
        tolerance = INTEGERS if self._integers and operator == "Sigmoid" else FP16
        return tolerance.sigmoid_error if operator in PROBABILITIES else 0.0

    def compare_layers(self) -> Iterator[LayerComparison]:
        for tensor, nodes in _group(self._nodes, self._tensors):
            main = _find_main_node(nodes)
            operators = [node.op_type for node in nodes]
            if len(nodes) > _MAX_OPERATORS_NAMED:
                operators = [main.op_type, f"{len(nodes) - 1} more"]
            own = self._list_differences("own", tensor)
            yield LayerComparison(
                name=main.name,
                op_type=" + ".join(operators).replace("Normalization", "Norm"),
                nodes=tuple(node.name for node in nodes),
                tensor=tensor,
                total=self._list_differences("total", tensor),
                own=own,
                wrong_in=self._blame_stage(own, _FOR_LAYERS),
            )

    def list_changed_by_exposing(self) -> list[str]:
        """List the outputs that are wrong only with the layers exposed, or only without."""
        return [
            name
            for name in self._output_names
            if name in self._tensors
            and (ratios := sorted(self._tallies[k, HTP, name].sqnr_db for k in ("output", "total")))
            and ratios[0] < min(FP16.quiet_db, ratios[1] - BEHIND_CPU_DB)
        ]

    def _list_differences(self, kind: str, tensor: str) -> dict[str, Difference]:
        joined = get_op(find_origin(self._values[tensor])) == "Concat"
        return {s: self._tallies[kind, s, tensor].measure(joined) for s in self.stages}

    def _blame_stage(self, found: Mapping[str, Difference], limits: _Limits) -> str | None:
        least_db = limits.integer_db if self._integers else limits.float_db
        if QUANTIZED in found:
            if is_lost(found[QUANTIZED], least_db, limits.slice_margin_db):
                return QUANTIZED
            least_db = min(FP16.quiet_db, found[QUANTIZED].sqnr_db - BEHIND_CPU_DB)
        return HTP if is_lost(found[HTP], least_db, limits.slice_margin_db) else None


def _find_main_node(nodes: list[Node]) -> Node:
    """Find the node after which a layer is named."""
    with_weights = [node for node in nodes if node.op_type in traits.PRODUCTS]
    computing = [node for node in nodes if node.op_type not in traits.CLIPPING]
    return (with_weights or computing or nodes)[-1]


def _restore_node_names(source_map: SourceMap) -> Iterator[Node]:
    """Yield the converted graph's nodes: the source also has those of branches never taken."""
    own = {node.name for node in source_map.source}
    for node in source_map.graph:
        names = [node.name] if node.name in own else source_map.find_sources(node.name)
        yield node._replace(name=names[-1] if names else node.name)


def _group(nodes: Iterable[Node], tensors: Collection[str]) -> Iterator[tuple[str, list[Node]]]:
    """Yield each tensor with the nodes, in order, between it and the tensors before it."""
    producers = {name: (index, node) for index, node in enumerate(nodes) for name in node.outputs}
    seen = set(tensors)
    for tensor in tensors:
        group, waiting = {}, [tensor]
        while waiting:
            index, node = producers[waiting.pop()]
            if index not in group:
                group[index] = node
                waiting += [name for name in node.inputs if name in producers and name not in seen]
        found = [group[index] for index in sorted(group)]
        if computing := [node for node in found if node.op_type not in traits.QUANTIZERS]:
            yield tensor, computing


def make_float_form(model: ir.Model, context: PassContext) -> None:
    """Turn a quantized graph into a float one, where a layer's name is on its clipped value.

    That is what a quantized run gives under the name, and the clipping may stand for a Relu.
    """
    for node in model.graph:
        after = node.outputs[0]
        if node.op_type != "DequantizeLinear" or get_op(get_inputs(after)[0]) != "QuantizeLinear":
            continue
        before = get_inputs(get_inputs(after)[0])[0]
        if before.producer() and len(before.uses()) == 1 and not before.is_graph_output():
            name, before.name = before.name, f"{before.name}/unclipped"
            after.name = after.name if after.is_graph_output() else name
    remove_rounding(model, context)
