"""Sees a float graph as layers that compute, joined by groups of tensors with one encoding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._formats.encodings import BLOCK_SIZES, Encoding, Entries, GivenEncodings, Width
from qairt._graph.expressions import get_only_user, get_scalar, look_behind
from qairt._graph.graphs import (
    get_constant,
    get_input,
    get_inputs,
    get_name,
    get_op,
    get_producer,
    get_shape,
    is_float32,
)
from qairt._graph.weights import find_block_axis, find_output_axis

ORIGINAL_NAME = "qairt.original_name"
"""The key in `Value.meta` under which a rearranged or cast tensor keeps its name in the source."""

# These only move or pick values, so their output keeps the encoding of their first input.
_MOVERS = traits.SELECTING | {"TopK"}
# The float inputs after the first are settings, not data.
_ONE_DATA_INPUT = frozenset({"Clip", "Dropout", "Resize"})
# A group norm has weights as the others do, though it first divides its channels into groups.
NORMS = traits.NORMS | {"GroupNormalization"}
_WITH_BIAS = traits.PRODUCTS | {"InstanceNormalization", "LayerNormalization"}


@dataclass(eq=False)
class TensorGroup:
    """A float tensor, with the tensors that hold its values rearranged and share its encoding."""

    tensors: list[ir.Value]
    producer: "Layer | None" = None
    readers: "list[Layer]" = field(default_factory=list)

    @property
    def name(self) -> str:
        return get_name(self.tensors[0])

    @property
    def floored(self) -> "TensorGroup | None":
        """The result of the Max with the lowest constant, if only such nodes read the group.

        Quantizing saturates, so what lies under that floor, such as a mask's -inf, needs no levels.
        """
        if not self.readers or any(value.is_graph_output() for value in self.tensors):
            return None
        if any(each.node.op_type != "Max" or len(each.inputs) != 1 for each in self.readers):
            return None
        return min(self.readers, key=_find_floor).outputs[0]


class Constant(NamedTuple):
    """A float constant as one layer uses it. `axis` holds a weight's output channels."""

    position: int
    value: ir.Value
    role: Literal["weight", "bias", "operand"]
    axis: int | None = None

    @property
    def source_name(self) -> str:
        return get_source_name(self.value)


@dataclass(eq=False)
class Layer:
    """A node that computes on floats, with what it reads and writes."""

    node: ir.Node
    activation: ir.Node | None = None
    """A Relu or Clip that follows, and that the layer's output range can stand in for."""
    inputs: list[TensorGroup] = field(default_factory=list)
    outputs: list[TensorGroup] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)

    @property
    def name(self) -> str:
        return get_name(self.node)

    @property
    def weight(self) -> Constant | None:
        return next((constant for constant in self.constants if constant.role == "weight"), None)

    def fit_blocks(self, most: int | None) -> int | None:
        """Find the largest size of block, up to `most`, in which the NPU can take the weight."""
        if most is None or self.weight is None or (axis := find_block_axis(self.node)) is None:
            return None
        inputs = (get_shape(self.weight.value) or ())[axis]
        return max((n for n in BLOCK_SIZES if n <= most and inputs % n == 0), default=None)

    @property
    def computed_weight(self) -> ir.Value | None:
        """The second operand of a product, if it is computed. The NPU takes it as a weight."""
        is_product = self.node.op_type in ("Gemm", "MatMul")
        return self.node.inputs[1] if is_product and not self.weight else None

    @property
    def bias(self) -> Constant | None:
        return next((constant for constant in self.constants if constant.role == "bias"), None)


def _find_floor(layer: Layer) -> float:
    arrays = (get_constant(constant.value) for constant in layer.constants)
    return max((float(array.min()) for array in arrays if array is not None), default=0)


def get_source_name(value: ir.Value) -> str:
    """Get the name by which an encodings file knows the value."""
    return str(value.meta.get(ORIGINAL_NAME) or get_name(value))


def select_complete(entries: Entries) -> GivenEncodings:
    return {name: entry for name, entry in entries.items() if not isinstance(entry, Width)}


def _name_cast_floats(graph: ir.Graph, entries: Entries) -> None:
    """Give the entry of an input or output of another dtype to the floats behind its Cast."""
    for outer in (*graph.inputs, *graph.outputs):
        if outer.name not in entries or is_float32(outer):
            continue
        if outer.is_graph_input():
            casts = [node for node in outer.consumers() if get_op(node) == "Cast"]
            inner = [node.outputs[0] for node in casts]
        else:
            cast = get_producer(look_behind(outer, {"Transpose"}), "Cast")
            inner = get_inputs(cast) if cast else []
        for value in filter(is_float32, inner):
            value.meta[ORIGINAL_NAME] = outer.name


