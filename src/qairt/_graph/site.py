"""The place of one node in a graph, where its replacement is built."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from qairt._core.tensors import Array
from qairt._graph.encodings import dequantizer_of, quantizer_of, requantized
from qairt._graph.graphs import MICROSOFT, constant_of, fixed_shape_of, operator_of
from qairt._graph.tensor import OpenShapeError, Operand, Tensor

# Shape inference reads axes and sizes, never weights.
_LARGEST_PARAMETER = 64
_SHAPED_LIKE_INPUT = frozenset(
    {"DequantizeLinear", "Gelu", "LayerNormalization", "QuantizeLinear"}
    | {"SimplifiedLayerNormalization", f"{MICROSOFT}:MatMulNBits", f"{MICROSOFT}:QuickGelu"}
)


class UnrepairableError(Exception):
    """The node cannot be made to run rightly on the NPU."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


class Site:
    """Calling it adds a node. The graph changes only at `replace`."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self.model = model
        self.node = node
        self.opset = model.opset_imports.get("", 1)
        self.inputs = [None if value is None else Tensor(self, value) for value in node.inputs]
        self.outputs = [Tensor(self, value) for value in node.outputs]
        self.nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._numbers = itertools.count()

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def quantized(self) -> bool:
        """Whether the NPU would run the node on integers."""
        return bool(dequantizer_of(self.node.inputs[0]) and quantizer_of(self.node.outputs[0]))

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def wants(self, output: int) -> bool:
        """Whether anything reads an optional output."""
        values = self.node.outputs[output : output + 1]
        return any(value.uses() or value.is_graph_output() for value in values)

    def known(self, tensor: Tensor) -> Array:
        """The contents of an input that the NPU needs when it compiles."""
        if (contents := tensor.constant) is None:
            raise UnrepairableError(
                f"the NPU needs {tensor.value.name!r} when it compiles, but it is known only "
                "at run time",
                "Fix the input that it follows from with `constant_inputs`.",
            )
        return contents

    def integers(self, tensor: Tensor) -> list[int]:
        return [int(number) for number in self.known(tensor).ravel()]

    def constant(self, contents: Array | float, dtype: DTypeLike | None = None) -> Tensor:
        name = self._new_name("constant")
        tensor = ir.Tensor(np.asarray(contents, dtype, order="C"), name=name)
        value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
        self._constants.append(value)
        return Tensor(self, value)

    def __call__(self, op_type: str, *inputs: Tensor | list[int] | None, **fields: Any) -> Tensor:
        """Add a standard operator. Lists are int64 constants; `fields` are its attributes."""
        return self.add(op_type, inputs, fields)[0]

    def add(
        self,
        op_type: str,
        inputs: Sequence[Tensor | list[int] | None],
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
        name = self._new_name(op_type)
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

    def again(self, *inputs: Tensor | list[int] | None, **changes: Any) -> Tensor:
        """The node's own operator on other inputs. An attribute changed to None is dropped."""
        return self.again_with_all_outputs(inputs, **changes)[0]

    def again_with_all_outputs(
        self, inputs: Sequence[Tensor | list[int] | None], **changes: Any
    ) -> list[Tensor]:
        node = self.node
        attributes = {**node.attributes, **changes}
        return self.add(node.op_type, inputs, attributes, len(node.outputs), node.domain)

    def where(self, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
        peer = next(side for side in (chosen, otherwise) if isinstance(side, Tensor))
        return self("Where", condition, peer.like(chosen), peer.like(otherwise))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=axis % parts[0].rank)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([part.unsqueeze(axis) for part in parts], axis)

    def gelu(self, x: Tensor) -> Tensor:
        return self.add("Gelu", [x], {}, domain="" if self.opset >= 20 else MICROSOFT)[0]

    def replace(self, results: Sequence[Tensor | None]) -> None:
        """Put the new nodes in the node's place. Its outputs keep their names."""
        replaced: dict[ir.Value, ir.Value] = {}
        for old, result in zip(self.node.outputs, results, strict=False):
            if result is None or not (old.uses() or old.is_graph_output()):
                continue
            if result.value.producer() not in self.nodes or result.value in replaced:
                if not old.is_graph_output():
                    old.replace_all_uses_with(result.value)
                    continue
                result = self("Identity", result)
            replaced[result.value] = old

        graph, nodes = self.model.graph, requantized(self.nodes, replaced)
        for value in self._constants:
            if value.uses():
                graph.register_initializer(value)
        for node in nodes:
            if node.domain:
                graph.opset_imports.setdefault(node.domain, 1)
        for new, old in replaced.items():
            new.name = old.name
            new.type = new.type or old.type
            if fixed_shape_of(new) is None and old.shape is not None:
                new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_after(self.node, nodes)
        graph.remove(self.node, safe=True)

    def discard(self) -> None:
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        self.nodes.clear()

    def _new_name(self, kind: str) -> str:
        return f"{self.node.name}/{kind}_{next(self._numbers)}"


def schema_of(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    version = model.opset_imports.get(node.domain)
    if version is None or not onnx.defs.has(node.op_type, version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def type_proto_of(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None:
        if value.type is None:
            raise OpenShapeError(value.name)
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def infer_outputs(model: ir.Model, node: ir.Node) -> None:
    """Give one node's outputs the types and shapes that follow from its inputs."""
    schema = schema_of(model, node)
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    if any(value.type is None for value in inputs.values()):
        return
    if schema is None:
        _infer_without_schema(node)
        return
    parameters = {
        name: onnx.numpy_helper.from_array(contents)
        for name, value in inputs.items()
        if value.const_value is not None
        and value.const_value.size <= _LARGEST_PARAMETER
        and (contents := constant_of(value)) is not None
    }
    types = onnx.shape_inference.infer_node_outputs(
        schema,
        ir.serde.serialize_node(node),
        {name: type_proto_of(value) for name, value in inputs.items()},
        parameters,
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
    )
    for value in node.outputs:
        if (proto := types.get(value.name or "")) is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
            if fixed_shape_of(value) is None:
                value.shape = ir.serde.deserialize_type_proto_for_shape(proto)


def _infer_without_schema(node: ir.Node) -> None:
    """For ONNX Runtime's own operators that stay in the graph, since the NPU has them."""
    x, second, zero_point = (*node.inputs, None, None, None)[:3]
    if x is None or x.shape is None or operator_of(node) not in _SHAPED_LIKE_INPUT:
        return
    result = node.outputs[0]
    result.shape, typed_like = x.shape, x
    if node.op_type == "MatMulNBits":
        result.shape = ir.Shape([*x.shape[:-1], node.attributes.get_int("N")])
    elif node.op_type == "DequantizeLinear":
        typed_like = second or x
    elif node.op_type == "QuantizeLinear":
        result.type = zero_point.type if zero_point else ir.TensorType(ir.DataType.UINT8)
        return
    result.type = typed_like.type
