"""Writes a plan into a graph as QuantizeLinear and DequantizeLinear nodes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array
from qairt._graph.graphs import name_of, tidy
from qairt._quantization.biases import Bias
from qairt._quantization.graph_plan import GraphPlan
from qairt._quantization.plan import Choice

# Past it, ONNX Runtime runs only its own com.microsoft form of DequantizeLinear.
_LAST_OPSET_WITH_KERNELS = 27
_FLOAT = ir.TensorType(ir.DataType.FLOAT)


class _Parameters(NamedTuple):
    """The inputs that give a QuantizeLinear or a DequantizeLinear its encoding."""

    scale: ir.Value
    zero_point: ir.Value
    axis: int | None


def write_plan(model: ir.Model, plan: GraphPlan) -> ir.Model:
    """A quantized copy of `model`. Its weights are rounded one by one, when it is saved."""
    quantized = model.clone()
    _Writer(quantized.graph, plan).write()
    tidy(quantized)
    return quantized


class _Writer:
    """Rewrites one graph in a single sweep, which keeps its nodes in order."""

    def __init__(self, graph: ir.Graph, plan: GraphPlan) -> None:
        self._graph, self._plan = graph, plan
        is_standard = graph.opset_imports[""] <= _LAST_OPSET_WITH_KERNELS
        self._domain = "" if is_standard else "com.microsoft"
        graph.opset_imports.setdefault(self._domain, 1)
        self._taken = {*ir.convenience.create_value_mapping(graph), *map(name_of, graph)}
        self._source_names: dict[ir.Value, str] = {}
        """For each rounded activation, the name of the tensor that it stands for."""
        self._written: dict[tuple[ir.Value, Choice], ir.Value] = {}
        self._outputs = {value: index for index, value in enumerate(graph.outputs)}

    def write(self) -> None:
        nodes = list(self._graph)
        for value in self._graph.inputs:
            if value.name in self._plan.activations and nodes:
                self._graph.insert_before(nodes[0], self._round_activation(value))
        for node in nodes:
            self._encode_inputs(node)
            for value in node.outputs:
                if value.name in self._plan.activations:
                    self._graph.insert_after(node, self._round_activation(value))

    def _round_activation(self, value: ir.Value) -> list[ir.Node]:
        name = name_of(value)
        uses = [use for use in value.uses() if use.node.name not in self._plan.unrounded]
        pair = self._make_pair(value, name, self._plan.activations[name])
        rounded = pair[-1].outputs[0]
        self._source_names[rounded] = name
        for node, position in uses:
            node.replace_input_with(position, rounded)
        if value in self._outputs and not value.is_graph_input():
            value.name, rounded.name = self._claim(f"{name}_QuantizeLinear_Input"), name
            self._graph.outputs[self._outputs[value]] = rounded
        return pair

    def _encode_inputs(self, node: ir.Node) -> None:
        plan = self._plan
        for position, value in enumerate(node.inputs):
            use = name_of(node), position
            choice = plan.conversions.get(use) or plan.constants.get(use)
            if value is None:
                continue
            if use in plan.biases:
                dequantizer = self._make_bias(name_of(value), plan.biases[use])
                self._graph.insert_before(node, dequantizer)
                node.replace_input_with(position, dequantizer.outputs[0])
            elif choice is not None:
                if (value, choice) not in self._written:
                    added = (
                        self._make_pair(value, f"{self._source_names[value]}_convert", choice)
                        if use in plan.conversions
                        else [self._make_constant(value, choice)]
                    )
                    self._graph.insert_before(node, added)
                    self._written[value, choice] = added[-1].outputs[0]
                node.replace_input_with(position, self._written[value, choice])

    def _make_pair(self, value: ir.Value, name: str, choice: Choice) -> list[ir.Node]:
        parameters = self._add_parameters(name, choice)
        quantizer = self._make_node("QuantizeLinear", name, value, parameters)
        dequantizer = self._make_node("DequantizeLinear", name, quantizer.outputs[0], parameters)
        return [quantizer, dequantizer]

    def _make_constant(self, value: ir.Value, choice: Choice) -> ir.Node:
        name, tensor = name_of(value), value.const_value
        assert tensor is not None
        integers = functools.partial(_round_constant, tensor, choice)
        stored = ir.LazyTensor(integers, _stored_type(choice), ir.Shape(tensor.shape.numpy()))
        return self._make_node(
            "DequantizeLinear",
            name,
            self._add_initializer(f"{name}_quantized", stored),
            self._add_parameters(name, choice),
        )

    def _make_bias(self, name: str, bias: Bias) -> ir.Node:
        scale, axis = (bias.scale, 0) if bias.scale.size > 1 else (bias.scale.reshape(()), None)
        parameters = _Parameters(
            self._add_array(f"{name}_scale", scale),
            self._add_array(f"{name}_zero_point", np.zeros(scale.shape, np.int32)),
            axis,
        )
        stored = self._add_array(f"{name}_quantized", bias.count_steps())
        return self._make_node("DequantizeLinear", name, stored, parameters)

    def _add_parameters(self, name: str, choice: Choice) -> _Parameters:
        encoding, shape = choice.encoding, () if choice.axis is None else (-1,)
        zero_point = -encoding.offset - (2 ** (encoding.bits - 1) if choice.signed else 0)
        zero_point = zero_point.astype(_stored_type(choice).numpy())
        return _Parameters(
            self._add_array(f"{name}_scale", encoding.scale.reshape(shape)),
            self._add_array(f"{name}_zero_point", zero_point.reshape(shape)),
            choice.axis,
        )

    def _make_node(
        self, op_type: str, name: str, data: ir.Value, parameters: _Parameters
    ) -> ir.Node:
        result = ir.Value(
            name=self._claim(f"{name}_{op_type}_Output"),
            type=parameters.zero_point.type if op_type == "QuantizeLinear" else _FLOAT,
            shape=data.shape,
        )
        attributes: Sequence[ir.Attr] = ()
        if parameters.axis is not None:
            attributes = [ir.AttrInt64("axis", parameters.axis)]
        inputs = [data, parameters.scale, parameters.zero_point]
        own_name = self._claim(f"{name}_{op_type}")
        return ir.Node(self._domain, op_type, inputs, attributes, outputs=[result], name=own_name)

    def _add_array(self, name: str, array: Array) -> ir.Value:
        return self._add_initializer(name, ir.Tensor(array))

    def _add_initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self._claim(name)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.val(tensor.name, tensor.dtype, shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _claim(self, name: str) -> str:
        """`name`, or a numbered form of it if the graph has that already."""
        numbered = (f"{name}_{number}" for number in itertools.count(len(self._taken)))
        free = next(each for each in itertools.chain([name], numbered) if each not in self._taken)
        self._taken.add(free)
        return free


def _stored_type(choice: Choice) -> ir.DataType:
    return ir.DataType[f"{'' if choice.signed else 'U'}INT{choice.encoding.bits}"]


def _round_constant(tensor: ir.TensorProtocol, choice: Choice) -> ir.Tensor[Any]:
    steps = choice.encoding.steps(tensor.numpy(), choice.axis)
    if not choice.signed:
        steps -= int(choice.encoding.offset[0])
    dtype = _stored_type(choice)
    return ir.Tensor(steps.astype(dtype.numpy()), dtype)
