"""Lets a graph take and give its tensors in the layout and the dtype that its user asks for."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qairt._compiler.request import TensorRequest
from qairt._core.errors import ArgumentError
from qairt._graph.builder import build_on
from qairt._graph.expressions import get_only_user
from qairt._graph.graphs import get_inputs, get_op, get_spec, replace_output

_CHANNELS_FIRST = {3: "NCF", 4: "NCHW", 5: "NCDHW"}
_NEED_CHANNELS_FIRST = frozenset(
    "AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth".split()
)
_KEEP_AXES = frozenset(
    "Abs Add Cast Clip Concat DequantizeLinear Div Dropout Elu Erf Exp Gelu HardSigmoid HardSwish "
    "Identity LeakyRelu Log Max Min Mul Neg PRelu Pad Pow QuantizeLinear Relu Resize Sigmoid Slice "
    "Softmax Softplus Sqrt Sub Tanh DynamicQuantizeLinear".split()
)


def infer_layout(value: ir.Value, rank: int) -> str | None:
    """Infer the layout of a graph's input or output from the nearest convolution or pooling."""
    if rank not in _CHANNELS_FIRST:
        return None
    # `axes[i]` is the axis of `value` that is axis i of the tensor reached.
    queue, seen = deque([(value, tuple(range(rank)))]), {value}
    while queue:
        reached, axes = queue.popleft()
        for node, neighbours in _list_neighbours(reached, forwards=value.is_graph_input()):
            if get_op(node) in _NEED_CHANNELS_FIRST:
                return "".join(_CHANNELS_FIRST[rank][axes.index(axis)] for axis in range(rank))
            moved = axes
            if get_op(node) == "Transpose":
                order = list(node.attributes.get_ints("perm") or reversed(range(rank)))
                if len(order) != rank:
                    continue
                if not value.is_graph_input():
                    order = [order.index(axis) for axis in range(rank)]
                moved = tuple(axes[axis] for axis in order)
            elif get_op(node) not in _KEEP_AXES:
                continue
            queue.extend((other, moved) for other in neighbours if other not in seen)
            seen.update(neighbours)
    return None


def _list_neighbours(value: ir.Value, forwards: bool) -> Iterator[tuple[ir.Node, list[ir.Value]]]:
    if forwards:
        for node, index in value.uses():
            if index == 0 or get_op(node) in _KEEP_AXES:
                yield node, list(node.outputs)
    elif producer := value.producer():
        yield producer, get_inputs(producer)


def find_axis_order(value: ir.Value, layout: str | None) -> list[int] | None:
    """Find how to transpose the user's layout into the model's; None unless known to differ."""
    if layout is None:
        return None
    if value.shape is not None and len(value.shape) != len(layout):
        raise ArgumentError(
            f"Layout {layout} has {len(layout)} axes, but the model's tensor is "
            f"{get_spec(value)}. Give a layout of its rank, or none."
        )
    own = infer_layout(value, len(layout))
    if own is None or own == layout or sorted(own) != sorted(layout):
        return None
    return [layout.index(axis) for axis in own]


def adapt_input(model: ir.Model, value: ir.Value, request: TensorRequest) -> None:
    """Give an input the form that was asked for, and the nodes that read it their own."""
    order, own = find_axis_order(value, request.layout), get_spec(value).dtype
    if request.dtype is not None:
        value.type = ir.TensorType(ir.DataType.from_numpy(request.dtype))
    # A float16 model widens its inputs at once, and a float32 one need not be narrowed for that.
    cast = get_only_user(value) if own == np.float16 else None
    wide = cast.outputs[0] if cast and get_op(cast) == "Cast" else None
    if wide and wide.dtype == value.dtype and not wide.is_graph_output():
        wide.replace_all_uses_with(value)
        own = get_spec(value).dtype
    if order and value.shape is not None:
        value.shape = ir.Shape([value.shape[order.index(axis)] for axis in range(len(order))])
    inner = build_on(model, value).cast(own).permute(order or ())
    if inner.value is not value:
        inner.interpose(value)


def adapt_output(model: ir.Model, value: ir.Value, request: TensorRequest) -> None:
    """Give an output the form that was asked for."""
    order, outer = find_axis_order(value, request.layout) or [], build_on(model, value)
    if request.dtype is not None and request.dtype != get_spec(value).dtype:
        if outer.dtype == np.float16 and outer.op_type == "Cast":
            inner = outer.operands[0]
            is_free = inner.value.producer() and not inner.value.is_graph_output()
            outer = inner if is_free and inner.dtype == request.dtype else outer
        outer = outer.cast(request.dtype)
    outer = outer.permute(np.argsort(order).tolist())
    if outer.value is not value:
        replace_output(model.graph, value, outer.insert())
        name, value.name = value.name, f"{value.name}/computed"
        outer.value.name = name
