"""Small models, what ONNX Runtime's own tools make of them, and the check that they all get."""

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import qairt
from qairt._compiler.conversion import load_graph, specialize
from qairt._graph.evaluation import run_on_cpu
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

OLD_CHIP = qairt.CompileConfig(backend="HTP", soc_details="chipset:QCS6490")


def mlp(width=64, batch=4):
    return parse(
        f"mlp (float[{batch},{width}] x) => (float[{batch},{width}] y)"
        "{ a = MatMul(x, u)  b = Add(a, c)  r = Relu(b)  y = MatMul(r, v) }",
        u=normal(width, width, seed=1) / np.float32(width**0.5),
        v=normal(width, width, seed=2) / np.float32(width**0.5),
        c=normal(width, seed=3),
    )


def in_microsoft_domain(text, opset=21, **weights):
    model = parse(text, opset, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def quantize_dynamically(model, folder, **options):
    quantization.quantize_dynamic(model, folder / "dynamic.onnx", **options)
    return onnx.load(folder / "dynamic.onnx")


def quantize_to_operators(model, samples, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        unread = iter(samples)

        def get_next(self):
            return next(self.unread, None)

    form, path = quantization.QuantFormat.QOperator, folder / "operators.onnx"
    options = {"activation_type": quantization.QuantType.QUInt8} | options
    quantization.quantize_static(model, path, Reader(), quant_format=form, **options)
    return onnx.load(path)


def optimize(model, folder):
    """The model as a session saves it, with the fusions that suit any CPU."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "optimized.onnx")


def list_operators(model):
    return {node.op_type for node in model.graph.node}


def assert_close(expected, actual, least_db):
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype, name
        assert sqnr_db(wanted, actual[name]) >= least_db, name


def run_normalized(proto, inputs):
    """Run on the CPU the graph that conversion gives to the compiler."""
    source = qairt.convert(proto)._model
    shapes = {t.name: inputs[t.name].shape for t in source.spec.inputs if not t.is_fixed}
    constants = {name: inputs[name] for name in source.parameter_inputs}
    graph = load_graph(specialize(source, shapes, constants) if shapes or constants else source)
    assert {node.op_type for node in graph.graph if node.domain} <= {"Gelu"}
    return next(run_on_cpu(graph, [inputs]))


def assert_runs_on_npu(proto, inputs, least_db, expected=None):
    """Call it with default settings, compare with stock ONNX Runtime, and give its repairs."""
    with qairt.convert(proto) as model:
        result = model(inputs, backend="HTP")
        assert (result.run.verified.status, list(result.run.cpu_nodes)) == ("passed", [])
        assert_close(expected or on_cpu(proto, inputs), dict(result), least_db)
        return model._model.repairs
