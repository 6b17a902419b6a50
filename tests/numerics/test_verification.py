"""Verification on the emulator: a wrong result warns and names its node, a right one is quiet."""

import numpy as np
import pytest

import qairt
from qairt._accuracy.verification import verify
from tests.numerics import cases
from tests.numerics.cases import X, case
from tests.numerics.stock import BOXES_AND_SCORES, stock_quantized
from tests.support.graphs import normal, on_cpu


def verdict_of(model, inputs, **options):
    with qairt.convert(model, **options) as converted:
        return converted(inputs, backend="HTP").run.verified


def failure_of(model, inputs, **options):
    with pytest.warns(qairt.AccuracyWarning) as caught:
        verdict = verdict_of(model, inputs, **options)
    assert verdict.status == "failed"
    assert verdict.reason in str(caught[0].message)
    return verdict.reason


def test_square_over_itself_at_400_names_the_mul():
    reason = failure_of(*cases.RANGES["square"])
    assert "Output 'y'" in reason
    assert "The first bad node is 'Mul_q' (Mul). It reaches 160000" in reason
    assert "`samples`" in reason


def test_harmless_saturation_is_not_blamed():
    model, inputs = case(
        "a = Mul(x, x) t = Tanh(a) b = Mul(t, x) c = Mul(b, x) y = Div(c, x)", 400 + X
    )
    assert "The first bad node is 'Mul_c'" in failure_of(model, inputs)


def test_the_bad_one_of_two_outputs_is_named():
    model, inputs = case(
        "good = Neg(x) a = Abs(x) bad = Div(x, a)", 30000 + X, outputs="float[] good, float[] bad"
    )
    reason = failure_of(model, inputs)
    assert reason.startswith("Output 'bad'")
    assert "'Div_bad' (Div). It divides by" in reason


def test_cancellation_fails_although_no_node_is_wrong():
    model, inputs = case(
        "a = Relu(x) b = Relu(z) y = Sub(a, b)", {"x": 2000 + X / 4, "z": np.full_like(X, 2000)}
    )
    assert "'Sub_y' (Sub), where small errors grow large" in failure_of(model, inputs)


def test_a_class_chosen_from_saturated_scores_fails():
    model, inputs = case(
        "q = Mul(x, x) y = ArgMax<axis=-1>(q)", 1000 + 100 * X, outputs="int64[] y"
    )
    assert "'Mul_q'" in failure_of(model, inputs)


TIED = np.array([[0, 1, 5, 5.0001], [5.0001, 5, 0, 1]], np.float32)
EXPLAINED = {
    "near tie": case("r = Relu(x) y = ArgMax<axis=1>(r)", TIED, outputs="int64[] y"),
    "near threshold": case("r = Relu(x) y = Greater(r, c)", TIED, outputs="bool[] y", c=5.00005),
    "true zero": case(
        "r = Abs(x) m = ReduceMean(r, a) d = Sub(r, m) y = ReduceMean(d, a)", X, a=[-1]
    ),
    "faint probability": case("y = Sigmoid(x)", X - 12),
}


@pytest.mark.parametrize("name", EXPLAINED)
def test_what_rounding_explains_is_quiet(name):
    with qairt.convert(EXPLAINED[name].model) as model:
        result = model(EXPLAINED[name].inputs, backend="HTP")
    assert not np.array_equal(result["y"], on_cpu(*EXPLAINED[name])["y"])
    assert result.run.verified.status == "passed"


def test_lost_scores_name_the_concat(tmp_path):
    reason = failure_of(stock_quantized(BOXES_AND_SCORES, tmp_path), BOXES_AND_SCORES.inputs)
    assert "The first bad node is 'Concat_joined' (Concat)" in reason


def test_an_unclamped_mask_in_a_quantized_model_fails(tmp_path):
    masked = cases.MASKS["bert"]
    assert "first bad node" in failure_of(stock_quantized(masked, tmp_path), masked.inputs)


LAYERS = case(
    "c = Conv(x, w) r = Relu(c) f = Flatten(r) s = MatMul(f, v) y = Softmax(s)",
    normal(4, 3, 8, 8),
    outputs="float[] y, float[] r, float[] s",
    w=normal(4, 3, 3, 3, seed=1),
    v=normal(144, 10, seed=2) / 20,
)


def test_ordinary_quantization_noise_is_quiet(tmp_path):
    calibration = qairt.CalibrationConfig(dataset=[LAYERS.inputs])
    unseen = {"x": normal(4, 3, 8, 8, seed=9)}
    assert verdict_of(LAYERS.model, unseen, calibration_config=calibration).status == "passed"
    assert verdict_of(stock_quantized(LAYERS, tmp_path), unseen).status == "passed"


def test_calibration_on_the_wrong_range_fails():
    calibration = qairt.CalibrationConfig(dataset=[{"x": 1000 * LAYERS.inputs["x"]}])
    reason = failure_of(*LAYERS, calibration_config=calibration)
    assert "The first bad node is 'Conv_c'" in reason or "'Relu_r'" in reason
    assert "Calibrate on data like this input" in reason


def test_a_good_result_costs_one_run_on_the_cpu():
    runs = []

    def evaluate(source, backend, debug):
        runs.append((backend, debug))
        return on_cpu(source.path, LAYERS.inputs)

    outputs = {name: y.astype(np.float16) for name, y in on_cpu(*LAYERS).items()}
    source = qairt.convert(LAYERS.model)._runner.model
    assert verify(source, LAYERS.inputs, outputs, evaluate).status == "passed"
    assert runs == [("CPU", False)]


def test_a_wrong_result_fails_even_if_its_layers_cannot_be_inspected():
    def evaluate(source, backend, debug):
        if backend == "accelerator":
            raise qairt.QairtError("Out of memory.")
        return on_cpu(source.path, LAYERS.inputs)

    outputs = {name: -y for name, y in on_cpu(*LAYERS).items()}
    verdict = verify(qairt.convert(LAYERS.model)._runner.model, LAYERS.inputs, outputs, evaluate)
    assert verdict.status == "failed"
    assert verdict.reason.endswith("Its layers could not be inspected: Out of memory.")
