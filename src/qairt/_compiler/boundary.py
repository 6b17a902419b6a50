"""Shapes the boundary of the graph that an engine gets, and ties it to the source's tensors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qairt._compiler.convert.pictures import read_preprocessing
from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError, suggest
from qairt._core.source_map import SourceMap, TensorOrigin
from qairt._core.tensors import GraphSpec, Quantization, TensorSpec
from qairt._formats.manifest import Binding, GraphManifest, source_map_to_json
from qairt._graph.builder import build_on
from qairt._graph.expressions import get_only_user, look_behind
from qairt._graph.graphs import (
    TensorNotes,
    get_constant,
    get_inputs,
    get_name,
    get_op,
    get_shape,
    get_spec,
    read_encoding,
    replace_output,
)

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MAX_CONSTANT_ELEMENTS = 1 << 20


def find_quantization(value: ir.Value) -> Quantization | None:
    """Find the encoding of a float tensor that is quantized at once, or was just dequantized."""
    if value.is_graph_input() or get_op(value) != _DEQUANTIZE:
        encodings = {read_encoding(node, _QUANTIZE) for node in value.consumers()}
        encoding = encodings.pop() if len(encodings) == 1 and not value.is_graph_output() else None
    else:
        encoding = read_encoding(value.producer(), _DEQUANTIZE)
    return encoding if value.dtype == ir.DataType.FLOAT else None


def _find_own_encoding(value: ir.Value) -> Quantization | None:
    """Find what an input or an output of quantized integers stands for."""
    if not value.is_graph_input():
        return read_encoding(value.producer(), _QUANTIZE)
    encodings = {read_encoding(node, _DEQUANTIZE) for node in value.consumers()}
    return encodings.pop() if len(encodings) == 1 else None


def _look_past_widening(value: ir.Value) -> ir.Value:
    """Find the float32 form of an input or output in float16, which is only cast."""
    cast = get_only_user(value) if value.is_graph_input() else value.producer()
    if value.dtype != ir.DataType.FLOAT16 or cast is None or get_op(cast) != "Cast":
        return value
    return cast.outputs[0] if value.is_graph_input() else get_inputs(cast)[0]


def describe_graph(model: ir.Model, name: str = "") -> GraphSpec:
    """Describe the graph's tensors as its user sees them."""
    notes, preprocessing = TensorNotes.of(model), read_preprocessing(model)

    def describe(value: ir.Value) -> TensorSpec:
        encoding = find_quantization(_look_past_widening(value))
        encoding = None if value.name in notes.preserved else encoding
        return replace(
            get_spec(value),
            quantization=encoding or _find_own_encoding(value),
            layout=notes.layouts.get(get_name(value)),
            optional=value.name in notes.optional,
            preprocess=preprocessing.get(get_name(value)) if value.is_graph_input() else None,
        )

    graph = model.graph
    return GraphSpec(name, tuple(map(describe, graph.inputs)), tuple(map(describe, graph.outputs)))


def expose(model: ir.Model, names: Iterable[str], source_map: SourceMap) -> list[Binding]:
    """Make outputs of intermediate tensors that the user has named."""
    values = {get_name(v): v for node in model.graph for v in node.outputs}
    added = []
    for name in dict.fromkeys(names):
        value = values.get(name)
        if value is None or not isinstance(value.type, ir.TensorType):
            if source_map.find_producer(name) is not None:
                raise ArgumentError(
                    f"set_output_tensors names {name!r}, which conversion has merged into a "
                    "neighbour. debug=True gives all the tensors that remain."
                )
            raise ArgumentError(
                f"set_output_tensors names {name!r}, which no node computes. "
                f"{suggest(name, values)}"
            )
        if not value.is_graph_output():
            added.append(_expose_value(model, value, TensorOrigin(name), debug_only=False))
    return added


