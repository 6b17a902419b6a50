"""Small operations on an ONNX graph that passes share."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.source_map import Node
from qairt._core.tensors import Array, Dimension, Quantization, TensorSpec
from qairt._formats.external_data import WEIGHTS_FILE

# Smaller tensors stay in the graph, where shape inference can read them.
INLINE_BYTES = 4096
MICROSOFT = "com.microsoft"
# ONNX Runtime's forms of these mean the same as ONNX's, and serve where the opset is too old.
_AS_STANDARD = frozenset({"DequantizeLinear", "Gelu", "QuantizeLinear"})
_NOTES_KEY = "open-qairt.tensors"


class TensorNotes(NamedTuple):
    """What ONNX cannot say about inputs and outputs. It is saved in the model's metadata."""

    layouts: dict[str, str]
    optional: list[str]
    preserved: list[str]
    """Tensors that stay floats at the boundary of a quantized graph."""
    half: list[str]
    """Float tensors that a binary takes or gives as float16."""

    @classmethod
    def of(cls, model: ir.Model) -> "TensorNotes":
        try:
            stored = json.loads(model.metadata_props.get(_NOTES_KEY, "{}"))
            lists = (list(stored.get(name, ())) for name in cls._fields[1:])
            return cls(dict(stored.get("layouts", ())), *lists)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ArgumentError(
                f"Damaged file: the model's metadata {_NOTES_KEY!r} cannot be read ({error}). "
                "Save the model again."
            ) from None

    def store_in(self, model: ir.Model) -> None:
        if any(self):
            model.metadata_props[_NOTES_KEY] = json.dumps(self._asdict())


def get_op(item: ir.Node | ir.Value) -> str:
    """Get the operator of a node, or the one that computes a value; empty for inputs and weights.

    It is `Conv` for ONNX's own, and `domain:Conv` for another domain's.
    """
    node = item if isinstance(item, ir.Node) else item.producer()
    if node is None:
        return ""
    is_standard = not node.domain or (node.domain == MICROSOFT and node.op_type in _AS_STANDARD)
    return node.op_type if is_standard else f"{node.domain}:{node.op_type}"


def get_inputs(item: ir.Node | ir.Value) -> list[ir.Value]:
    """Get the inputs that a node has, or those of the node that computes a value."""
    node = item if isinstance(item, ir.Node) else item.producer()
    return [] if node is None else [operand for operand in node.inputs if operand is not None]


def get_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Give the node that computes a value, if it is one of these operators."""
    return value.producer() if value and get_op(value) in operators else None


def find_nodes(model: ir.Model, *operators: str) -> list[ir.Node]:
    return [node for node in model.graph if get_op(node) in operators]


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    """Get one of a node's inputs; None if the node leaves it out."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_constant(value: ir.Value | None) -> Array | None:
    """Get the value's contents, if they are known before the graph runs."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_float32(value: ir.Value | None) -> bool:
    # A sequence has the dtype of its elements.
    kind = value and value.type
    return isinstance(kind, ir.TensorType) and kind.dtype == ir.DataType.FLOAT


def is_random(node: ir.Node) -> bool:
    """Whether the node may give other numbers on each run."""
    if get_op(node) != "Dropout":
        return get_op(node) in traits.RANDOM
    ratio, training = get_input(node, 1), get_input(node, 2)
    settings = map(get_constant, (ratio, training))
    return training is not None and all(each is None or each.any() for each in settings)


def get_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """Get the shape of a value, if all its sizes are known."""
    shape = None if value is None else value.shape
    if shape is None:
        return None
    sizes: tuple[Any, ...] = shape.dims
    return None if ir.SymbolicDim in map(type, sizes) else sizes


def has_open_result(node: ir.Node) -> bool:
    """Whether another node reads a result whose shape is not fully known."""
    return any(value.uses() and get_shape(value) is None for value in node.outputs)


def get_name(item: ir.Value | ir.Node) -> str:
    """Get the name, which every node and value has once a model is read."""
    return item.name or ""


def read_encoding(node: ir.Node | None, op_type: str) -> Quantization | None:
    """Read the encoding of a QuantizeLinear or DequantizeLinear that has one constant scale."""
    if node is None or get_op(node) != op_type:
        return None
    stored = node.outputs[0] if op_type == "QuantizeLinear" else node.inputs[0]
    zero_point = get_input(node, 2)
    scale = get_constant(node.inputs[1])
    zero = np.zeros(()) if zero_point is None else get_constant(zero_point)
    dtype = (zero_point and zero_point.dtype) or (stored and stored.dtype)
    if scale is None or zero is None or scale.size != 1 or not dtype:
        return None
    if dtype.numpy().kind not in "iu":
        return None
    return Quantization(float(scale.item()), -int(zero.item()), dtype.numpy())


def get_spec(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType):
        raise UnsupportedError(
            f"{value.name!r} has type {value.type}, but a model's inputs and outputs must be "
            "tensors. Export the model with one tensor for each element."
        )
    shape: tuple[Dimension, ...] | None = None
    if value.shape is not None:
        sizes = (size if isinstance(size, int) else size.value for size in value.shape)
        shape = tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
    return TensorSpec(get_name(value), shape, value.type.dtype.numpy())


def list_skeleton(graph: Iterable[ir.Node]) -> Iterator[Node]:
    """List the nodes for a source map; those of a branch or loop come before their owner."""
    for node in graph:
        inputs = [get_name(value) for value in node.inputs if value is not None]
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from list_skeleton(attribute.as_graph())
                inputs += map(get_name, attribute.as_graph().outputs)
        yield Node(get_name(node), node.op_type, tuple(inputs), tuple(map(get_name, node.outputs)))


def replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is among the graph's outputs. The nodes that read `old` still do."""
    for position, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[position] = new


def tidy(model: ir.Model) -> None:
    """Restore what rewriting disturbs: order, unique names, no dead nodes."""
    common.RemoveUnusedNodesPass()(model)
    if model.functions or not _is_ordered_and_named(model.graph):
        model.graph.sort()
        common.NameFixPass()(model)


def _is_ordered_and_named(graph: ir.Graph) -> bool:
    """Whether a graph is sorted and its names unique. Looking costs a tenth of making it so."""
    known: set[ir.Value | None] = {None, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        if not known.issuperset(node.inputs) or has_subgraph(node):
            return False
        known.update(node.outputs)
    values = {value.name for value in known if value is not None and value.name}
    nodes = {node.name for node in graph if node.name}
    return len(values) == len(known) - 1 and len(nodes) == len(graph)


def has_subgraph(node: ir.Node) -> bool:
    kinds = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    return any(attribute.type in kinds for attribute in node.attributes.values())


def infer_shapes(model: ir.Model) -> None:
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


def make_outline(model: ir.Model) -> onnx.ModelProto:
    """Serialize a model with its large weights as references to a file that does not exist."""
    large = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if value.const_value is not None and value.const_value.nbytes > INLINE_BYTES
    }
    try:
        for value, tensor in large.items():
            shape, name = ir.Shape(tensor.shape.numpy()), get_name(value)
            value.const_value = ir.ExternalTensor(
                "absent", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
        return ir.to_proto(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor


def save_model(model: ir.Model, path: Path, weights_file: str = WEIGHTS_FILE) -> None:
    """Write the graph with its large tensors in a file beside it. The model is left unchanged."""
    ir.save(model, path, external_data=weights_file, size_threshold_bytes=INLINE_BYTES)
