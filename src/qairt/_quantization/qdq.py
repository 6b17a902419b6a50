"""Writes a plan into a graph as QuantizeLinear and DequantizeLinear nodes."""

import itertools
from typing import Any

import onnx_ir as ir

from qairt._graph.graphs import MICROSOFT, get_name, tidy
from qairt._quantization.graph_plan import EncodingPlan
from qairt._quantization.plan import Choice

# Past it, ONNX Runtime runs only its own com.microsoft form of DequantizeLinear.
_LAST_OPSET_WITH_KERNELS = 27


def write_plan(model: ir.Model, plan: EncodingPlan) -> ir.Model:
    """Make a quantized copy of `model`. Its weights are rounded one by one, when it is saved."""
    quantized = model.clone()
    _Writer(quantized.graph, plan).write()
    tidy(quantized)
    return quantized


class _Writer:
    """Rewrites one graph in a single sweep, which keeps its nodes in order.

    It uses no `Builder`: users see these names, and inferring types that are known would be slow.
    """

    def __init__(self, graph: ir.Graph, plan: EncodingPlan) -> None:
        self._graph, self._plan = graph, plan
        is_standard = graph.opset_imports[""] <= _LAST_OPSET_WITH_KERNELS
        self._domain = "" if is_standard else MICROSOFT
        graph.opset_imports.setdefault(self._domain, 1)
        self._taken = {*ir.convenience.create_value_mapping(graph), *map(get_name, graph)}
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
        name = get_name(value)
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
            use = get_name(node), position
            choice = plan.conversions.get(use) or plan.constants.get(use)
            if value is None:
                continue
            if bias := plan.biases.get(use):
                dequantizer = self._make_constant(value, ir.Tensor(bias.steps), bias.choice)
                self._graph.insert_before(node, dequantizer)
                node.replace_input_with(position, dequantizer.outputs[0])
            elif choice is not None:
                if (value, choice) not in self._written:
                    added = (
                        self._make_pair(value, f"{self._source_names[value]}_convert", choice)
                        if use in plan.conversions
                        else [self._make_constant(value, _round_lazily(value, choice), choice)]
                    )
                    self._graph.insert_before(node, added)
                    self._written[value, choice] = added[-1].outputs[0]
                node.replace_input_with(position, self._written[value, choice])

    def _make_pair(self, value: ir.Value, name: str, choice: Choice) -> list[ir.Node]:
        parameters = self._add_parameters(name, choice)
        quantizer = self._make_node("QuantizeLinear", name, [value, *parameters], choice)
        stored = quantizer.outputs[0]
        return [quantizer, self._make_node("DequantizeLinear", name, [stored, *parameters], choice)]

    def _make_constant(self, value: ir.Value, stored: ir.TensorProtocol, choice: Choice) -> ir.Node:
        name = get_name(value)
        data = self._add_initializer(f"{name}_quantized", stored)
        inputs = [data, *self._add_parameters(name, choice)]
        return self._make_node("DequantizeLinear", name, inputs, choice)

    def _add_parameters(self, name: str, choice: Choice) -> list[ir.Value]:
        arrays = zip(("scale", "zero_point"), choice.make_parameters(), strict=True)
        return [self._add_initializer(f"{name}_{role}", ir.Tensor(a)) for role, a in arrays]

    def _make_node(
        self, op_type: str, name: str, inputs: list[ir.Value], choice: Choice
    ) -> ir.Node:
        dtype = choice.dtype if op_type == "QuantizeLinear" else ir.DataType.FLOAT
        result = ir.val(self._claim(f"{name}_{op_type}_Output"), dtype, inputs[0].shape)
        attributes = [] if choice.axis is None else [ir.AttrInt64("axis", choice.axis)]
        own_name = self._claim(f"{name}_{op_type}")
        return ir.Node(self._domain, op_type, inputs, attributes, outputs=[result], name=own_name)

    def _add_initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self._claim(name)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.val(tensor.name, tensor.dtype, shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _claim(self, name: str) -> str:
        """Take `name`, or a numbered form of it if the graph has that already."""
        numbered = (f"{name}_{number}" for number in itertools.count(len(self._taken)))
        free = next(each for each in itertools.chain([name], numbered) if each not in self._taken)
        self._taken.add(free)
        return free


def _round_lazily(constant: ir.Value, choice: Choice) -> ir.LazyTensor:
    """Give the integers of a constant, which are computed when the model is saved."""
    tensor = constant.const_value
    assert tensor is not None

    def compute() -> ir.Tensor[Any]:
        steps = choice.encoding.steps(tensor.numpy(), choice.axis)
        if not choice.signed:
            steps -= int(choice.encoding.offset[0])
        return ir.Tensor(steps.astype(choice.dtype.numpy()), choice.dtype)

    return ir.LazyTensor(compute, choice.dtype, ir.Shape(tensor.shape.numpy()))