def expose_layers(
    model: ir.Model,
    source_map: SourceMap,
    given: Iterable[TensorSpec],
    specs: Mapping[str, TensorSpec],
    fixed_only: bool,
) -> list[Binding]:
    """Make outputs of the values that hold a source tensor. `specs` are from before the repairs."""
    holders = {get_name(v): (v, TensorOrigin(get_name(v))) for n in model.graph for v in n.outputs}
    for name, origin in source_map.tensors.items():
        if name in holders:
            holders.setdefault(origin.source, (holders[name][0], origin))
    done = {tensor.name for tensor in given}
    layers = (node for node in source_map.source if node.op_type not in traits.QUANTIZERS)
    added = []
    for name in (tensor for node in layers for tensor in node.outputs if tensor):
        if name in done or name not in holders:
            continue
        value, origin = holders[name]
        shape = get_shape(value)
        is_unfit = fixed_only and (shape is None or 0 in shape)
        if is_unfit or not isinstance(value.type, ir.TensorType):
            continue
        # ONNX Runtime would move an exposed Transpose out of its quantizers. It is exact anyway.
        quantized_transpose = get_op(value) == "Transpose" and find_quantization(value)
        if quantized_transpose or _is_inside_integer_unit(value):
            continue
        binding = _expose_value(model, value, origin, debug_only=True)
        if name in specs:
            source = replace(specs[name], quantization=binding.source.quantization)
            binding = binding._replace(source=source)
        added.append(binding)
    return added


def _is_inside_integer_unit(value: ir.Value) -> bool:
    """Whether a tensor lies between a layer and its Relu, which are one operation on integers."""
    users = value.consumers()
    if len(users) != 1 or get_op(users[0]) not in traits.CLIPPING:
        return False
    return get_op(value) != _DEQUANTIZE and bool(find_quantization(users[0].outputs[0]))


def _expose_value(
    model: ir.Model, value: ir.Value, origin: TensorOrigin, debug_only: bool
) -> Binding:
    quantization = find_quantization(value)
    spec = replace(get_spec(value), name=origin.source, quantization=quantization)
    if origin.shape is not None:
        spec = replace(spec, shape=origin.shape)
    # The NPU holds only the integers, and a float output would split the node from its quantizer.
    native = value if quantization is None else _get_stored_form(value)
    if not native.is_graph_output():
        model.graph.outputs.append(native)
    return Binding(spec, get_name(native), scale=origin.scale, debug_only=debug_only)


def _get_stored_form(value: ir.Value) -> ir.Value:
    return get_inputs(value)[0] if get_op(value) == _DEQUANTIZE else value.consumers()[0].outputs[0]


def bind(
    model: ir.Model, spec: GraphSpec, host_constants: bool
) -> tuple[list[Binding], list[Binding]]:
    """Bind the source's own inputs and outputs, which are the graph's first ones.

    Quantizing inputs and dequantizing outputs is left to the host. With `host_constants`, so are
    the outputs that depend on no input.
    """
    graph = model.graph
    by_name = {get_name(value): value for value in graph.inputs}
    inputs = []
    for tensor in spec.inputs:
        value = by_name.get(tensor.name)
        encoding = value and find_quantization(_look_past_widening(value))
        if value and tensor.quantization and encoding:
            _take_integers(graph, value, encoding)
        elif tensor.dtype.kind == "f":
            tensor = replace(tensor, quantization=None)
        inputs.append(Binding(tensor, None if value is None else tensor.name))

    outputs = []
    for tensor, value in zip(spec.outputs, list(graph.outputs), strict=False):
        constant = get_constant(look_behind(value, {"Identity"})) if host_constants else None
        if constant is not None and constant.size <= _MAX_CONSTANT_ELEMENTS:
            graph.outputs.remove(value)
            known = replace(tensor, shape=tensor.shape if tensor.is_fixed else constant.shape)
            outputs.append(Binding(known, None, constant=tuple(constant.reshape(-1).tolist())))
            continue
        if tensor.quantization and find_quantization(_look_past_widening(value)):
            value = _give_integers(graph, value)
        elif tensor.dtype.kind == "f":
            tensor = replace(tensor, quantization=None)
        shape = get_shape(value)
        if not tensor.is_fixed and shape is not None and len(tensor.shape or shape) == len(shape):
            tensor = replace(tensor, shape=shape)
        if host_constants and value.is_graph_input():
            value = _copy_input(model, value)
        outputs.append(Binding(tensor, get_name(value)))
    return inputs, outputs


