"""One-line models for the operator tests, and the repaired form of them."""

import re

import numpy as np
import onnx
import onnx_ir as ir

from qairt._compiler.legalize.registry import repair
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.passes import PassContext
from qairt._graph.simplify import simplify
from tests.support.graphs import on_cpu, parse

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def floats(*values):
    return np.array(values, np.float32)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def _declared(arrays):
    return ", ".join(
        f"{_TYPE_NAMES.get(a.dtype.name, a.dtype.name)}{list(a.shape) if a.ndim else ''} {name}"
        for name, a in arrays.items()
    )


def model_of(body, inputs, outputs="y", opset=21, **weights):
    """A model whose inputs, and outputs, are declared as the CPU finds them for `inputs`."""

    weights = {name: array for name, array in weights.items() if re.search(rf"\b{name}\b", body)}

    def build(declared_outputs):
        model = parse(
            f"g ({_declared(inputs)}) => ({declared_outputs}) {{ {body} }}", opset, **weights
        )
        if "com.microsoft" in body:
            model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return model

    return build(_declared(on_cpu(build(outputs), inputs)))


def repaired(proto, names=None):
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    simplify(model)
    context = PassContext()
    repair(model, context, names)
    return model, context


def evaluate(model, inputs, like):
    """Runs a repaired graph on the CPU, casting and reshaping at its boundary as the host does."""
    fitted = {
        value.name: inputs[value.name].astype(value.dtype.numpy()).reshape(value.shape.numpy())
        for value in model.graph.inputs
    }
    (outputs,) = run_on_cpu(model, [fitted])
    return {name: outputs[name].astype(a.dtype).reshape(a.shape) for name, a in like.items()}


def assert_agrees(actual, expected, tolerance):
    """Integers exactly; floats to within a share of the largest magnitude."""
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            scale = max(np.abs(wanted).max(), 1e-3)
            np.testing.assert_allclose(found, wanted, 0, tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=name)
