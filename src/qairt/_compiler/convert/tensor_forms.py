"""Lets a graph take and give its tensors in the layout and the dtype that its user asks for."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._compiler.request import TensorRequest
from qairt._core.errors import ArgumentError
from qairt._graph.graphs import name_of, operator_of, spec_of

_CHANNELS_FIRST = {3: "NCF", 4: "NCHW", 5: "NCDHW"}
_NEED_CHANNELS_FIRST = frozenset(
    "AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth".split()
)
_KEEP_AXES = frozenset(
    "Abs Add Cast Clip Concat DequantizeLinear Div Dropout Elu Erf Exp Gelu HardSigmoid HardSwish "
    "Identity LeakyRelu Log Max Min Mul Neg PRelu Pad Pow QuantizeLinear Relu Resize Sigmoid Slice "
    "Softmax Softplus Sqrt Sub Tanh".split()
)


def own_layout(value: ir.Value, rank: int) -> str | None:
    """The layout that the nearest convolution or pooling implies for a graph's input or output."""
    if rank not in _CHANNELS_FIRST:
        return None
    # `axes[i]` is the axis of `value` that is axis i of the tensor reached.
    queue, seen = deque([(value, tuple(range(rank)))]), {value}
    while queue:
        reached, axes = queue.popleft()
        for node, neighbours in _next_to(reached, forwards=value.is_graph_input()):
            if operator_of(node) in _NEED_CHANNELS_FIRST:
                return "".join(_CHANNELS_FIRST[rank][axes.index(axis)] for axis in range(rank))
            moved = axes
            if operator_of(node) == "Transpose":
                order = list(node.attributes.get_ints("perm") or reversed(range(rank)))
                if len(order) != rank:
                    continue
                if not value.is_graph_input():
                    order = [order.index(axis) for axis in range(rank)]
                moved = tuple(axes[axis] for axis in order)
            elif operator_of(node) not in _KEEP_AXES:
                continue
            queue.extend((other, moved) for other in neighbours if other not in seen)
            seen.update(neighbours)
    return None


def _next_to(value: ir.Value, forwards: bool) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    if forwards:
        for node, index in value.uses():
            if index == 0 or operator_of(node) in _KEEP_AXES:
                yield node, list(node.outputs)
    elif producer := value.producer():
        yield producer, [other for other in producer.inputs if other is not None]


def axis_order(value: ir.Value, layout: str | None) -> list[int] | None:
    """How to transpose the user's layout into the model's; None if they are not known to differ."""
    if layout is None:
        return None
    if value.shape is not None and len(value.shape) != len(layout):
        raise ArgumentError(
            f"Layout {layout} has {len(layout)} axes, but the model's tensor is "
            f"{spec_of(value)}. Give a layout of its rank, or none."
        )
    own = own_layout(value, len(layout))
    if own is None or own == layout or sorted(own) != sorted(layout):
        return None
    return [layout.index(axis) for axis in own]


def adapt_input(graph: ir.Graph, value: ir.Value, request: TensorRequest) -> None:
    order, dtype = axis_order(value, request.layout), _other_dtype(value, request.dtype)
    if order is None and dtype is None:
        return
    shape = value.shape
    if order and shape is not None:
        shape = ir.Shape([shape[order.index(axis)] for axis in range(len(order))])
    outer = ir.Value(
        name=value.name, shape=shape, type=ir.TensorType(dtype) if dtype else value.type
    )
    nodes = _adapters(outer, order, dtype and value.dtype, f"{value.name}/input")
    inner = nodes[-1].outputs[0]
    inner.shape, inner.type = value.shape, value.type
    if value.is_graph_output():
        # An output that is this very tensor shares its name, and so its form.
        graph.outputs[graph.outputs.index(value)] = outer
    value.replace_all_uses_with(inner, replace_graph_outputs=True)
    graph.inputs[graph.inputs.index(value)] = outer
    graph.extend(nodes)


def adapt_output(graph: ir.Graph, value: ir.Value, request: TensorRequest) -> None:
    order, dtype = axis_order(value, request.layout), _other_dtype(value, request.dtype)
    if order is None and dtype is None:
        return
    back = order and [order.index(axis) for axis in range(len(order))]
    name, value.name = name_of(value), f"{value.name}/computed"
    nodes = _adapters(value, back, dtype, f"{name}/output")
    outer = nodes[-1].outputs[0]
    outer.name, outer.type = name, ir.TensorType(dtype) if dtype else value.type
    if value.shape is not None:
        outer.shape = ir.Shape([value.shape[axis] for axis in back or range(len(value.shape))])
    graph.extend(nodes)
    graph.outputs[graph.outputs.index(value)] = outer


def _other_dtype(value: ir.Value, wanted: np.dtype[Any] | None) -> ir.DataType | None:
    if wanted is None or wanted == spec_of(value).dtype:
        return None
    return ir.DataType.from_numpy(wanted)


def _adapters(
    value: ir.Value, order: list[int] | None, dtype: ir.DataType | None, prefix: str
) -> list[ir.Node]:
    steps: list[tuple[str, dict[str, Any]]] = [("Cast", {"to": int(dtype)})] if dtype else []
    if order:
        steps.append(("Transpose", {"perm": order}))
    nodes = []
    for op_type, attributes in steps:
        nodes.append(ir.node(op_type, [value], attributes, name=f"{prefix}/{op_type}"))
        value = nodes[-1].outputs[0]
        value.name = f"{prefix}/{op_type}.out"
    return nodes
