"""Each way of calling a model gives a right result or an AccuracyError."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import qairt
from tests.accuracy.models import SQUARE, full, pixels, quantize_conv
from tests.numerics.cases import case
from tests.support.graphs import parse
from tests.support.processes import run_python


@pytest.fixture
def model():
    with qairt.convert(SQUARE) as converted:
        yield converted


@pytest.fixture
def compiled(model):
    with qairt.compile(model) as result:
        yield result


def test_a_later_call_that_is_wrong_raises_with_its_outputs(compiled):
    assert compiled(full(2)).run.verified.status == "passed"
    with pytest.raises(qairt.AccuracyError, match="'Mul_q'.*160000.*`samples`") as caught:
        compiled(full(400))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, qairt.QairtError)
    assert_allclose(error.result["y"], 327.25, rtol=1e-3)
    assert (error.result.run.verified.status, error.index) == ("failed", None)
    assert compiled(full(3)).run.verified.status == "passed"


def test_a_model_is_repaired_for_each_size_that_it_meets(model):
    reasons = []
    for value in (2, 400, 400, 2, 30000, 1e-4, 400):
        result = model(full(value), backend="HTP")
        assert_allclose(result["y"], value, rtol=0.01)
        assert result.run.verified.status == "passed"
        reasons.append(result.run.verified.reason)
    assert ["rescaling" in reason for reason in reasons[:4]] == [False, True, False, False]


def test_a_repair_is_remembered_by_a_later_process(model, tmp_path):
    onnx.save(SQUARE, tmp_path / "square.onnx")
    qairt.convert(tmp_path / "square.onnx")(full(400), backend="HTP")
    script = """
        import sys
        x = np.full((1, 8), 400)
        print(round(qairt.convert(sys.argv[1])(x, backend="HTP", verify="off")["y"].max()))
    """
    assert run_python(script, tmp_path / "square.onnx").stdout == "400\n"


def test_a_model_with_open_shapes_is_repaired_too():
    model = qairt.convert(
        parse("g (float[N,8] x) => (float[N,8] y) { q = Mul(x, x) y = Div(q, x) }")
    )
    results = list(model.map([full(2), full(400, (2, 8)), full(400, (2, 8))], backend="HTP"))
    assert_allclose(results[2]["y"], 400, rtol=0.01)
    assert ["rescaling" in each.run.verified.reason for each in results] == [False, True, False]


def test_what_no_rescaling_repairs_raises():
    model, inputs = case("y = Add(x, x)", full(1e6))
    with pytest.raises(qairt.AccuracyError, match="'Add_y'.*other units"):
        qairt.convert(model)(inputs, backend="HTP")


@pytest.mark.parametrize("how", [{}, {"streams": 2}, {"synchronous": False}, "executor"])
def test_map_delivers_what_came_before_the_bad_item(compiled, how):
    delivered = []
    with ThreadPoolExecutor(2) as executor:
        fields = {"executor": executor} if how == "executor" else how
        with pytest.raises(qairt.AccuracyError) as caught:
            delivered.extend(compiled.map([full(v) for v in (2, 3, 400, 4)], **fields))
    assert [round(result["y"].max()) for result in delivered] == [2, 3]
    assert {result.run.verified.status for result in delivered} == {"passed"}
    assert caught.value.index == 2
    assert "item 2 of the inputs" in str(caught.value)


def test_a_list_keeps_its_earlier_results_in_the_error(compiled):
    with pytest.raises(qairt.AccuracyError) as caught:
        compiled([full(2), full(400), full(3)])
    assert caught.value.index == 1
    assert [round(y.max()) for y in caught.value.result["y"]] == [2, 327]


def test_every_part_of_a_multiplied_batch_is_verified(compiled):
    with pytest.raises(qairt.AccuracyError, match="'Mul_q'"):
        compiled(np.concatenate([full(2), full(400)]), batch_multiplier=2)


def test_state_is_fed_back_from_the_repaired_result():
    model = parse(
        "g (float[1,8] x, float[1,8] s) => (float[1,8] y) "
        "{ t = Add(x, s) q = Mul(t, t) y = Div(q, t) }"
    )
    results = qairt.convert(model).map([full(200)] * 3, state={"y": "s"}, backend="HTP")
    assert_allclose([result["y"].max() for result in results], [200, 400, 600], rtol=0.01)


@pytest.mark.parametrize(
    ("verify", "statuses"),
    [
        ("auto", ["passed", "passed"]),
        ("always", ["passed", "passed"]),
        ("first", ["passed", "skipped"]),
        ("off", ["skipped", "skipped"]),
    ],
)
def test_a_verdict_speaks_of_its_own_call(compiled, verified, verify, statuses):
    assert [compiled(full(v), verify=verify).run.verified.status for v in (2, 3)] == statuses
    assert len(verified) == statuses.count("passed")


def test_a_list_has_passed_only_if_each_item_has(compiled):
    assert compiled([full(2), full(3)]).run.verified.status == "passed"
    assert compiled([full(2), full(3)], verify="first").run.verified.status == "skipped"


@pytest.mark.parametrize("keep", [None, 0])
def test_a_timed_loop_verifies_each_distinct_input_once(compiled, verified, keep):
    result = compiled([full(2), full(3)], num_inferences=9, keep_num_outputs=keep)
    assert (result.run.inferences, result.run.verified.status) == (9, "passed")
    assert [inputs["x"].max() for inputs in verified] == [2, 3]
    with pytest.raises(qairt.AccuracyError):
        compiled([full(2), full(400)], duration=60, keep_num_outputs=keep)


@pytest.mark.parametrize("came_quantized", [False, True])
@pytest.mark.parametrize("backend", ["HTP", "CPU"])
def test_an_input_beyond_its_calibration_raises(backend, came_quantized, tmp_path):
    model = quantize_conv()
    if came_quantized:
        model = qairt.load(model.save(tmp_path / "quantized.onnx"))
    model(pixels(), backend=backend)
    message = r"Input 'x' spans 0\.\d+ to 25\d.*calibrated for 0 to (1|0\.99)"
    with pytest.raises(qairt.AccuracyError, match=message):
        model(255 * pixels(), backend=backend)


def test_inputs_that_the_cpu_refuses_have_no_result():
    model, inputs = case(
        "y = Div(x, z)", {"x": np.int32([6]), "z": np.int32([3])}, outputs="int32[] y"
    )
    compiled = qairt.compile(qairt.convert(model))
    assert compiled(inputs).run.verified.status == "passed"
    with pytest.raises(qairt.AccuracyError, match="The CPU refuses these inputs.*by zero"):
        compiled(inputs | {"z": np.int32([0])})


def test_a_few_clipped_outliers_are_no_failure():
    x = pixels()
    x.flat[[5, 90]] = 1.4
    assert quantize_conv()(x, backend="HTP").run.verified.status == "passed"


def test_native_data_is_verified_as_real_values():
    compiled = qairt.compile(quantize_conv())
    x = np.rint(255 * pixels()).astype(np.uint8)
    result = compiled(x, use_native_input_data=True, use_native_output_data=True)
    assert (result["y"].dtype, result.run.verified.status) == (np.uint8, "passed")
