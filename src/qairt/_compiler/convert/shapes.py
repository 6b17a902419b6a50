"""Fixes the shapes of a graph's inputs, and turns inputs into constants."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from qairt._core.errors import ArgumentError, suggest
from qairt._core.tensors import Dimension, Values, cast_keeping_values, format_shape
from qairt._graph.graphs import get_name, get_spec, make_outline

Shape = tuple[Dimension, ...]


def require_named(values: list[ir.Value], name: str, role: str, given_in: str) -> ir.Value:
    by_name = {get_name(value): value for value in values}
    if name not in by_name:
        raise ArgumentError(
            f"{given_in} names {name!r}, which is not an {role} of the model. "
            f"{suggest(name, by_name)}"
        )
    return by_name[name]


def fix_shapes(
    model: ir.Model, batch: int | None, symbols: Mapping[str, int], shapes: Mapping[str, Shape]
) -> dict[str, Shape | None]:
    """Set the inputs' shapes, and forget those that follow from them.

    Returns each output's declared shape under the new sizes, for when inference cannot tell.
    """
    graph = model.graph
    declared = {get_name(value): get_spec(value).shape for value in graph.inputs}
    known = {size for shape in declared.values() for size in shape or () if isinstance(size, str)}
    if unknown := sorted(symbols.keys() - known):
        symbol = unknown[0]
        hint = suggest(symbol, sorted(known)) if known else "They have no named dimension."
        raise ArgumentError(f"define_symbol names {symbol!r}, which no input has. {hint}")

    sizes, overrides_fixed = dict(symbols), False
    wanted: dict[str, Shape | None] = {}
    for name, own in declared.items():
        shape = shapes.get(name, own)
        if batch is not None and shape:
            if name in shapes and shape[0] != batch:
                raise ArgumentError(
                    f"Input {name!r} is given the shape {format_shape(shape)}, but batch is "
                    f"{batch}. Make them agree, or leave one out."
                )
            shape = (batch, *shape[1:])
        if own is not None and shape is not None:
            if len(own) != len(shape):
                raise ArgumentError(
                    f"Input {name!r} is given the shape {format_shape(shape)}, but the model's is "
                    f"{format_shape(own)}. Give {len(own)} dimensions."
                )
            for old, new in zip(own, shape, strict=True):
                overrides_fixed |= isinstance(old, int) and old != new
                if isinstance(old, str) and isinstance(new, int):
                    sizes.setdefault(old, new)
                    if symbols.get(old, new) != new:
                        raise ArgumentError(
                            f"Dimension {old!r} of input {name!r} is given as both {symbols[old]} "
                            f"and {new}. Make define_symbol and the shape agree."
                        )
        wanted[name] = shape

    def apply_sizes(shape: Shape | None) -> Shape | None:
        return shape and tuple(sizes.get(s, s) if isinstance(s, str) else s for s in shape)

    if all(apply_sizes(shape) == declared[name] for name, shape in wanted.items()):
        return {}
    for value in graph.inputs:
        shape = apply_sizes(wanted[get_name(value)])
        value.shape = None if shape is None else ir.Shape(shape)
    outputs = {
        get_name(v): apply_sizes(get_spec(v).shape) for v in graph.outputs if v.type is not None
    }
    for node in graph.all_nodes():
        for value in node.outputs:
            # Nothing else knows what a custom operator returns.
            custom = node.domain != "" and isinstance(value.type, ir.TensorType)
            shape = apply_sizes(get_spec(value).shape) if custom and not overrides_fixed else None
            value.shape = None if shape is None else ir.Shape(shape)
    return {} if overrides_fixed else outputs


def require_consistent(model: ir.Model) -> None:
    """Refuse a model whose nodes cannot take the new sizes of its inputs."""
    if any(True for _ in model.graph.subgraphs()):
        # A branch that is never taken need not fit.
        return
    try:
        onnx.shape_inference.infer_shapes(make_outline(model), strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        message = str(error).removeprefix("[ShapeInferenceError] Inference error(s): ")
        inputs = ", ".join(str(get_spec(value)) for value in model.graph.inputs)
        raise ArgumentError(
            f"The model cannot take the inputs {inputs}: {message.splitlines()[0]}. Give sizes "
            "that it was made for, or export it again with open dimensions."
        ) from None


def freeze_inputs(model: ir.Model, constants: Values) -> None:
    graph = model.graph
    for name, given in constants.items():
        value = require_named(list(graph.inputs), name, "input", "constant_inputs")
        spec = get_spec(value)
        array = cast_keeping_values(np.asarray(given), spec.dtype, f"constant_inputs[{name!r}]")
        if spec.is_fixed and array.size == 1 == np.prod(spec.fixed_shape):
            array = array.reshape(spec.fixed_shape)
        if not spec.accepts(array.shape):
            raise ArgumentError(
                f"constant_inputs[{name!r}] has the shape {format_shape(array.shape)}, but the "
                f"model takes {format_shape(spec.shape)}."
            )
        graph.inputs.remove(value)
        value.const_value, value.shape = ir.tensor(array.copy(), name=name), ir.Shape(array.shape)
        graph.register_initializer(value)