class Network:
    """The layers and groups of a graph, in order."""

    def __init__(self, model: ir.Model, entries: Entries) -> None:
        self.model, self.given = model, select_complete(entries)
        self.asked = {name: entry for name, entry in entries.items() if isinstance(entry, Width)}
        _name_cast_floats(model.graph, entries)
        self.layers: list[Layer] = []
        self.groups: list[TensorGroup] = []
        self.movers: set[ir.Node] = set()
        self.group_at: dict[ir.Value, TensorGroup] = {}
        absorbed = set()
        for node in _list_data_nodes(model.graph):
            if node in absorbed or node.op_type in traits.CONTROL_FLOW:
                continue
            if self._only_moves(node):
                self._add_mover(node)
            elif node.op_type != "Cast" and any(map(is_float32, (*node.inputs, *node.outputs))):
                absorbed.add(self._add_layer(node).activation)

    def find_given(self, group: TensorGroup) -> ir.Value | None:
        """Find the tensor of a group for which the encodings file has an entry."""
        return next((v for v in group.tensors if get_source_name(v) in self.given), None)

    def get_given(self, group: TensorGroup) -> Encoding | None:
        """Give the file's encoding of a group; None if it has none, or asks for floats."""
        value = self.find_given(group)
        return None if value is None else self.given[get_source_name(value)]

    def get_asked(self, group: TensorGroup) -> Width | None:
        """Give the width that the file asks for, where it gives a group no range."""
        names = map(get_source_name, group.tensors)
        return next((self.asked[name] for name in names if name in self.asked), None)

    def _get_group(self, value: ir.Value) -> TensorGroup:
        if value not in self.group_at:
            self.group_at[value] = TensorGroup([value])
            self.groups.append(self.group_at[value])
        return self.group_at[value]

    def _only_moves(self, node: ir.Node) -> bool:
        moves = node.op_type in _MOVERS
        if node.op_type == "Resize":
            moves = node.attributes.get_string("mode", "nearest") != "cubic"
        elif node.op_type == "Pad":
            moves = get_input(node, 2) is None
        if not moves or node.inputs[0] is None or not is_float32(node.inputs[0]):
            return False
        # Where a file gives other encodings on the two sides, the node has to convert.
        entries = [self.find_given(self._get_group(node.inputs[0])), *node.outputs]
        names = [get_source_name(value) for value in entries if value is not None]
        found = [self.given[name] for name in names if name in self.given]
        return len({entry and (entry.bits, entry.range) for entry in found}) <= 1

    def _add_mover(self, node: ir.Node) -> None:
        assert node.inputs[0] is not None
        group = self._get_group(node.inputs[0])
        self.movers.add(node)
        for value in filter(is_float32, node.outputs):
            group.tensors.append(value)
            self.group_at[value] = group

    def _add_layer(self, node: ir.Node) -> Layer:
        layer = Layer(node, self._find_activation(node))
        self.layers.append(layer)
        data = node.inputs[:1] if node.op_type in _ONE_DATA_INPUT else node.inputs
        for index, value in enumerate(data):
            if value is None or not is_float32(value):
                continue
            if value.is_initializer() and not value.is_graph_input():
                layer.constants.append(_describe_constant(node, index, value))
            else:
                layer.inputs.append(self._get_group(value))
                layer.inputs[-1].readers.append(layer)
        for value in filter(is_float32, (layer.activation or node).outputs):
            if value.name:
                layer.outputs.append(self._get_group(value))
                layer.outputs[-1].producer = layer
        return layer

    def _find_activation(self, node: ir.Node) -> ir.Node | None:
        output = node.outputs[0]
        has_entry = output.name in self.given or output.name in self.asked
        if node.op_type not in traits.ABSORBING or has_entry:
            return None
        user = get_only_user(output)
        if user is None or user.graph is not node.graph or user.inputs[0] is not output:
            return None
        return user if user.op_type == "Relu" or get_upper_limit(user) is not None else None


def get_upper_limit(node: ir.Node) -> float | None:
    """Get the top of a Clip that starts at zero, such as ReLU6."""
    starts_at_zero = node.op_type == "Clip" and get_scalar(get_input(node, 1)) == 0
    return get_scalar(get_input(node, 2)) if starts_at_zero else None


def _describe_constant(node: ir.Node, index: int, value: ir.Value) -> Constant:
    rank = len(value.shape or ())
    if index == 1 and node.op_type in traits.PRODUCTS | NORMS:
        is_matrix = node.op_type == "MatMul" and rank == 2
        return Constant(index, value, "weight", 1 if is_matrix else find_output_axis(node))
    if index == 2 and node.op_type in _WITH_BIAS and (rank == 1 or node.op_type in NORMS):
        return Constant(index, value, "bias")
    return Constant(index, value, "operand")


def _list_data_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """List the nodes that compute on data. Arithmetic on shapes must stay exact."""
    live = set(graph.inputs)
    for node in graph:
        reads_data = not live.isdisjoint(node.inputs) and node.op_type not in traits.SHAPE_READERS
        if reads_data or node.op_type in traits.CONTROL_FLOW:
            live.update(node.outputs)
            yield node
