"""What verification needs from a model's graph: single layers, joined outputs and a reference."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._accuracy.defects import KEEPS_ELEMENTS, KEEPS_SCALE
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array, Values
from qairt._graph.builder import Tensor, build_on
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import (
    find_nodes,
    get_constant,
    get_inputs,
    get_name,
    get_op,
    get_shape,
    read_encoding,
    replace_output,
    tidy,
)
from qairt._graph.passes import PassContext
from qairt._graph.rounding import add_quantizer
from qairt._graph.site import Site


def replay(model: ir.Model, inputs: Values, layers: Values) -> dict[str, Array]:
    """Recompute each of `layers` on the CPU from the given values of those before it.

    What then differs is a layer's own error, with nothing inherited.
    """
    model = model.clone()
    feeds, names = dict(inputs), []
    for value in [value for node in model.graph for value in node.outputs]:
        name = get_name(value)
        if name in layers and value.dtype is not None:
            given = ir.Value(name=f"{name}/given", type=value.type, shape=value.shape)
            for user, index in value.uses():
                user.replace_input_with(index, given)
            model.graph.inputs.append(given)
            feeds[get_name(given)] = np.asarray(layers[name], value.dtype.numpy())
            names.append(name)
    (results,) = run_on_cpu(model, [feeds], names)
    return {name: results[name] for name in names}


class Part(NamedTuple):
    """One input of a Concat, and where its elements lie in the flattened output."""

    concat: str
    tensor: str
    positions: Array
    operator: str


def find_origin(value: ir.Value) -> ir.Value:
    """Find the tensor that `value` is a rearrangement of."""
    return look_behind(value, KEEPS_ELEMENTS)


def find_scaling_op(value: ir.Value) -> str:
    """Find the operator that gave a tensor its scale."""
    return get_op(look_behind(value, KEEPS_SCALE))


def _split_parts(value: ir.Value, positions: Array) -> Iterator[Part]:
    node, inputs = value.producer(), get_inputs(value)
    shapes = [get_shape(operand) for operand in inputs]
    if node is None or not shapes or shapes[0] is None:
        return
    if get_op(node) == "Transpose":
        order = node.attributes.get_ints("perm", range(positions.ndim)[::-1])
        yield from _split_parts(inputs[0], positions.transpose(np.argsort(order)))
    elif get_op(node) in KEEPS_ELEMENTS:
        yield from _split_parts(inputs[0], positions.reshape(shapes[0]))
    elif get_op(node) == "Concat" and None not in shapes:
        axis = node.attributes["axis"].as_int()
        ends = np.cumsum([shape[axis] for shape in shapes if shape is not None])
        for operand, piece in zip(inputs, np.split(positions, ends[:-1], axis), strict=True):
            if inner := list(_split_parts(operand, piece)):
                yield from inner
            elif get_constant(operand) is None:
                tensor = get_name(find_origin(operand))
                yield Part(get_name(node), tensor, piece, find_scaling_op(operand))


def list_parts(output: ir.Value) -> list[Part]:
    """List the tensors that were joined into an output, each of which has a scale of its own."""
    if (shape := get_shape(output)) is None:
        return []
    return list(_split_parts(output, np.arange(np.prod(shape)).reshape(shape)))


def remove_rounding(model: ir.Model, _: PassContext) -> None:
    """Turn a quantized graph into a float one that keeps its weights and its ranges.

    The ranges stay because quantizers let them stand in for a Relu or a Clip. An output of
    quantized integers becomes the real numbers that they stand for.
    """
    for stored in list(model.graph.outputs):
        if encoding := read_encoding(stored.producer(), "QuantizeLinear"):
            real = add_quantizer("DequantizeLinear", build_on(model, stored), encoding).insert()
            replace_output(model.graph, stored, real)
            real.name, stored.name = stored.name, f"{stored.name}/stored"
    for node in find_nodes(model, "DequantizeLinear"):
        stored = get_inputs(node)[0]
        encoding = read_encoding(stored.producer(), "QuantizeLinear")
        if encoding and encoding == read_encoding(node, "DequantizeLinear"):
            op, (low, high) = Site(model, node), find_real_range(encoding)
            x = Tensor(op, get_inputs(stored)[0])
            op.replace([x.clip(low, high) if op.opset >= 11 else op("Clip", x, min=low, max=high)])
    tidy(model)
