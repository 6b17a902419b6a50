"""Walks the graph of a TFLite file, and writes it as ONNX."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

from qairt._core.errors import UnsupportedError, cite
from qairt._core.node_tracing import ADAPTERS
from qairt._frontends.tflite import arithmetic, layers, movement  # noqa: F401 - they fill the table.
from qairt._frontends.tflite.calls import TRANSLATIONS, Call
from qairt._frontends.tflite.operands import Operand, UnknownFormError, read_operand, require_size
from qairt._graph.builder import Tensor
from qairt._graph.graphs import get_constant, get_op, tidy
from qairt._graph.rounding import add_quantizer, insert_quantizers

# In opset 21, ONNX Runtime fails to move a Transpose past signed quantizers.
_OPSET = 20
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_COMPOSITE = "STABLEHLO_COMPOSITE"
_ON_WEIGHTS = ("DENSIFY", "DEQUANTIZE")
_ON_COMPLEX = ("COMPLEX_ABS", "IMAG", "REAL", "RESHAPE", "SQUEEZE")
_REMEDY = "Export the model without it, or convert the original model to ONNX."


def list_indices(indices: Any) -> list[int]:
    return [] if indices is None else [int(index) for index in indices]


def _to_text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


class Translator:
    """The translation of one file's main graph."""

    def __init__(self, data: bytes, origin: str) -> None:
        self._data, self._origin = data, origin
        self.file = schema.ModelT.InitFromPackedBuf(data)
        graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="main")
        self._model = ir.Model(graph, ir_version=10, producer_name="open-qairt")
        self._taken: set[str] = set()

    def translate(self, shapes: Mapping[str, Sequence[int]], batch: int | None) -> ir.Model:
        """Give the graph for inputs of the file's own shapes, or else of these."""
        if len(signatures := self.file.signatureDefs or ()) > 1:
            keys = (_to_text(each.signatureKey) for each in signatures)
            raise UnsupportedError(
                f"{self._origin} has the signatures {cite(keys)}, and a model is one graph. "
                "Export a file for each."
            )
        main, graph = self.file.subgraphs[0], self._model.graph
        if unknown := collections.Counter(self._list_unknown(main, ())):
            found = ", ".join(f"{name} ({count})" for name, count in unknown.items())
            raise UnsupportedError(
                f"{self._origin} has operators that are not translated: {found}. {_REMEDY}"
            )
        inputs, outputs = list_indices(main.inputs), list_indices(main.outputs)
        names = {index: self._name(main, index, "") for index in dict.fromkeys(inputs + outputs)}
        operands: dict[int, Operand] = {}
        try:
            for index in inputs:
                operands[index] = read_operand(main.tensors[index], names[index], None)
                shape = list(shapes.get(names[index], list_indices(main.tensors[index].shape)))
                self._add_input(operands[index], [batch, *shape[1:]] if batch and shape else shape)
        except UnknownFormError as error:
            raise UnsupportedError(f"{self._origin} takes {error}. {_REMEDY}") from None
        self._add_operators(main, operands, names, "")
        for index in dict.fromkeys(outputs):
            graph.outputs.append(self._add_output(self._find(main, operands, index, names, "")))
            graph.outputs[-1].name = names[index] + "_output" * (index in inputs)
        tidy(self._model)
        return self._model

    def _name_operator(self, operator: Any) -> str:
        code = self.file.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        if number == schema.BuiltinOperator.CUSTOM:
            return f"the custom {_to_text(code.customCode)!r}"
        return str(_OPERATORS.get(number, f"number {number}"))

    def _list_unknown(self, body: Any, callers: tuple[int, ...]) -> Iterator[str]:
        for operator in body.operators or ():
            if (name := self._name_operator(operator)) == _COMPOSITE:
                if (inner := operator.builtinOptions2.decompositionSubgraphIndex) in callers:
                    raise ValueError("a composite operator contains itself")
                yield from self._list_unknown(self.file.subgraphs[inner], (*callers, inner))
            elif name not in TRANSLATIONS and name not in _ON_WEIGHTS:
                yield name

    def _name(self, body: Any, index: int, prefix: str) -> str:
        name = prefix + (_to_text(body.tensors[index].name) or f"tensor_{index}")
        while name in self._taken:
            name += f"_{index}"
        self._taken.add(name)
        return name

    def _find(
        self,
        body: Any,
        operands: dict[int, Operand],
        index: int,
        names: Mapping[int, str],
        prefix: str,
    ) -> Operand:
        if index not in operands:
            tensor = body.tensors[index]
            buffer = self.file.buffers[tensor.buffer]
            contents = None if buffer.data is None or not len(buffer.data) else buffer.data
            # A large model keeps its weights behind the flatbuffer.
            if buffer.offset > 1:
                contents = np.frombuffer(self._data, np.uint8, buffer.size, buffer.offset)
            elif 0 in list_indices(tensor.shape):
                contents = np.zeros(0, np.uint8)
            name = names.get(index) or self._name(body, index, prefix)
            operands[index] = read_operand(tensor, name, contents)
        return operands[index]

    def _add_input(self, operand: Operand, shape: Sequence[int]) -> None:
        require_size(operand.name, shape)
        value = ir.val(operand.name, ir.DataType.from_numpy(operand.dtype), shape)
        self._model.graph.inputs.append(value)
        x, encoding = Tensor(Call(self._model, [], [operand]), value), operand.encoding
        real = add_quantizer("DequantizeLinear", x, encoding) if encoding else x
        operand.forms[False] = real.insert()

    def _add_output(self, operand: Operand) -> ir.Value:
        call = Call(self._model, [operand], [operand])
        y = call[0].operands[0] if operand.scales is not None else call[0]
        if y.value.producer() is None or y.value.is_graph_output():
            y = call("Identity", y)
        return y.insert()

    def _add_operators(
        self, body: Any, operands: dict[int, Operand], names: Mapping[int, str], prefix: str
    ) -> None:
        for operator in body.operators or ():
            kind, given = self._name_operator(operator), list_indices(operator.outputs)
            try:
                inputs = [
                    None if index < 0 else self._find(body, operands, index, names, prefix)
                    for index in list_indices(operator.inputs)
                ]
                if kind in _ON_WEIGHTS and inputs[0] and inputs[0].stored is not None:
                    operands[given[0]] = inputs[0]
                    continue
                if kind == "DENSIFY":
                    raise UnknownFormError("a computed input")
                outputs = [self._find(body, operands, index, names, prefix) for index in given]
                if kind == _COMPOSITE:
                    results = self._inline(operator.builtinOptions2, inputs, outputs[0].name)
                    operands |= zip(given, results, strict=True)
                else:
                    self._add_call(
                        kind, inputs, outputs, operator.builtinOptions, given[0] in names
                    )
            except UnknownFormError as error:
                name = _to_text(body.tensors[given[0]].name)
                raise UnsupportedError(
                    f"The {kind} {name!r} of {self._origin} has {error}, which is not translated. "
                    f"{_REMEDY}"
                ) from None

    def _inline(self, options: Any, inputs: Sequence[Operand | None], name: str) -> list[Operand]:
        body = self.file.subgraphs[options.decompositionSubgraphIndex]
        pairs = zip(list_indices(body.inputs), inputs, strict=True)
        operands = {index: operand for index, operand in pairs if operand}
        self._add_operators(body, operands, {}, f"{name}/")
        return [operands[index] for index in list_indices(body.outputs)]

    def _add_call(
        self,
        kind: str,
        inputs: Sequence[Operand | None],
        outputs: Sequence[Operand],
        options: Any,
        is_output: bool,
    ) -> None:
        if kind not in _ON_COMPLEX and any(each and each.dtype.kind == "c" for each in inputs):
            raise UnknownFormError("a complex input")
        layout, translate = TRANSLATIONS[kind]
        call = Call(self._model, inputs, outputs, options, layout)
        given = translate(call)
        results = [given] if isinstance(given, Tensor) else given
        # The node that computes is known by the name of its result, as in TFLite's own tools.
        computing = [node for node in call.nodes if get_op(node) not in ADAPTERS]
        moving = [node for node in call.nodes if ADAPTERS.get(get_op(node)) != "quantization"]
        for node in computing[:1] or moving[-1:]:
            node.name = outputs[0].name
        for index, (operand, y) in enumerate(zip(outputs, results, strict=True)):
            require_size(operand.name, y.shape)
            if (known := get_constant(y.value)) is not None and not call.channels_first:
                operand.stored, operand.scales = known, None
                continue
            if y.value.producer() in moving and not is_output:
                y.value.name = operand.name + "/nchw" * call.channels_first
            operand.forms[call.channels_first] = call.round(y, index).value
            if known is not None:
                y.insert()
        call.nodes = insert_quantizers(call.nodes, {})
        call.commit()
