"""Keeps a quantized node group (DequantizeLinear, operator, QuantizeLinear) quantized.

The NPU runs an operator on integers only if all its tensors have an encoding. Where a rewrite puts
nodes that only move data around an operator, the encodings of the group carry over to them.
"""

from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import get_constant, get_inputs, get_op

# Rules wrap a quantized node in none of these. They stay as an inlined body had them.
_LEFT_ALONE = frozenset(
    "DepthToSpace Flatten GatherND GlobalMaxPool SpaceToDepth Split Squeeze Unsqueeze".split()
)
# Each output element is an element of the first input, or padding.
_SELECTING = traits.SELECTING - _LEFT_ALONE | {"Pad"}
# Each element of the input is also in the output.
_KEEPING_ALL = traits.REARRANGING - _LEFT_ALONE | {"Tile"}


def get_dequantizer(value: ir.Value | None) -> ir.Node | None:
    return value.producer() if value and get_op(value) == "DequantizeLinear" else None


def get_quantizer(value: ir.Value) -> ir.Node | None:
    """The QuantizeLinear through which all users read the value."""
    users = value.consumers()
    if users and all(get_op(user) == "QuantizeLinear" for user in users):
        return users[0]
    return None


def find_quantizer_after(value: ir.Value) -> ir.Node | None:
    """The QuantizeLinear of a node's result, even behind an activation that the node absorbs."""
    user = get_only_user(value) if get_op(value) in traits.ABSORBING else None
    if user and get_op(user) in traits.CLIPPING and user.inputs[0] is value:
        value = user.outputs[0]
    return get_quantizer(value)


def has_one_scale(node: ir.Node) -> bool:
    scale = get_constant(node.inputs[1])
    return scale is not None and scale.size == 1


def is_symmetric(value: ir.Value) -> bool:
    """Whether a tensor is dequantized from integers in which 0 stands for zero."""
    node = get_dequantizer(value)
    zero_points = [get_constant(each) for each in node.inputs[2:] if each] if node else [None]
    return all(each is not None and not each.any() for each in zero_points)


def dequantize(value: ir.Value) -> Array | None:
    """The floats that a constant stands for, if it is quantized by tensor or by channel."""
    node = get_dequantizer(value)
    if node is None or node.attributes.get_int("block_size"):
        return None
    arrays = list(map(get_constant, get_inputs(node)))
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return None
    stored, scale, zero = (*known, np.zeros(1))[:3]
    shape = [1] * stored.ndim
    if scale.size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    steps = stored.astype(np.float64) - zero.astype(np.float64).reshape(shape)
    return np.asarray(steps * scale.reshape(shape), scale.dtype)


def move_channels(
    dequantizer: ir.Node, move: Callable[[Array], Array]
) -> tuple[Array, Array, int] | None:
    """The integers, scales and axis of symmetric weights, after rearranging or padding them.

    None unless each channel still has an index of its own along one axis.
    """
    stored, scale = map(get_constant, dequantizer.inputs[:2])
    if stored is None or scale is None or dequantizer.attributes.get_int("block_size"):
        return None
    if not is_symmetric(dequantizer.outputs[0]):
        return None
    along = [1] * stored.ndim
    along[dequantizer.attributes.get_int("axis", 1)] = -1
    scales = move(np.broadcast_to(scale.reshape(along), stored.shape))
    for axis in range(scales.ndim):
        own = scales.max(tuple(set(range(scales.ndim)) - {axis}), keepdims=True)
        if own.all() and ((scales == own) | (scales == 0)).all():
            return move(stored), own.reshape(-1), axis
    return None


def insert_quantizers(nodes: Sequence[ir.Node], results: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    """New nodes with a quantizing pair after each tensor whose encoding follows from the group's.

    `results` maps each new value that replaces an output to that output. A result that has to be
    rounded before the activation that follows is taken out of it, and connected here.
    """
    encodings: dict[ir.Value, ir.Node] = {}
    for node in nodes:
        if (shared := _find_shared_encoding(node, encodings)) is not None:
            encodings[node.outputs[0]] = shared
    wanted = {new: find_quantizer_after(old) for new, old in results.items()}
    for node in reversed(nodes):
        quantizer = wanted.get(node.outputs[0])
        if quantizer is None or not has_one_scale(quantizer):
            continue
        encodings.setdefault(node.outputs[0], quantizer)
        source = node.inputs[0]
        # What a Slice leaves out may saturate.
        if source and (node.op_type in _KEEPING_ALL or _is_only_sliced(source)):
            wanted[source] = quantizer

    ordered = []
    for node in nodes:
        value = node.outputs[0]
        if value not in encodings or node.op_type == "DequantizeLinear":
            ordered.append(node)
            continue
        if node.op_type == "Concat":
            for border in dict.fromkeys(filter(_is_border, node.inputs)):
                ordered += _round_trip(border, encodings[value])
        ordered.append(node)
        old = results.get(value)
        if old is None and not get_quantizer(value):
            ordered += _round_trip(value, encodings[value])
        elif (
            old
            and node.op_type not in traits.ABSORBING
            and wanted[value]
            and not get_quantizer(old)
        ):
            results.pop(value).replace_all_uses_with(value)
            ordered += _round_trip(value, encodings[value])
    return ordered


def _is_only_sliced(value: ir.Value) -> bool:
    return all(user.op_type == "Slice" for user in value.consumers())


def _is_border(value: ir.Value | None) -> TypeGuard[ir.Value]:
    """Whether a tensor is one float constant, repeated. Rewrites pad only with values in range."""
    contents = get_constant(value and look_behind(value, {"Expand"}))
    return contents is not None and contents.size == 1 and contents.dtype.kind == "f"


def _find_shared_encoding(node: ir.Node, encodings: dict[ir.Value, ir.Node]) -> ir.Node | None:
    if node.op_type == "Concat":
        sources = [value for value in node.inputs if not _is_border(value)]
    elif node.op_type in ("Max", "Min"):
        sources = list(node.inputs)
    elif node.op_type in _SELECTING:
        sources = list(node.inputs[:1])
    else:
        return None
    found = {encodings.get(value) or get_dequantizer(value) for value in sources if value}
    shared = found.pop() if found else None
    return shared if not found and shared is not None and has_one_scale(shared) else None


def _round_trip(value: ir.Value, like: ir.Node) -> list[ir.Node]:
    original = like.inputs[0] if like.op_type == "DequantizeLinear" else like.outputs[0]
    assert original is not None
    users = list(value.uses())
    stored = ir.Value(name=f"{value.name}/quantized", type=original.type, shape=value.shape)
    restored = ir.Value(name=f"{value.name}/dequantized", type=value.type, shape=value.shape)
    encoding = like.inputs[1:]
    steps = (("QuantizeLinear", value, stored), ("DequantizeLinear", stored, restored))
    pair = [
        ir.Node(like.domain, op_type, [source, *encoding], outputs=[target], name=target.name)
        for op_type, source, target in steps
    ]
    for user, index in users:
        user.replace_input_with(index, restored)
    return pair
