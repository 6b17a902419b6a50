"""Judges a quantized graph on the NPU by the same integers on the CPU."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import qairt
from tests.differential.graphs import evaluate, open_session

# An error is excused up to this many times that of the CPU's integers, or up to 30 dB.
_MARGIN = 2
_RMS_SHARE = 10 ** (-30 / 20)
# The NPU may be a step off in any tensor, which a Reciprocal or a comparison then magnifies. So the
# CPU also runs with noise of up to this many steps before each rounding.
_NOISE_STEPS = 0.75
_NOISY_RUNS = 16


def judge_quantized(model, inputs, precision):
    """What is wrong with the NPU's result, or None. The inputs are the calibration data too."""
    weight_bits, activation_bits = map(int, precision[1:].split("a"))
    config = qairt.CalibrationConfig(
        dataset=[inputs], weights_precision=weight_bits, act_precision=activation_bits
    )
    with qairt.convert(model, calibration_config=config) as converted:
        result = converted(inputs, backend="HTP", verify="off")
        with tempfile.TemporaryDirectory() as folder:
            quantized = onnx.load(converted.save(Path(folder, "quantized.onnx")))
    return find_quantized_fault(model, quantized, inputs, result)


def find_quantized_fault(model, quantized, inputs, result):
    """How `result` is further from the float model's than the rounding explains, or None."""
    runs = [evaluate(quantized, inputs), *_run_noisy(quantized, inputs)]
    for name, expected in evaluate(model, inputs).items():
        actual = result[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (actual, expected))
            return f"{name!r} is {found}, not {wanted}."
        exact = expected.astype(np.float64)
        error, size = _measure_rms(actual - exact), _measure_rms(exact)
        explained = max(_measure_rms(run[name] - exact) for run in runs)
        if not error <= max(_MARGIN * explained, _RMS_SHARE * size):
            return (
                f"{name!r} is off by {error:.3g} in {size:.3g}, "
                f"and the CPU's integers by {explained:.3g}."
            )
    return None


def _run_noisy(quantized, inputs):
    """The outputs of each run in which noise is added to whatever is quantized."""
    noisy = onnx.ModelProto.FromString(quantized.SerializeToString())
    nodes = []
    for node in noisy.graph.node:
        if node.op_type == "QuantizeLinear":
            steps, noise, total = (f"{node.output[0]}/{part}" for part in range(3))
            settings = {"low": -_NOISE_STEPS, "high": _NOISE_STEPS, "seed": float(len(nodes))}
            nodes += [
                onnx.helper.make_node("RandomUniformLike", node.input[:1], [steps], **settings),
                onnx.helper.make_node("Mul", [steps, node.input[1]], [noise]),
                onnx.helper.make_node("Add", [node.input[0], noise], [total]),
            ]
            node.input[0] = total
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del noisy.graph.node[:]
    noisy.graph.node.extend(nodes)
    session, names = open_session(noisy), [output.name for output in noisy.graph.output]
    return [dict(zip(names, session.run(None, inputs), strict=True)) for _ in range(_NOISY_RUNS)]


def _measure_rms(values):
    return np.sqrt(np.mean(values**2))
