"""Converts between the source model's tensors and an engine's, on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError, UnsupportedError, listed, suggest
from qairt._core.fixed_point import dequantize, quantize
from qairt._core.tensors import Array, TensorSpec
from qairt._formats.manifest import Binding, GraphManifest
from qairt._runtime.inputs import multiplied
from qairt._runtime.options import RunOptions

_Convert = Callable[[Array], Array]


def native_input_names(tensors: Sequence[TensorSpec], options: RunOptions) -> Collection[str]:
    names = [tensor.name for tensor in tensors]
    return names if options.native_inputs is True else options.native_inputs or ()


def selected_outputs(graph: GraphManifest, options: RunOptions) -> list[Binding]:
    """The outputs that a call returns."""
    available = {binding.source.name: binding for binding in graph.outputs}
    wanted = options.optional_outputs.get(graph.name, options.optional_outputs.get(None))
    optional = [name for name, binding in available.items() if binding.source.optional]
    for name in wanted or ():
        if name not in available:
            hint = suggest(name, optional) if optional else "It has no optional outputs."
            raise ArgumentError(
                f"optional_output_tensor_names has {name!r}, which is not an output of graph "
                f"{graph.name!r}. {hint}"
            )
        if name not in optional:
            raise ArgumentError(
                f"optional_output_tensor_names has {name!r}, which graph {graph.name!r} always "
                f"returns; its optional outputs are: {listed(optional)}. Mark outputs with "
                "OutputTensorConfig(optional=True)."
            )
    return [
        binding
        for name, binding in available.items()
        if (options.debug or not binding.debug_only or name in options.set_output_tensors)
        and (wanted is None or name in wanted or name not in optional)
    ]


class Codec:
    """The conversions for one graph and one set of options, which are decided once, here."""

    def __init__(self, graph: GraphManifest, options: RunOptions) -> None:
        self._multiplier = multiplier = options.engine.batch_multiplier
        if multiplier > 1:
            _require_batches(graph)
        unconverted = native_input_names(graph.spec.inputs, options)
        bindings = {binding.native: binding for binding in graph.inputs}
        self._inputs = [
            (
                b.source.name,
                _input_converter(b, multiplied(t, multiplier), b.source.name in unconverted),
            )
            for t in graph.native.inputs
            for b in [bindings[t.name]]
        ]
        positions = {tensor.name: index for index, tensor in enumerate(graph.native.outputs)}
        self._outputs: list[tuple[str, int, _Convert | None]] = []
        taken = set()
        for binding in selected_outputs(graph, options):
            index = positions.get(binding.native or "", 0)
            convert: _Convert | None
            if binding.native is None:
                convert = self._constant(binding)
            else:
                native = graph.native.outputs[index]
                convert = _output_converter(binding, native, multiplier, options.native_outputs)
                if index in taken:
                    convert = _copying(convert)
                taken.add(index)
            self._outputs.append((binding.source.name, index, convert))

    def encode(self, inputs: Mapping[str, Array]) -> list[Array]:
        return [
            convert(inputs[name]) if convert else inputs[name] for name, convert in self._inputs
        ]

    def decode(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return {
            name: convert(outputs[index]) if convert else outputs[index]
            for name, index, convert in self._outputs
        }

    def _constant(self, binding: Binding) -> _Convert:
        source = binding.source
        values = np.array(binding.constant, source.dtype).reshape(source.fixed_shape)
        if self._multiplier > 1:
            values = np.concatenate([values] * self._multiplier)
        return lambda _: values.copy()


def _require_batches(graph: GraphManifest) -> None:
    for binding in (*graph.inputs, *graph.outputs):
        if binding.source.shape == ():
            raise UnsupportedError(
                f"batch_multiplier multiplies dimension 0, and {binding.source} of graph "
                f"{graph.name!r} has none. Pass a list of inputs instead."
            )


def _copying(convert: _Convert | None) -> _Convert:
    return lambda array: (convert(array) if convert else array).copy()


def _reshaping(have: TensorSpec, want: TensorSpec) -> tuple[Any, ...] | None:
    return want.shape if have.is_fixed and want.is_fixed and have.shape != want.shape else None


def _input_converter(binding: Binding, native: TensorSpec, unconverted: bool) -> _Convert | None:
    source, limit = binding.source, binding.limit
    encoding = None if unconverted else native.quantization
    shape = _reshaping(source, native)
    if unconverted and native.quantization:
        limit = None
    if not (encoding or limit or shape is not None or source.dtype != native.dtype):
        return None

    def convert(array: Array) -> Array:
        if (limit or encoding) and array.size:
            low = array.min()
            if limit and not (limit.low <= low and array.max() <= limit.high):
                raise ArgumentError(
                    f"Input {source.name!r} holds {array.max() if limit.low <= low else low}, "
                    f"outside the limits {limit.low} to {limit.high}: {limit.reason}. Keep it "
                    "within them, or run with backend='CPU'."
                )
            if low != low:
                raise ArgumentError(
                    f"Input {source.name!r} holds NaN, which a quantized model has no value for. "
                    "Replace it, for instance with numpy.nan_to_num."
                )
        array = quantize(array, encoding) if encoding else array.astype(native.dtype, copy=False)
        return array if shape is None else array.reshape(shape)

    return convert


def _output_converter(
    binding: Binding, native: TensorSpec, multiplier: int, unconverted: bool
) -> _Convert | None:
    source = multiplied(binding.source, multiplier)
    shape = _reshaping(multiplied(native, multiplier), source)
    encoding = None if unconverted else native.quantization
    dtype = native.dtype if unconverted else source.dtype
    scale = binding.scale
    if unconverted and scale != 1:
        raise UnsupportedError(
            f"A repair holds {source.name!r} at another scale, so it has no native value. Leave "
            "out use_native_output_data, or debug."
        )
    if not (encoding or shape is not None or dtype != native.dtype or scale != 1):
        return None

    def convert(array: Array) -> Array:
        array = (dequantize(array, encoding) if encoding else array).astype(dtype, copy=False)
        if scale != 1:
            array = np.asarray(array * dtype.type(scale))
        return array if shape is None else array.reshape(shape)

    return convert
