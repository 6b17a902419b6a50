"""Writes tiny TFLite files, and runs and quantizes any with Google's own tools."""

import contextlib

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


class Graph:
    """A TFLite graph whose tensors are their numbers. LiteRT works out the results' shapes."""

    def __init__(self):
        self.file, self.body = schema.ModelT(), schema.SubGraphT()
        self.file.version, self.file.subgraphs = 3, [self.body]
        self.file.buffers, self.file.operatorCodes = [schema.BufferT()], []
        self.body.tensors, self.body.operators, self.body.inputs = [], [], []

    def tensor(self, dtype, shape=(), data=None, encoding=None, name=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name or f"t{len(self.body.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, str(dtype).upper())
        if data is not None:
            tensor.buffer = len(self.file.buffers)
            self.file.buffers.append(schema.BufferT())
            self.file.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        if encoding is not None:
            own = tensor.quantization = schema.QuantizationParametersT()
            own.scale, own.zeroPoint = (np.atleast_1d(each).tolist() for each in encoding)
        self.body.tensors.append(tensor)
        return len(self.body.tensors) - 1

    def input(self, *shape, dtype="float32", encoding=None):
        name = f"x{len(self.body.inputs) or ''}"
        self.body.inputs.append(self.tensor(dtype, shape, encoding=encoding, name=name))
        return self.body.inputs[-1]

    def constant(self, data, encoding=None):
        data = np.int32(data) if isinstance(data, list) else np.asarray(data)
        return self.tensor(data.dtype, data.shape, data, encoding)

    def __call__(self, operator, *inputs, options=None, gives="float32", encoding=None, **fields):
        """Add an operator. A list or an array among its inputs is a constant."""
        node, code = schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, operator) else operator
        code.version = 2 if operator == "BROADCAST_TO" else 1
        node.opcodeIndex = len(self.file.operatorCodes)
        self.file.operatorCodes.append(code)
        node.inputs = [x if type(x) is int else self.constant(x) for x in inputs]
        node.outputs = [self.tensor(dtype, encoding=encoding) for dtype in gives.split()]
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            node.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert fields.keys() <= vars(node.builtinOptions).keys()
            vars(node.builtinOptions).update(fields)
        self.body.operators.append(node)
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs

    def save(self, outputs, path):
        self.body.outputs = outputs if isinstance(outputs, list) else [outputs]
        return write(self.file, path)


def write(file, path):
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def open_interpreter(path, **options):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels, **options)
    interpreter.allocate_tensors()
    return interpreter


def on_litert(path, inputs):
    interpreter = open_interpreter(path)
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], inputs[details["name"]])
    interpreter.invoke()
    return {d["name"]: interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()}


def quantize(path, recipe_name, samples, destination):
    """Quantize a float file with a recipe of `ai-edge-quantizer`, such as "static_wi8_ai8"."""
    from ai_edge_quantizer import Quantizer, recipe

    file = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    for code in file.operatorCodes:
        # Old files have only the older field, which the quantizer does not read.
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    _widen_weights(file, path)
    _add_signature(file)
    quantizer = Quantizer(str(write(file, destination)), getattr(recipe, recipe_name)())
    ranges = quantizer.calibrate({"main": samples}) if quantizer.need_calibration else None
    with contextlib.redirect_stdout(None):
        destination.write_bytes(quantizer.quantize(ranges).quantized_model)
    return destination


def _widen_weights(file, path):
    """Store sparse and float16 weights as dense float32, which alone the quantizer takes."""
    body, kinds = file.subgraphs[0], schema.BuiltinOperator
    interpreter = open_interpreter(path, experimental_preserve_all_tensors=True)
    interpreter.invoke()
    for node in list(body.operators):
        if file.operatorCodes[node.opcodeIndex].builtinCode in (kinds.DENSIFY, kinds.DEQUANTIZE):
            stored, wide = body.tensors[node.inputs[0]], body.tensors[node.outputs[0]]
            # The quantizer reads every tensor, even one that is no longer used.
            file.buffers[stored.buffer].data = np.zeros(2, np.uint8)
            stored.shape, stored.sparsity, wide.buffer = [1], None, len(file.buffers)
            file.buffers.append(buffer := schema.BufferT())
            buffer.data = interpreter.get_tensor(node.outputs[0]).reshape(-1).view(np.uint8)
            body.operators.remove(node)


def _add_signature(file):
    body, signature = file.subgraphs[0], schema.SignatureDefT()
    signature.signatureKey, file.signatureDefs = "main", [signature]
    signature.inputs, signature.outputs = [], []
    for side, indices in ((signature.inputs, body.inputs), (signature.outputs, body.outputs)):
        for index in indices:
            side.append(entry := schema.TensorMapT())
            entry.name, entry.tensorIndex = body.tensors[index].name, index
