"""The one way to write nodes: a builder, and its tensors, which read like numpy's arrays."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from qairt._core.tensors import Array, Quantization
from qairt._graph import encodings
from qairt._graph.graphs import (
    MICROSOFT,
    get_constant,
    get_inputs,
    get_op,
    get_shape,
    read_encoding,
    replace_output,
)
from qairt._graph.inference import NoMatchError, infer_outputs

Operand: TypeAlias = "Tensor | Array | float"
Input: TypeAlias = "Tensor | list[int] | None"
"""A list stands for an int64 constant, and None for an input that is left out."""

_COUNTS = "qairt.name_counts"


class Builder:
    """Collects new nodes, which are named after an anchor. The graph changes only at `commit`."""

    def __init__(self, model: ir.Model, anchor: ir.Node | ir.Value) -> None:
        self.model, self._anchor = model, anchor
        self.opset = model.opset_imports.get("", 1)
        self.nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []

    def constant(self, contents: Array | float, dtype: DTypeLike | None = None) -> Tensor:
        name = self._make_name("constant")
        tensor = ir.Tensor(np.asarray(contents, dtype, order="C"), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self._constants.append(value)
        return Tensor(self, value)

    def __call__(self, op_type: str, *inputs: Input, **fields: Any) -> Tensor:
        """Add a standard operator with one output. `fields` are its attributes."""
        return self.add(op_type, inputs, fields)[0]

    def add(
        self,
        op_type: str,
        inputs: Sequence[Input],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
    ) -> list[Tensor]:
        tensors = [
            self.constant(np.array(item, np.int64)) if isinstance(item, list) else item
            for item in inputs
        ]
        while tensors and tensors[-1] is None:
            tensors.pop()
        name = self._make_name(op_type)
        node = ir.node(
            op_type,
            [tensor.value if tensor else None for tensor in tensors],
            {key: value for key, value in attributes.items() if value is not None},
            domain=domain,
            outputs=[ir.Value(name=f"{name}_output_{index}") for index in range(outputs)],
            name=name,
        )
        self.nodes.append(node)
        infer_outputs(self.model, node)
        return [Tensor(self, value) for value in node.outputs]

    def where(self, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
        peer = next(side for side in (chosen, otherwise) if isinstance(side, Tensor))
        return self("Where", condition, peer.like(chosen), peer.like(otherwise))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis % parts[0].rank)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([part.unsqueeze(axis) for part in parts], axis)

    def gelu(self, x: Tensor, approximate: str | None = None) -> Tensor:
        if self.opset >= 20:
            return self("Gelu", x, approximate=approximate)
        # The NPU has one kernel for both forms, which differ by less than 0.0005.
        return self.add("Gelu", [x], {}, domain=MICROSOFT)[0]

    def commit(self, result: ir.Value | None = None) -> None:
        """Put the nodes and their constants into the graph, after the anchor or else last."""
        graph, anchor = self.model.graph, self._anchor
        for value in self._constants:
            if value.uses() or value is result:
                graph.register_initializer(value)
        for node in self.nodes:
            graph.opset_imports.setdefault(node.domain, 1)
        before = anchor if isinstance(anchor, ir.Node) else anchor.producer()
        if before is not None:
            graph.insert_after(before, self.nodes)
        else:
            graph.extend(self.nodes)
        self.nodes, self._constants = [], []

    def discard(self) -> None:
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        self.nodes.clear()

    def _make_name(self, kind: str) -> str:
        # All builders at one anchor share a count, and a saved model may have used some of it.
        counts = self.model.meta.setdefault(_COUNTS, collections.defaultdict(itertools.count))
        names = (f"{self._anchor.name}/{kind}_{number}" for number in counts[self._anchor.name])
        return next(name for name in names if name not in self.model.graph.initializers)


class Tensor:
    """A value of the graph. An operation on it adds nodes, unless it is idle or constant."""

    __array_ufunc__ = None  # Makes `array * tensor` reach __rmul__.

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def insert(self) -> ir.Value:
        """Put what has been built into the graph, and return this tensor's value there."""
        self.builder.commit(self.value)
        return self.value

    def interpose(self, source: ir.Value) -> ir.Value:
        """Insert this tensor, which is built on `source`, and have all others read it instead."""
        for user, index in source.uses():
            if user not in self.builder.nodes:
                user.replace_input_with(index, self.value)
        self.insert()
        if not source.is_graph_input():
            replace_output(self.builder.model.graph, source, self.value)
        return self.value

    @property
    def shape(self) -> tuple[int, ...]:
        shape = get_shape(self.value)
        if shape is None:
            raise NoMatchError(self.value.name)
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.value.dtype is None:
            raise NoMatchError(self.value.name)
        return self.value.dtype.numpy()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def constant(self) -> Array | None:
        """The contents, if known now. Quantized weights are given as floats."""
        contents = get_constant(self.value)
        return encodings.dequantize(self.value) if contents is None else contents

    @property
    def op_type(self) -> str:
        """The operator that computes it, as `get_op` names it."""
        return get_op(self.value)

    @property
    def operands(self) -> list[Tensor]:
        """The inputs of the node that computes it."""
        return [Tensor(self.builder, value) for value in get_inputs(self.value)]

    @property
    def encoding(self) -> Quantization | None:
        """The encoding that it was dequantized from, if that has one scale and 8 or 16 bits."""
        found = read_encoding(self.value.producer(), "DequantizeLinear")
        return found if found and found.dtype.itemsize <= 2 and self.dtype == np.float32 else None

    def require_encoding(self, bits: int | None = None) -> Quantization:
        """Give its encoding, or end the rule with no match if it has none or one of other bits."""
        found = self.encoding
        if found is None or bits not in (None, encodings.count_bits(found)):
            raise NoMatchError
        return found

    def __add__(self, other: Operand) -> Tensor:
        return self if _is_all(other, 0) else self._combine("Add", np.add, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is_all(other, 0) else self._combine("Sub", np.subtract, other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is_all(other, 1) else self._combine("Mul", np.multiply, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.like(other)._combine("Sub", np.subtract, self)

    def __truediv__(self, other: Operand) -> Tensor:
        """Divide as ONNX's Div does: a quotient of integers is rounded towards zero."""
        if self.is_float and not isinstance(other, Tensor):
            return self * (1 / other)  # The NPU's Div gives 0 for divisors from 16384.
        return self.builder("Div", self, self.like(other))

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.like(other) / self

    def __neg__(self) -> Tensor:
        return 0 - self if self.is_integer else self.builder("Neg", self)

    def __abs__(self) -> Tensor:
        return self.builder("Abs", self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self._combine("MatMul", np.matmul, other)

    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return self._combine("Less", np.less, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return self._combine("Greater", np.greater, other)

    def __le__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return self._combine("LessOrEqual", np.less_equal, other)

    def __ge__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return self._combine("GreaterOrEqual", np.greater_equal, other)

    def __and__(self, other: Operand) -> Tensor:
        return self._combine("And", np.logical_and, other)

    def __or__(self, other: Operand) -> Tensor:
        return self._combine("Or", np.logical_or, other)

    def __invert__(self) -> Tensor:
        return self.builder("Not", self)

    def equals(self, other: Operand) -> Tensor:
        return self._combine("Equal", np.equal, other)

    def at_least(self, other: Operand) -> Tensor:
        return self._combine("Max", np.maximum, other)

    def at_most(self, other: Operand) -> Tensor:
        return self._combine("Min", np.minimum, other)

    def clip(self, low: float, high: float) -> Tensor:
        return self.builder("Clip", self, self.like(low), self.like(high))

    def like(self, other: Operand) -> Tensor:
        """Give a number or an array as a constant of this tensor's type."""
        return other if isinstance(other, Tensor) else self.builder.constant(other, self.dtype)

    def cast(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        if (contents := get_constant(self.value)) is not None:
            return self.builder.constant(contents.astype(dtype))
        return self.builder("Cast", self, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def reshape(self, *sizes: int) -> Tensor:
        shape = [self.size // -math.prod(sizes) if size == -1 else size for size in sizes]
        if tuple(shape) == self.shape:
            return self
        if self.op_type == "Reshape" and get_shape(self.operands[0].value) is not None:
            return self.operands[0].reshape(*shape)
        return self._fold(lambda a: a.reshape(shape)) or self.builder("Reshape", self, shape)

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def with_rank(self, rank: int) -> Tensor:
        """Add leading axes of size 1, as broadcasting does."""
        return self.reshape(*[1] * (rank - self.rank), *self.shape)

    def around(self, axis: int) -> Tensor:
        """Reshape to three axes: all before `axis`, itself, and all after it."""
        axis %= self.rank
        return self.reshape(math.prod(self.shape[:axis]), self.shape[axis], -1)

    def transpose(self, *order: int) -> Tensor:
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(*(self.shape[axis] for axis in order))
        return self.permute(order)

    def permute(self, order: Sequence[int]) -> Tensor:
        """Transpose a tensor whose sizes may be open."""
        if list(order) == sorted(order):
            return self
        turned = self._fold(lambda a: a.transpose(order))
        return turned or self.builder("Transpose", self, perm=order)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(*order)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        """Take the positions `range(start, stop, step)` along an axis."""
        positions = range(start, stop, step)
        if positions == range(self.shape[axis]):
            return self
        stop = stop if stop >= 0 else -self.shape[axis] - 1
        known = self._fold(lambda a: a.take(positions, axis))
        return known or self.builder("Slice", self, [start], [stop], [axis % self.rank], [step])

    def pick(self, axis: int, position: int) -> Tensor:
        """Take one position along an axis, without that axis."""
        axis %= self.rank
        part = self.slice(axis, position, position + 1)
        return part.reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def split(self, axis: int, parts: int) -> list[Tensor]:
        size = self.shape[axis] // parts
        return [self.slice(axis, part * size, (part + 1) * size) for part in range(parts)]

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, -1, -1)

    def take(self, positions: Tensor | ArrayLike, axis: int = 0) -> Tensor:
        if isinstance(positions, Tensor):
            return self.builder("Gather", self, positions, axis=axis % self.rank)
        known = np.asarray(positions, np.int32)
        if np.array_equal(known, np.arange(self.shape[axis])):
            return self
        taken = self._fold(lambda a: a.take(known, axis))
        return taken or self.take(self.builder.constant(known), axis)

    def expand(self, *shape: int) -> Tensor:
        if math.prod(shape) == self.size:
            return self.reshape(*shape)
        return self.builder("Expand", self.with_rank(len(shape)), list(shape))

    def pad(self, before: Sequence[int], after: Sequence[int], fill: float = 0) -> Tensor:
        """Pad the last `len(before)` axes."""
        if not any(before) and not any(after):
            return self
        rest = [0] * (self.rank - len(before))
        pads = [*rest, *before, *rest, *after]
        if (contents := self.constant) is not None:
            amounts = np.reshape(pads, (2, -1)).T
            if not fill and encodings.is_symmetric(self.value):
                return self._fold(lambda a: np.pad(a, amounts)) or self
            return self.builder.constant(np.pad(contents, amounts, constant_values=fill))
        return self.builder("Pad", self, pads, self.like(fill) if fill else None)

    def reduce(self, kind: str, axes: Iterable[int], keep: bool = True) -> Tensor:
        """Reduce some axes. `kind` is Sum, Mean, Max and so on."""
        chosen = sorted(axis % self.rank for axis in axes)
        if not chosen:
            return self
        if kind == "Sum" or self.builder.opset >= 18:
            return self.builder(f"Reduce{kind}", self, chosen, keepdims=int(keep))
        return self.builder(f"Reduce{kind}", self, axes=chosen, keepdims=int(keep))

    def _combine(self, op_type: str, function: np.ufunc, other: Operand) -> Tensor:
        other = self.like(other)
        left = get_constant(self.value)
        if left is not None and (right := get_constant(other.value)) is not None:
            return self.builder.constant(function(left, right))
        return self.builder(op_type, self, other)

    def _fold(self, move: Callable[[Array], Array]) -> Tensor | None:
        """Rearrange a constant now, and keep it quantized where its scales allow."""
        build, dequantizer = self.builder, encodings.get_dequantizer(self.value)
        if dequantizer is not None and encodings.has_one_scale(dequantizer):
            if (stored := get_constant(dequantizer.inputs[0])) is None:
                return None
            inputs = [build.constant(move(stored)), *self.operands[1:]]
            return build.add("DequantizeLinear", inputs, {}, domain=dequantizer.domain)[0]
        if dequantizer is not None and (moved := encodings.move_channels(dequantizer, move)):
            stored, scale, axis = moved
            inputs = list(map(build.constant, (stored, scale, np.zeros_like(scale, stored.dtype))))
            return build.add("DequantizeLinear", inputs, {"axis": axis}, 1, dequantizer.domain)[0]
        contents = self.constant
        return None if contents is None else self.builder.constant(move(contents))


def build_on(model: ir.Model, value: ir.Value, anchor: ir.Node | None = None) -> Tensor:
    """Give a value as the tensor of a new builder, which is anchored at the value by default."""
    return Tensor(Builder(model, anchor or value), value)


def _is_all(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number
