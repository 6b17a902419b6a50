"""The place of one node in a graph, where its replacement is built."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qairt._core.chips import Chip
from qairt._core.tensors import Array, Quantization
from qairt._graph.builder import Builder, Input, Tensor
from qairt._graph.encodings import find_quantizer_after, get_dequantizer, get_quantizer
from qairt._graph.graphs import get_shape, read_encoding
from qairt._graph.inference import NoMatchError
from qairt._graph.rounding import insert_quantizers

# On a node: the names of the repairs that led to it.
ADDED_BY = "qairt.added_by"
FIX_THE_INPUT = "Fix the input that it follows from with `constant_inputs`."
# On a model: that its floats are about to be quantized, and the chip that it is repaired for.
TO_BE_QUANTIZED, CHIP = "qairt.to_be_quantized", "qairt.chip"


@dataclass(eq=False)
class Obstacle(Exception):
    """Why a node cannot be made to run rightly on the NPU, and what the user can do about it."""

    reason: str
    remedy: str = (
        "Compute it outside the model, or pass `allow_cpu_fallback=True` to run it on the CPU."
    )


def explain_unknown(parameter: ir.Value) -> Obstacle:
    return Obstacle(
        f"the NPU needs {parameter.name!r} when it compiles, but it is known only at run time",
        FIX_THE_INPUT,
    )


class Site(Builder):
    """A builder for the nodes that replace one node, with that node's inputs and attributes."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        super().__init__(model, node)
        self.node = node
        self.inputs = [None if value is None else Tensor(self, value) for value in node.inputs]
        self.outputs = [Tensor(self, value) for value in node.outputs]

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def quantized(self) -> bool:
        """Whether the NPU would run the node on integers, now or once the model is quantized."""
        has_quantizers = get_dequantizer(self.node.inputs[0]) and get_quantizer(
            self.node.outputs[0]
        )
        return bool(has_quantizers) or self.awaits_quantizing

    @property
    def awaits_quantizing(self) -> bool:
        """Whether calibration will give the new nodes encodings of their own."""
        return TO_BE_QUANTIZED in self.model.meta

    @property
    def chip(self) -> Chip | None:
        return self.model.meta.get(CHIP)

    @property
    def has_floats(self) -> bool:
        """Whether the chip can compute in floating point between two quantizers."""
        return self.chip is None or self.chip.fp16 is not False

    def require_result_encoding(self) -> Quantization:
        """Give the encoding of the result, or end the rule with no match if it has none."""
        found = read_encoding(find_quantizer_after(self.node.outputs[0]), "QuantizeLinear")
        if found is None:
            raise NoMatchError
        return found

    def require_encodings(self, bits: int | None = None) -> tuple[Quantization, Quantization]:
        """Give the encodings of the first input, which must have `bits` bits, and of the result."""
        assert self.inputs[0] is not None
        return self.inputs[0].require_encoding(bits), self.require_result_encoding()

    def was_added_by(self, repair: str) -> bool:
        """Whether a rule of that repair wrote the node, or one that the node stands for."""
        return repair in self.node.meta.get(ADDED_BY, ())

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def wants(self, output: int) -> bool:
        """Whether anything reads an optional output."""
        values = self.node.outputs[output : output + 1]
        return any(value.uses() or value.is_graph_output() for value in values)

    def known(self, tensor: Tensor) -> Array:
        """Give the contents of an input that the NPU needs when it compiles."""
        if (contents := tensor.constant) is None:
            raise explain_unknown(tensor.value)
        return contents

    def integers(self, tensor: Tensor) -> list[int]:
        return [int(number) for number in self.known(tensor).ravel()]

    def again(self, *inputs: Input, **changes: Any) -> Tensor:
        """Apply the node's operator to other inputs. An attribute changed to None is dropped."""
        return self.again_with_all_outputs(inputs, **changes)[0]

    def again_with_all_outputs(self, inputs: Sequence[Input], **changes: Any) -> list[Tensor]:
        node = self.node
        attributes = {**node.attributes, **changes}
        return self.add(node.op_type, inputs, attributes, len(node.outputs), node.domain)

    def copy(self, inputs: Iterable[ir.Value | None], **changes: Any) -> ir.Value:
        """Insert a twin of the node, which reads other values of the same types and shapes."""
        tensors = [Tensor(self, value) if value else None for value in inputs]
        twins = self.again_with_all_outputs(tensors, **changes)
        for twin, own in zip(twins, self.node.outputs, strict=True):
            twin.value.type, twin.value.shape = own.type, own.shape
        return twins[0].insert()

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

        self._round_new_tensors(replaced)
        self.commit()
        for new, old in replaced.items():
            new.name = old.name
            new.type = new.type or old.type
            if get_shape(new) is None and old.shape is not None:
                new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.model.graph.remove(self.node, safe=True)

    def _round_new_tensors(self, replaced: dict[ir.Value, ir.Value]) -> None:
        self.nodes = insert_quantizers(self.nodes, replaced)


def find_site(model: ir.Model, value: ir.Value) -> Site:
    """Find the site of the node that computes a value, such as the last node of a pattern."""
    node = value.producer()
    assert node is not None
    return Site(model, node)
