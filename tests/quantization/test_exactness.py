"""What feeds an exact comparison or an index is not rounded."""

import numpy as np
import pytest

import qairt
from tests.operators.building import floats, model_of
from tests.quantization.helpers import quantize
from tests.support.graphs import normal, on_cpu, sqnr_db

MASKED = "m = {}(x, c)  f = Cast<to=1>(m)  y = Mul(f, v)"
PLACES = [{"backend": "CPU"}, {"backend": "HTP", "verify": "off"}]
WITHOUT_FLOATS = {"backend": "HTP", "verify": "off", "soc_details": "chipset:QCS6490"}


def assert_right(body, inputs, places=PLACES, **constants):
    """Returns the nodes that stay in floating point."""
    source = model_of(body, inputs, **constants)
    model = quantize(source, [inputs])
    for place in places:
        assert sqnr_db(on_cpu(source, inputs)["y"], model(inputs, **place)["y"]) > 35, place
    return model.quantization_report["float_nodes"]


@pytest.mark.parametrize(
    ("operator", "threshold"),
    [("Equal", -1), ("Greater", -1), ("LessOrEqual", 0), ("GreaterOrEqual", 1), ("Less", 0.5)],
)
def test_whole_numbers_are_compared_exactly_on_any_chip(operator, threshold):
    inputs = {"x": floats(1, 0, -1, 1), "v": floats(2, 3, 4, 5)}
    places = [*PLACES, WITHOUT_FLOATS]
    assert not assert_right(MASKED.format(operator), inputs, places, c=np.float32(threshold))


def test_a_marker_among_measurements_is_told_from_its_neighbours():
    inputs = {"x": floats(-1, -0.998, 7.3, -1.002), "v": floats(2, 3, 4, 5)}
    assert assert_right(MASKED.format("Equal"), inputs, c=np.float32(-1)) == ["Equal_m"]


def test_a_marker_stays_at_its_threshold():
    inputs = {"x": floats(-1, 0.3, 7.3, -1), "v": floats(2, 3, 4, 5)}
    assert not assert_right(MASKED.format("Greater"), inputs, c=np.float32(-1))


def test_an_input_is_exact_for_its_comparison_and_rounded_for_its_layer():
    x = normal(4, 8)
    x[:, ::2] = floats(-1, -0.999, -1, -1.001)
    body = "t = Transpose(x)  m = Equal(t, c)  p = MatMul(t, w)  y = Where(m, c, p)"
    assert assert_right(body, {"x": x}, c=np.float32(-1), w=normal(4, 4)) == ["Equal_m"]


def test_a_computed_index_is_exact():
    body = "s = Mul(x, n)  at = Cast<to=7>(s)  y = Gather(table, at)"
    inputs = {"x": (floats(0, 17, 333, 598, 599) + 0.5) / 1024}
    assert assert_right(body, inputs, n=np.float32(1024), table=normal(600, 4)) == ["Mul_s"]


def test_indices_given_as_floats_are_exact():
    body = "at = Cast<to=7>(x)  y = Gather(table, at)  n = Neg(x)"
    assert_right(body, {"x": floats(0, 17, 333, 598, 599)}, table=normal(600), outputs="y, n")


def test_peaks_are_found_on_integers():
    body = "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)  m = Equal(p, x)  y = Where(m, x, c)"
    x = np.random.default_rng(0).permutation(64).reshape(1, 1, 8, 8).astype(np.float32) / 7
    assert not assert_right(body, {"x": x}, [*PLACES, WITHOUT_FLOATS], c=np.float32(0))


def test_values_beyond_fp16_are_named():
    inputs = {"x": floats(1e6, 0.5, -1, 1), "v": floats(2, 3, 4, 5)}
    source = model_of(MASKED.format("Equal"), inputs, c=np.float32(-1))
    with pytest.warns(qairt.AccuracyWarning, match=r"'Equal_m' needs exact.*'x' reaches 1e\+06"):
        quantize(source, [inputs])
