"""Judges a quantized graph on the NPU by the same integers on the CPU."""

import tempfile
from pathlib import Path

import numpy as np

import qairt
from tests.differential.graphs import evaluate

# An error is excused up to this many times that of the CPU's integers, or up to 30 dB.
_MARGIN = 4
_RMS_SHARE = 10 ** (-30 / 20)


def judge_quantized(model, inputs, precision):
    """What is wrong with the NPU's result, or None. The inputs are the calibration data too."""
    weight_bits, activation_bits = map(int, precision[1:].split("a"))
    config = qairt.CalibrationConfig(
        dataset=[inputs], weights_precision=weight_bits, act_precision=activation_bits
    )
    with qairt.convert(model, calibration_config=config) as converted:
        result = converted(inputs, backend="HTP", verify="off")
        with tempfile.TemporaryDirectory() as folder:
            integers = evaluate(converted.save(Path(folder, "quantized.onnx")), inputs)
    for name, expected in evaluate(model, inputs).items():
        actual = result[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (actual, expected))
            return f"{name!r} is {found}, not {wanted}."
        exact = expected.astype(np.float64)
        error, explained = _measure_rms(actual - exact), _measure_rms(integers[name] - exact)
        size = _measure_rms(exact)
        if not error <= max(_MARGIN * explained, _RMS_SHARE * size):
            return (
                f"{name!r} is off by {error:.3g} in {size:.3g}, "
                f"and the CPU's integers by {explained:.3g}."
            )
    return None


def _measure_rms(values):
    return np.sqrt(np.mean(values**2))
