"""On a device, the first call and doubted ones are verified, and the guard vouches for the rest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from tests.accuracy.models import SQUARE, full, pixels, quantize_conv
from tests.numerics.cases import case
from tests.support.graphs import normal

GUARDED = ("skipped", "within the range verified before")


@pytest.fixture(autouse=True)
def _nothing_learnt(cache_dir):
    pass


def test_the_verified_range_grows_and_an_overflow_beyond_it_raises(device, compile_for_device):
    compiled = compile_for_device(qairt.convert(SQUARE))
    results = list(compiled.map([full(v) for v in (2, 2, 100, 50)], device=device))
    assert [each.run.verified.status for each in results[::2]] == ["passed", "passed"]
    assert [each.run.verified for each in results[1::2]] == [GUARDED, GUARDED]
    assert list(results[3].data) == ["y"]
    assert_array_equal(results[3]["y"], compiled(full(50))["y"])
    with pytest.raises(qairt.AccuracyError, match="'Mul_q'"):
        compiled(full(400), device=device)


def test_a_model_is_repaired_on_the_device(rig):
    model, where = qairt.convert(SQUARE), {"backend": "HTP", "device": rig.with_python}
    results = [model(full(value), **where) for value in (2, 400, 400)]
    assert_allclose(results[2]["y"], 400, rtol=0.01)
    assert [each.run.verified.status for each in results] == ["passed", "passed", "skipped"]


def test_an_overflow_inside_the_graph_is_caught_within_the_verified_range(rig, compile_for_device):
    # The sum of a dense input overflows, and the root hides that from the output's range.
    sparse, dense = np.eye(1, 256, dtype=np.float32) * 100, np.ones((1, 256), np.float32) * 100
    dense[0, 1] = 0
    model, _ = case(
        "s = MatMul(x, w) r = Relu(s) a = Add(r, one) y = Log(a)",
        sparse, w=np.full((256, 4), 40.0), one=1.0,
    )  # fmt: skip
    compiled = compile_for_device(qairt.convert(model))
    compiled.initialize(device=rig.with_python)
    assert compiled(sparse).run.verified.status == "passed"
    assert compiled(np.roll(sparse, 5)).run.verified == GUARDED
    with pytest.raises(qairt.AccuracyError, match="'MatMul_s'|'Relu_r'"):
        compiled(dense)


@pytest.mark.parametrize("body", ["y = Log(q)", "y = Div(x, q)"])
def test_small_values_lost_on_the_way_are_caught(rig, compile_for_device, body):
    x = np.linspace(-1, 1, 8, dtype=np.float32)[None]
    model = case(f"q = Mul(x, z) {body}", {"x": x, "z": x}).model
    compiled = compile_for_device(qairt.convert(model), repairs=False)
    compiled.initialize(device=rig.with_python)
    assert compiled([x, x]).run.verified.status == "passed"
    assert compiled([x / 2, x / 2]).run.verified == GUARDED
    x[0, 3] = 1e-4
    with pytest.raises(qairt.AccuracyError):
        compiled([x, x])


def test_a_faint_input_within_the_verified_range_is_verified(rig, compile_for_device):
    compiled = compile_for_device(qairt.convert(case("y = Mul(x, x)", normal(1, 8)).model))
    compiled.initialize(device=rig.with_python)
    compiled(normal(1, 8))
    with pytest.raises(qairt.AccuracyError, match="runs out of digits"):
        compiled(normal(1, 8) * 1e-4)


def test_a_quantized_model_has_no_cheap_guard_and_is_verified_each_time(device, compile_for_device):
    compiled = compile_for_device(quantize_conv())
    assert compiled([pixels(), pixels()], device=device).run.verified.status == "passed"
    with pytest.raises(qairt.AccuracyError, match="calibrated for 0 to"):
        compiled(255 * pixels(), device=device)


def test_a_timed_loop_is_verified_although_it_keeps_nothing(device, compile_for_device):
    compiled = compile_for_device(qairt.convert(SQUARE))
    timed = {"device": device, "num_inferences": 6, "keep_num_outputs": 0}
    result = compiled([full(2), full(3)], **timed)
    assert (result.data, result.run.inferences, result.run.verified.status) == ([], 6, "passed")
    with pytest.raises(qairt.AccuracyError):
        compiled([full(2), full(400)], **timed)
