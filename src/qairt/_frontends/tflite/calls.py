"""One operator of a TFLite file as it is translated, and the table of translations.

TFLite has the channels last, and ONNX's convolutions have them first. A tensor stays in the layout
in which it was computed, and most operators follow it, so only the ends of a model transpose.
"""

import enum
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema
from onnx.reference import ReferenceEvaluator

from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Array
from qairt._frontends.tflite.operands import Operand, UnknownFormError
from qairt._graph.builder import Builder, Tensor
from qairt._graph.graphs import get_constant, get_inputs, get_name
from qairt._graph.rounding import round_to

_TO_FIRST, _TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_KINDS = schema.ActivationFunctionType
_BOUNDS = {
    _KINDS.NONE: (-inf, inf),
    _KINDS.RELU: (0, inf),
    _KINDS.RELU6: (0, 6),
    _KINDS.RELU_N1_TO_1: (-1, 1),
}
_Item = TypeVar("_Item")


class Layout(enum.Enum):
    """Where a translation wants the channels of its inputs, and so has them in its results."""

    LAST = enum.auto()
    FIRST = enum.auto()
    EITHER = enum.auto()


class Call(Builder):
    """A builder for one operator. `call[0]` is its first input, in the call's layout."""

    def __init__(
        self,
        model: ir.Model,
        inputs: Sequence[Operand | None],
        outputs: Sequence[Operand],
        options: Any = None,
        layout: Layout = Layout.LAST,
    ) -> None:
        super().__init__(model, ir.val(outputs[0].name))
        self.inputs, self.outputs, self.options = inputs, outputs, options
        computed = [each for each in inputs if each and each.forms]
        ranks = (len(next(iter(each.forms.values())).shape or ()) for each in computed)
        follows = any(next(iter(each.forms)) for each in computed) and max(ranks) == len(_TO_FIRST)
        self.channels_first = layout is Layout.FIRST or (layout is Layout.EITHER and follows)

    def __getitem__(self, index: int) -> Tensor:
        operand, first = self._get_operand(index), self.channels_first
        if operand.stored is not None:
            return self.get_weights(index, _TO_FIRST if first else None)
        if first not in operand.forms:
            x = Tensor(self, operand.forms[not first])
            x = x.with_rank(4).transpose(*(_TO_FIRST if first else _TO_LAST))
            operand.forms[first] = _round(x, operand).value
        return Tensor(self, operand.forms[first])

    def _get_operand(self, index: int) -> Operand:
        operand = self.inputs[index]
        if operand is None or not (operand.forms or operand.stored is not None):
            raise ValueError(f"nothing gives {self.outputs[0].name!r} its input {index}")
        return operand

    def find(self, index: int) -> Tensor | None:
        """Give an optional input with its axes as they are stored."""
        return self.get_weights(index) if any(self.inputs[index : index + 1]) else None

    def get_weights(self, index: int, order: Sequence[int] | None = None) -> Tensor:
        """Give an input with its axes in another order. Stored integers stay integers."""
        operand = self._get_operand(index)
        if (stored := operand.stored) is None:
            first, self.channels_first = self.channels_first, False
            x, self.channels_first = self[index], first
            return x.transpose(*order) if order else x
        axis = operand.axis if stored.ndim > 1 else 0
        if order is not None and stored.ndim:
            added = len(order) - stored.ndim
            stored = stored.reshape((1,) * added + stored.shape).transpose(order)
            axis = list(order).index(axis + added)
        if operand.scales is None or operand.zero_points is None:
            return self.constant(stored)
        shape = () if operand.scales.size == 1 else (-1,)
        if stored.dtype == np.int64:
            # The bias of 16-bit activations, which ONNX and the NPU have in 32 bits.
            if np.abs(stored).max(initial=0) > np.iinfo(np.int32).max:
                return self.constant(stored * operand.scales.reshape(shape), np.float32)
            stored = stored.astype(np.int32)
        scales = self.constant(operand.scales.reshape(shape))
        zero_points = self.constant(operand.zero_points.reshape(shape), stored.dtype)
        arguments = (self.constant(stored), scales, zero_points)
        return self("DequantizeLinear", *arguments, axis=axis if shape else None)

    def read(self, index: int) -> Array:
        """Give an input that must be known now, such as a shape or a list of axes."""
        operand = self._get_operand(index)
        found = (
            operand.stored if operand.stored is not None else _evaluate(operand.forms.get(False))
        )
        if found is None:
            raise UnknownFormError(f"sizes or axes in {operand.name!r}, which depends on the data")
        return found

    def read_list(self, index: int) -> list[int]:
        return [int(number) for number in self.read(index).reshape(-1)]

    def map_axis(self, axis: int, rank: int) -> int:
        """Give the place of one of TFLite's axes in the call's layout."""
        return _TO_LAST[axis % rank] if self.channels_first else axis % rank

    def reorder(self, by_axis: Sequence[_Item]) -> list[_Item]:
        """Put a list with an entry for each of TFLite's axes into the call's layout."""
        return [by_axis[axis] for axis in _TO_FIRST] if self.channels_first else list(by_axis)

    def leave_channels_first(self, x: Tensor) -> Tensor:
        """Give a result in TFLite's layout, for a last step that changes its rank."""
        x = self.round(x)
        was_first, self.channels_first = self.channels_first, False
        return x.transpose(*_TO_LAST) if was_first else x

    def activate(self, x: Tensor) -> Tensor:
        """Apply the activation that the options fuse into the operator."""
        code = self.options.fusedActivationFunction if self.options else _KINDS.NONE
        if code == _KINDS.TANH:
            return self("Tanh", x)
        if code not in _BOUNDS:
            raise UnknownFormError(f"the fused activation number {code}")
        (low, high), encoding = _BOUNDS[code], self.outputs[0].encoding
        if encoding is not None:
            least, most = find_real_range(encoding)
            if low <= least + encoding.scale / 2 and most - encoding.scale / 2 <= high:
                return x
            # The NPU needs the layer's own result rounded. Clipping that gives the same integers.
            x = self.round(x)
        return x if code == _KINDS.NONE else self("Relu", x) if high == inf else x.clip(low, high)

    def round(self, x: Tensor, output: int = 0) -> Tensor:
        """Give a tensor the encoding of one of the results, if that has one."""
        return _round(x, self.outputs[output])


def _round(x: Tensor, operand: Operand) -> Tensor:
    encoding = operand.encoding
    return x if encoding is None or x.encoding == encoding else round_to(x, encoding)


def _evaluate(value: ir.Value | None) -> Array | None:
    """Compute a value that follows from constants alone."""
    if value is None or (node := value.producer()) is None:
        return get_constant(value)
    feed = {}
    for operand in get_inputs(node):
        if (known := _evaluate(operand)) is None:
            return None
        feed[get_name(operand)] = known
    results = ReferenceEvaluator(ir.serde.serialize_node(node)).run(None, feed)
    return np.asarray(list(results)[node.outputs.index(value)])


Translation = Callable[[Call], Tensor | Sequence[Tensor]]
TRANSLATIONS: dict[str, tuple[Layout, Translation]] = {}
"""By the names of TFLite's operators."""


def translates(
    operators: str, layout: Layout = Layout.LAST
) -> Callable[[Translation], Translation]:
    """Register a function for space-separated operators."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(operators.split(), (layout, function)))
        return function

    return register
