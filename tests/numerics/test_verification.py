"""Verification on the emulator: a wrong result raises and names its node, a right one is quiet."""

import re

import numpy as np
import pytest

import qairt
from qairt._accuracy.reference import Runs
from qairt._runtime.loaded import LoadedGraph
from tests.numerics import cases
from tests.numerics.cases import X, case
from tests.numerics.stock import BOXES_AND_SCORES, stock_quantized
from tests.support.graphs import normal, on_cpu


def verdict_of(model, inputs, **options):
    with qairt.convert(model, **options) as converted:
        # A compiled model is not repaired.
        return qairt.compile(converted)(inputs).run.verified


def failure_of(model, inputs, **options):
    with pytest.raises(qairt.AccuracyError) as caught:
        verdict_of(model, inputs, **options)
    verdict = caught.value.result.run.verified
    assert verdict.status == "failed"
    assert verdict.reason in str(caught.value)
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
SCORED = normal(1, 64)
NEARLY_ORTHOGONAL = normal(64, 1, seed=1)
NEARLY_ORTHOGONAL -= SCORED.T * (SCORED @ NEARLY_ORTHOGONAL - 1e-3) / np.sum(SCORED**2)
EXPLAINED = {
    "near tie": case("r = Relu(x) y = ArgMax<axis=1>(r)", TIED, outputs="int64[] y"),
    "near threshold": case("r = Relu(x) y = Greater(r, c)", TIED, outputs="bool[] y", c=5.00005),
    "true zero": case(
        "r = Abs(x) m = ReduceMean(r, a) d = Sub(r, m) y = ReduceMean(d, a)", X, a=[-1]
    ),
    "faint probability": case("y = Sigmoid(x)", X - 12),
    "a score near zero": case("y = MatMul(x, w)", SCORED, w=NEARLY_ORTHOGONAL),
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


def test_a_good_result_costs_one_run_on_the_cpu(monkeypatch):
    backends, run = [], LoadedGraph.run

    def counted(graph, *given):
        backends.append(graph.record.backend)
        return run(graph, *given)

    monkeypatch.setattr(LoadedGraph, "run", counted)
    assert verdict_of(*LAYERS).status == "passed"
    assert backends == ["HTP", "CPU"]


def test_a_wrong_result_fails_even_if_its_layers_cannot_be_inspected(monkeypatch):
    def run_out_of_memory(*_, **__):
        raise qairt.QairtError("Out of memory.")

    monkeypatch.setattr(Runs, "run_layers", run_out_of_memory)
    reason = failure_of(*cases.RANGES["square"])
    assert reason.endswith("Its layers could not be inspected: Out of memory.")


def test_a_result_far_below_the_same_integers_on_the_cpu_fails(monkeypatch):
    model, inputs = case("y = MatMul(x, w)", normal(32, 8), w=normal(8, 8, seed=1))
    calibration, run = qairt.CalibrationConfig(dataset=[inputs]), LoadedGraph.run
    assert verdict_of(model, inputs, calibration_config=calibration).status == "passed"

    def with_noise(graph, *given):
        step = run(graph, *given)
        if graph.record.backend == "HTP" and not graph.options.debug:
            (y,) = step.inference.outputs
            y[:] = np.clip(y + np.rint(3 * normal(*y.shape)), 0, 255)
        return graph.make_step(step.inputs, step.inference)

    monkeypatch.setattr(LoadedGraph, "run", with_noise)
    reason = failure_of(model, inputs, calibration_config=calibration)
    assert re.search(r"SQNR 2\d\.\d dB, where the same integers give [34]\d", reason)


def test_a_lone_number_is_not_excused_by_a_wide_range_of_fine_steps(monkeypatch):
    model, inputs = case("y = Relu(x)", np.float32([1]))
    config = qairt.CalibrationConfig(dataset=[np.float32([1000])], act_precision=16)
    assert verdict_of(model, inputs, calibration_config=config).status == "passed"
    run = LoadedGraph.run

    def lose_the_result(graph, *given):
        step = run(graph, *given)
        if graph.record.backend == "HTP":
            step.inference.outputs[0][:] = 0
        return graph.make_step(step.inputs, step.inference)

    monkeypatch.setattr(LoadedGraph, "run", lose_the_result)
    assert "0 for 1" in failure_of(model, inputs, calibration_config=config)


def test_a_faint_output_is_quiet_unless_the_input_was_lost_in_its_range():
    model, _ = case("s = MatMul(x, w) y = Relu(s)", normal(1, 4), w=np.eye(4) + 0.001)
    faint = {"x": np.float32([[-2, 0.006, -1, -1]])}
    fitting, too_wide = (
        qairt.CalibrationConfig(dataset=[size * np.float32([[-3, 3, 1, 1]])]) for size in (1, 100)
    )
    assert verdict_of(model, faint, calibration_config=fitting).status == "passed"
    lost = {"x": np.float32([[1, 0.5, 0.2, 0.9]])}
    assert "Calibrate on data like" in failure_of(model, lost, calibration_config=too_wide)


def test_the_verdict_names_its_reference(tmp_path):
    calibration = qairt.CalibrationConfig(dataset=[LAYERS.inputs])
    assert verdict_of(*LAYERS, calibration_config=calibration).reason.endswith("float result")
    reason = verdict_of(stock_quantized(LAYERS, tmp_path), LAYERS.inputs).reason
    assert "the same quantized weights" in reason
    assert "float result" not in reason


def test_angles_that_fp16_cannot_hold_fail_by_name():
    frequencies = 1e-4 ** np.linspace(0, 1, 64)
    model, inputs = case("a = Mul(x, f) y = Sin(a)", np.float32([999]), f=frequencies)
    config = qairt.CompileConfig(backend="HTP", repairs=False)
    with pytest.raises(qairt.AccuracyError, match=r"'Sin_y' \(Sin\).*Its angles reach 999"):
        qairt.compile(qairt.convert(model), config=config)(inputs)
