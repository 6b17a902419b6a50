"""Random quantized graphs give on the NPU what their integers give on the CPU."""

import numpy as np
import onnx
import pytest

from tests.differential.graphs import evaluate
from tests.differential.quantized import find_quantized_fault
from tests.differential.trial import Outcome, Trials
from tests.quantization.helpers import quantize
from tests.support.graphs import normal, parse


@pytest.fixture(scope="module")
def trials():
    with Trials() as running:
        yield running


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
@pytest.mark.parametrize("seed", range(36))
def test_a_random_graph_is_right(trials, seed, precision):
    assert trials.run_seed(seed, precision) == Outcome("right")


@pytest.mark.parametrize(("steps", "is_excused"), [(1, True), (3, False)])
def test_the_oracle_excuses_one_step_and_not_three(tmp_path, steps, is_excused):
    source, inputs = parse("g (float[256] x) => (float[256] y) { y = Neg(x) }"), {"x": normal(256)}
    model = quantize(source, [inputs])
    quantized = onnx.load(model.save(tmp_path / "quantized.onnx"))
    error = np.float32(steps * model.quantization_report["tensors"]["y"]["scale"])
    result = {"y": evaluate(quantized, inputs)["y"] + error}
    assert (find_quantized_fault(source, quantized, inputs, result) is None) == is_excused