def narrow_to_half(model: ir.Model) -> None:
    """Have a bound graph take and give float16, where its notes ask for that."""
    graph, names = model.graph, TensorNotes.of(model).half
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if value.name not in names or value.dtype != ir.DataType.FLOAT:
            continue
        if value.is_graph_input():
            value.dtype = ir.DataType.FLOAT16
            build_on(model, value).cast(np.float32).interpose(value)
        else:
            half, name = build_on(model, value).cast(np.float16).insert(), value.name
            replace_output(graph, value, half)
            value.name, half.name = f"{name}/float32", name
    if names:
        graph.sort()


def _copy_input(model: ir.Model, value: ir.Value) -> ir.Value:
    """Give out a copy of an input: in QNN, a tensor cannot be both an input and an output."""
    x = build_on(model, value)
    copy = x.builder("Identity", x).insert()
    copy.name = f"{value.name}/copy"
    model.graph.outputs[model.graph.outputs.index(value)] = copy
    return copy


def _take_integers(graph: ir.Graph, value: ir.Value, encoding: Quantization) -> None:
    quantizers = _look_past_widening(value).consumers()
    value.type = ir.TensorType(ir.DataType.from_numpy(encoding.dtype))
    for quantizer in quantizers:
        quantizer.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
        graph.remove(quantizer, safe=True)


def _give_integers(graph: ir.Graph, value: ir.Value) -> ir.Value:
    stored = _get_stored_form(_look_past_widening(value))
    if stored.is_graph_output() or stored.is_graph_input():
        graph.outputs.remove(value)
        if not stored.is_graph_output():
            graph.outputs.append(stored)
        return stored
    graph.outputs[graph.outputs.index(value)] = stored
    name, value.name = value.name, f"{value.name}/dequantized"
    stored.name, stored.shape = name, value.shape
    return stored


def make_manifest(
    model: ir.Model, name: str, inputs: list[Binding], outputs: list[Binding], source_map: SourceMap
) -> GraphManifest:
    """Make the manifest of a bound graph, with its native tensors as ONNX Runtime has them."""
    encodings = {binding.native: binding.source.quantization for binding in inputs + outputs}

    def describe(value: ir.Value) -> TensorSpec:
        return replace(get_spec(value), quantization=encodings.get(value.name))

    sides = (tuple(map(describe, side)) for side in (model.graph.inputs, model.graph.outputs))
    native, stored_map = GraphSpec(name, *sides), source_map_to_json(source_map)
    return GraphManifest(name, tuple(inputs), tuple(outputs), native, stored_map=stored_map)


def use_qnn_names(model: ir.Model) -> dict[str, str]:
    """Rename the boundary, and tensors that would merge in a DLC; return the new names."""
    graph = model.graph
    outer = [*graph.inputs, *graph.outputs]
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    values = [value for value in dict.fromkeys([*outer, *inner]) if value.name]
    taken = {name for value in values if _spell_for_qnn(name := get_name(value)) == name}
    renamed = {}
    for value in values:
        old = get_name(value)
        if (plain := _spell_for_qnn(old)) == old:
            continue
        new = plain
        while new in taken:
            new += "_"
        taken.add(new)
        if new != plain or value.is_graph_input() or value.is_graph_output():
            renamed[old] = value.name = new
    return renamed


def _spell_for_qnn(name: str) -> str:
    """Spell a name as a DLC does, with `_` for all but letters and digits."""
    return re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII)
