"""Fits a graph to the encodings that AIMET exports: its blocks, its fused groups and its floats."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.weights import HAD_INTEGER_WEIGHTS
from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._formats.encodings import Blocks, Encoding, Entries
from qairt._graph.graphs import get_constant, get_op
from qairt._graph.weights import find_output_axis
from qairt._quantization.ranges import encode_weight


def round_blocks(model: ir.Model, blocks: Mapping[str, Blocks]) -> Entries:
    """Round weights to their blocks, and give the entries with which the NPU then holds them.

    Those have 8 bits and a scale for each channel. That holds LPBQ's values exactly.
    """
    entries: Entries = {}
    for name, own in blocks.items():
        value, values, axis = _find_weight(model, name)
        try:
            scales, offsets = own.spread(values.shape, axis)
        except ValueError:
            raise _make_mismatch(name, values, own.scales.size) from None
        steps = np.rint(values / scales).clip(offsets, offsets + 2**own.bits - 1)
        value.const_value = ir.Tensor((steps * scales).astype(np.float32), name=name)
        nearest = encode_weight(steps * scales, 8, axis)
        entries[name] = Encoding.of(8, own.channel_scales, -128) if own.is_lpbq else nearest
    return entries


def is_of_weights_alone(model: ir.Model, entries: Entries) -> bool:
    return all(entry is None or name in model.graph.initializers for name, entry in entries.items())


def round_weights(model: ir.Model, entries: Entries) -> dict[str, Encoding]:
    """Round a float model's weights as a file says, and give the encodings that were used."""
    used = {name: entry for name, entry in entries.items() if isinstance(entry, Encoding)}
    for name, encoding in used.items():
        value, values, axis = _find_weight(model, name)
        if encoding.scale.size not in (1, values.shape[axis] if values.ndim else 1):
            raise _make_mismatch(name, values, encoding.scale.size)
        rounded = encoding.round_values(values, axis if encoding.scale.size > 1 else None)
        value.const_value = ir.Tensor(rounded.reshape(values.shape), name=name)
    model.metadata_props[HAD_INTEGER_WEIGHTS] = "yes"
    return used


def _find_weight(model: ir.Model, name: str) -> tuple[ir.Value, Array, int]:
    """Find a constant, its values, and the axis of its output channels."""
    value = model.graph.initializers.get(name)
    if value is None or (values := get_constant(value)) is None:
        raise ArgumentError(
            f"The encoding given for {name!r} has blocks, but that is no weight. Export the "
            "encodings again from this model."
        )
    axis = 0
    for user, _ in value.uses():
        if (own := 1 if get_op(user) == "MatMul" else find_output_axis(user)) and values.ndim > 1:
            axis = own
    return value, values, axis


def _make_mismatch(name: str, values: Array, count: int) -> ArgumentError:
    return ArgumentError(
        f"The encoding given for {name!r} has {count} scales, which do not fit its shape "
        f"{list(values.shape)}. Export the encodings again from this model."
    )
