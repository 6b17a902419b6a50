"""Writes the nodes that stand in for a node of the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qairt._graph.graphs import name_of, tidy
from qairt._graph.passes import Pass, PassContext


def node_pass(name: str, rewrite: Callable[[ir.Node], str | None]) -> Pass:
    """A pass that offers each node to `rewrite`, which says what it did, if anything."""

    def apply(model: ir.Model, context: PassContext) -> None:
        before = len(context.applied)
        for node in list(model.graph):
            if node.domain == "" and (description := rewrite(node)):
                context.report(node, description)
        if len(context.applied) > before:
            tidy(model)

    return Pass(name, apply)


class Writer:
    """Adds nodes after `anchor`, named after it. By default they have the type of its output."""

    def __init__(self, anchor: ir.Node, dtype: ir.DataType | None = None) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self._graph, self._anchor, self._last = anchor.graph, anchor, anchor
        self._dtype = dtype or anchor.outputs[0].dtype or ir.DataType.FLOAT
        self._count = 0
        self.opset = self._graph.opset_imports[""]

    def _name(self, label: str) -> str:
        self._count += 1
        return f"{name_of(self._anchor)}/{label}{self._count}"

    def constant(self, contents: ArrayLike, dtype: ir.DataType | None = None) -> ir.Value:
        name = self._name("constant")
        while name in self._graph.initializers:
            name = self._name("constant")
        tensor = ir.tensor(np.asarray(contents, (dtype or self._dtype).numpy()), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        *inputs: ir.Value | float | None,
        shape: ir.Shape | Sequence[Any] | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """A new node's output. Its shape is the first input's, unless one is given."""
        values = [self.constant(x) if isinstance(x, int | float) else x for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, name=self._name(op_type))
        self._graph.insert_after(self._last, node)
        self._graph.opset_imports.setdefault(domain, 1)
        self._last, output = node, node.outputs[0]
        if shape is None and values[0] is not None:
            shape = values[0].shape
        output.name, output.dtype = f"{node.name}_output", self._dtype
        output.shape = None if shape is None else ir.Shape(shape)
        return output

    def times(self, value: ir.Value, factor: float) -> ir.Value:
        """`value * factor`, in as many steps as keep each constant a normal fp16 number."""
        if np.isclose(factor, 1, rtol=1e-6, atol=0):
            return value
        while factor and not 2.0**-14 <= abs(factor) <= 2.0**15:
            step = 2.0**12 if abs(factor) > 1 else 2.0**-12
            value, factor = self.add("Mul", value, step), factor / step
        return self.add("Mul", value, factor)

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        """A reduction, other than ReduceSum, that keeps the axes it reduces."""
        shape = [1 if axis in axes else size for axis, size in enumerate(value.shape or ())]
        if self.opset < 18:
            return self.add(op_type, value, shape=shape, axes=list(axes))
        return self.add(op_type, value, self.constant(axes, ir.DataType.INT64), shape=shape)

    def reshape(self, value: ir.Value, shape: Sequence[Any]) -> ir.Value:
        """At most one of the sizes may be open."""
        if list(value.shape or ()) == list(shape):
            return value
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        return self.add("Reshape", value, self.constant(sizes, ir.DataType.INT64), shape=shape)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        sizes = list(value.shape or ())
        return self.add("Transpose", value, shape=[sizes[axis] for axis in order], perm=list(order))


def replace(old: ir.Value, new: ir.Value) -> None:
    """Let `new`, which holds the same numbers, take the name and the uses of `old`."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, old.name = old.name, f"{old.name}/replaced"
    new.shape = old.shape if old.shape is not None else new.shape
