"""Builds quantized tensors within a rewrite, so that its new nodes run on integers too.

The NPU runs an operator on integers only if all its tensors have an encoding. Where a rewrite puts
nodes that only move data around an operator, the encodings of its group (DequantizeLinear,
operator, QuantizeLinear) carry over to them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qairt._core import operator_traits as traits
from qairt._core.tensors import Array, Quantization
from qairt._graph.builder import Builder, Tensor
from qairt._graph.encodings import (
    count_bits,
    find_quantizer_after,
    get_dequantizer,
    get_quantizer,
    has_one_scale,
)
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import MICROSOFT, get_constant

MAX_SCALE_RATIO = 256
"""A conversion to steps that are finer by more than this may overflow."""
_MAX_AXES = 4
_FIRST_OPSET_WITH_16_BITS = 21
# Rules wrap a quantized node in none of these. They stay as an inlined body had them.
_LEFT_ALONE = frozenset(
    "DepthToSpace Flatten GatherND GlobalMaxPool SpaceToDepth Split Squeeze Unsqueeze".split()
)
# Each output element is an element of the first input, or padding.
_SELECTING = traits.SELECTING - _LEFT_ALONE | {"Pad"}
# Each element of the input is also in the output.
_KEEPING_ALL = traits.REARRANGING - _LEFT_ALONE | {"Tile"}


def add_quantizer(op_type: str, x: Tensor, encoding: Quantization) -> Tensor:
    """Add a QuantizeLinear or a DequantizeLinear, in a domain that has it for these bits."""
    op = x.builder
    is_standard = op.opset >= _FIRST_OPSET_WITH_16_BITS or count_bits(encoding) == 8
    scale = op.constant(encoding.scale, np.float32)
    zero_point = op.constant(-encoding.offset, encoding.dtype)
    return op.add(op_type, [x, scale, zero_point], {}, domain="" if is_standard else MICROSOFT)[0]


def round_to(x: Tensor, encoding: Quantization) -> Tensor:
    """Quantize and dequantize the result of a new node."""
    return add_quantizer("DequantizeLinear", add_quantizer("QuantizeLinear", x, encoding), encoding)


def store(op: Builder, values: ArrayLike, encoding: Quantization) -> Tensor:
    """Store a constant in an encoding. Values beyond its range saturate, and NaN becomes zero."""
    limits = np.iinfo(encoding.dtype)
    steps = np.rint(np.nan_to_num(np.asarray(values, np.float64) / encoding.scale))
    stored = op.constant((steps - encoding.offset).clip(limits.min, limits.max), encoding.dtype)
    return add_quantizer("DequantizeLinear", stored, encoding)


def multiply(x: Tensor, factor: float) -> Tensor:
    """Multiply a quantized tensor by a positive number. The result has yet to be rounded."""
    encoding = x.require_encoding()
    # The 16-bit kernel loses precision unless the factor takes the highest level.
    step = factor / np.iinfo(encoding.dtype).max
    return x.builder("Mul", x, store(x.builder, factor, Quantization(step, 0, encoding.dtype)))


def copy(x: Tensor) -> Tensor:
    """Copy a quantized tensor by a node that no optimizer drops. It has yet to be rounded."""
    return x + store(x.builder, 0, x.require_encoding())


def requantize(x: Tensor, encoding: Quantization) -> Tensor:
    """Convert a quantized tensor to another encoding."""
    own = x.encoding
    if own is None or own == encoding:
        return x
    if (contents := x.constant) is not None:
        return store(x.builder, contents, encoding)
    # ONNX Runtime would merge two pairs of quantizers of one type that nothing separates.
    return round_to(copy(x) if own.dtype == encoding.dtype else x, encoding)


def look_up(x: Tensor, table: Array, result: Quantization) -> Tensor:
    """Look each element of `x` up in `table`, which has an entry a level, from the lowest."""
    if x.rank > _MAX_AXES:
        flat = round_to(x.reshape(-1), x.require_encoding())
        return round_to(look_up(flat, table, result), result).reshape(*x.shape)
    return store(x.builder, table, result).take(count_levels(x))


def count_levels(x: Tensor) -> Tensor:
    """Give the level of each element, counted from the lowest, as int32."""
    own = x.require_encoding()
    if x.rank > _MAX_AXES and x.constant is None:
        return count_levels(round_to(x.reshape(-1), own)).reshape(*x.shape)
    lowest = int(np.iinfo(own.dtype).min) + own.offset
    if (contents := x.constant) is not None:
        return x.builder.constant(np.rint(contents / own.scale) - lowest, np.int32)
    counting = Quantization(1.0, lowest, np.dtype(f"uint{count_bits(own)}"))
    steps = multiply(requantize(x, replace(counting, scale=own.scale)), 1 / own.scale)
    # The NPU casts 8 bits as they are stored, and 16 bits only by the values that they stand for.
    if count_bits(own) == 8:
        return add_quantizer("QuantizeLinear", steps, counting).cast(np.int32)
    steps = round_to(steps, counting)
    if lowest:  # It casts -1, -2, -4 and so on to one more.
        from_zero = replace(counting, offset=0)
        steps = round_to(steps + store(x.builder, -lowest, from_zero), from_zero)
    return steps.cast(np.int32)


def insert_quantizers(nodes: Sequence[ir.Node], results: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    """Put a quantizing pair after each new tensor whose encoding follows from the group's.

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
        is_sliced = source and all(user.op_type == "Slice" for user in source.consumers())
        if source and (node.op_type in _KEEPING_ALL or is_sliced):
            wanted[source] = quantizer

    ordered = []
    for node in nodes:
        value = node.outputs[0]
        if value not in encodings or node.op_type == "DequantizeLinear":
            ordered.append(node)
            continue
        if node.op_type == "Concat":
            for border in dict.fromkeys(filter(_is_border, node.inputs)):
                ordered += copy_quantizers(border, encodings[value])
        ordered.append(node)
        old, absorbs = results.get(value), node.op_type in traits.ABSORBING
        if old is None and not get_quantizer(value):
            ordered += copy_quantizers(value, encodings[value])
        elif old and not absorbs and wanted[value] and not get_quantizer(old):
            results.pop(value).replace_all_uses_with(value)
            ordered += copy_quantizers(value, encodings[value])
    return ordered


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


def copy_quantizers(value: ir.Value, like: ir.Node) -> list[ir.Node]:
    """Have a tensor's users read it through a new pair, which shares the constants of `like`."""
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
