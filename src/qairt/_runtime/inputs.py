"""Turns the forms in which users give inputs into checked arrays, by name."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError, cite, suggest
from qairt._core.tensors import (
    Array,
    GraphSpec,
    TensorSpec,
    Values,
    cast_keeping_values,
    format_shape,
    to_numpy,
)

_LAYOUT_HINTS = {
    (0, 3, 1, 2): "It looks like NHWC where NCHW is expected",
    (0, 2, 3, 1): "It looks like NCHW where NHWC is expected",
}


class Signature:
    """What one graph takes. `natives` has the engine's form of the inputs that come unconverted."""

    def __init__(
        self, graph: GraphSpec, multiplier: int = 1, natives: Mapping[str, TensorSpec] = {}
    ) -> None:
        self.graph, self.natives, self._multiplier = graph, natives, multiplier
        self._dtypes = {name: (t.quantization or t).dtype for name, t in natives.items()}
        self.tensors = tuple(
            replace(t.multiply_batch(multiplier), dtype=self._dtypes.get(t.name, t.dtype))
            for t in graph.inputs
        )
        self._names = [tensor.name for tensor in self.tensors]

    def drop(self, names: Collection[str]) -> "Signature":
        """Give the signature of the other inputs."""
        inputs = tuple(tensor for tensor in self.graph.inputs if tensor.name not in names)
        return Signature(replace(self.graph, inputs=inputs), self._multiplier, self.natives)

    def is_several(self, inputs: object) -> bool:
        """Whether `inputs` are several inferences' rather than one's."""
        if type(inputs) is dict or type(inputs) is np.ndarray:
            return False
        if isinstance(inputs, list | tuple):
            nested = (Mapping,) if len(self._names) == 1 else (Mapping, list, tuple)
            flat = bool(inputs) and not all(isinstance(item, nested) for item in inputs)
            return len(self._names) == 1 or not flat
        if isinstance(inputs, str | os.PathLike):
            return True
        single = isinstance(inputs, Mapping | bytes) or hasattr(inputs, "__array__")
        return not single and isinstance(inputs, Iterable)

    def iterate(self, inputs: Any) -> Iterator[Any]:
        """Give each inference's inputs, unchecked, from an iterable or from an input list."""
        if isinstance(inputs, str | os.PathLike):
            from qairt._formats.input_list import read_input_list

            return (batch.arrays for batch in read_input_list(inputs, self.tensors, self._dtypes))
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
            raise ArgumentError(
                f"Expected an iterable with the inputs of each inference, or the path of an input "
                f"list, but got a {type(inputs).__name__}. For one inference, call the model."
            )
        return iter(inputs)

    def check_each(self, inputs: Any) -> Iterator[dict[str, Array]]:
        for index, item in enumerate(self.iterate(inputs)):
            yield self.check_item(index, item)

    def check_item(self, index: int, item: Any) -> dict[str, Array]:
        try:
            return self.check(item)
        except ArgumentError as error:
            raise ArgumentError(f"Item {index} of the inputs: {error}") from None

    def check(self, item: Any) -> dict[str, Array]:
        """Give one inference's inputs in the graph's order, contiguous and of its dtypes."""
        if type(item) is not dict:
            item = self.name_inputs(item)
        arrays = {}
        for tensor in self.tensors:
            array = item.get(tensor.name)
            if (
                type(array) is not np.ndarray
                or array.dtype != tensor.dtype
                or (array.shape != tensor.shape and not self._fits(tensor, array.shape))
                or not array.flags.c_contiguous
            ):
                array = self._convert(item, tensor)
            arrays[tensor.name] = array
        if len(item) != len(arrays):
            raise self._explain_names(item)
        return arrays

    def name_inputs(self, item: Any) -> dict[str, Any]:
        """Give a dict, an array or a list of arrays as a dict, unchecked."""
        names, is_list = self._names, isinstance(item, list | tuple)
        if isinstance(item, Mapping):
            return dict(item)
        if len(names) == 1:
            wrapped = is_list and len(item) == 1 and hasattr(item[0], "shape")
            return {names[0]: item[0] if wrapped else item}
        count = len(item) if is_list else 1
        if count != len(names) or not is_list:
            raise ArgumentError(
                f"Graph {self.graph.name!r} takes {len(names)} inputs, {cite(names, 16)}, but "
                f"got {count}. Pass a dict by name, or a list in that order."
            )
        return dict(zip(names, item, strict=True))

    def require_agreement(self, arrays: Values) -> None:
        """Explain a failed run by a symbol with two sizes, which alone is no fault: exporters
        reuse names.
        """
        first: dict[str, tuple[int, str]] = {}
        for tensor in self.tensors:
            for symbol, size in zip(tensor.shape or (), arrays[tensor.name].shape, strict=False):
                if not isinstance(symbol, str):
                    continue
                other_size, other = first.setdefault(symbol, (size, tensor.name))
                if size != other_size:
                    raise ArgumentError(
                        f"Dimension {symbol!r} of {self.graph.name!r} is {other_size} in the input "
                        f"{other!r}, but {size} in {tensor.name!r}. Give it one size."
                    )

    def _fits(self, tensor: TensorSpec, shape: tuple[int, ...]) -> bool:
        whole = self._multiplier == 1 or (bool(shape) and shape[0] % self._multiplier == 0)
        return whole and tensor.accepts(shape)

    def _convert(self, item: Mapping[str, Any], tensor: TensorSpec) -> Array:
        if tensor.name not in item:
            raise self._explain_names(item)
        what = f"Input {tensor.name!r} of {self.graph.name!r}"
        try:
            array = to_numpy(item[tensor.name])
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"{what} is not an array: {error}. Pass a numpy array.") from None
        if array.dtype.hasobject and not tensor.dtype.hasobject:
            raise ArgumentError(
                f"{what} is a {type(item[tensor.name]).__name__} that holds no plain numbers. "
                f"Pass a numpy array, {tensor.dtype}{format_shape(tensor.shape)}."
            )
        if not self._fits(tensor, array.shape):
            raise ArgumentError(
                f"{what} has the shape {format_shape(array.shape)}, but the model takes "
                f"{format_shape(tensor.shape)}. {self._advise(tensor, array.shape)}"
            )
        own = tensor.quantization if tensor.dtype.kind in "iu" else None
        if own and array.dtype.kind == "f" and (array != np.rint(array)).any():
            raise ArgumentError(
                f"{what} holds real numbers, but the model takes quantized {tensor.dtype}. Pass "
                f"np.rint(x / {own.scale:.7g}) {-own.offset:+}, clipped to that type."
            )
        return np.asarray(cast_keeping_values(array, tensor.dtype, what), order="C")

    def _advise(self, tensor: TensorSpec, shape: tuple[int, ...]) -> str:
        any_batch = replace(tensor, shape=(None, *(tensor.shape or ())[1:]))
        if self._multiplier > 1 and any_batch.accepts(shape):
            return f"With batch_multiplier, dimension 0 is {self._multiplier} times the graph's."
        for batched, add_axis in ((shape, ""), ((1, *shape), "[None]")):
            if add_axis and tensor.accepts(batched):
                return "It lacks the batch axis: pass array[None]."
            for order, hint in _LAYOUT_HINTS.items():
                if len(batched) == 4 and tensor.accepts(tuple(batched[axis] for axis in order)):
                    return f"{hint}: pass array{add_axis}.transpose{order}."
        if tensor.shape and any_batch.accepts(shape):
            return "For a larger batch pass a list of arrays, batch_multiplier, or convert(batch=)."
        return "Resize the array, or convert the model for its shape."

    def _explain_names(self, item: Mapping[str, Any]) -> ArgumentError:
        unknown = [name for name in item if name not in self._names]
        missing = [name for name in self._names if name not in item]
        if unknown:
            return ArgumentError(
                f"Graph {self.graph.name!r} has no input {cite(unknown)}; it takes "
                f"{cite(self._names, 16)}. "
                + (suggest(unknown[0], missing) if missing else "Leave that out.")
            )
        return ArgumentError(
            f"Graph {self.graph.name!r} got no value for {cite(missing)}; it takes "
            f"{', '.join(map(str, self.tensors[:16]))}. Give every input."
        )
