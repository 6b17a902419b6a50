"""What counts as a defect of one tensor, and the figures behind it."""

import numpy as np
import pytest

from qairt._accuracy.compare.tally import Tally
from qairt._accuracy.defects import find_defect
from qairt._accuracy.tolerances import FP16, INTEGERS
from qairt._core.metrics import measure_error, measure_sqnr
from tests.support.graphs import normal

X = normal(1, 20, 500)
SIGMOID = 1 / (1 + np.exp(-X))
BOXES_AND_SCORES = np.concatenate([640 * SIGMOID[:, :4], SIGMOID[:, 4:]], 1)


def in_8_bits(values):
    step = np.ptp(values) / 255
    return np.round(values / step) * step


def test_figures_of_a_known_error():
    expected = np.ones((3, 8))
    actual = expected.copy()
    actual[1] = 1.1
    (tally := Tally()).add(expected, actual)
    accuracy = tally.measure(joined=False)
    assert accuracy.sqnr_db == pytest.approx(20 + 10 * np.log10(3))
    assert accuracy.largest_error == pytest.approx(0.1)
    assert accuracy.worst_slice == (0, 1, pytest.approx(20))


def test_nan_and_infinity_are_right_only_where_expected():
    special = np.array([1, np.nan, -np.inf])
    assert measure_sqnr(special, special) == np.inf
    assert measure_sqnr(np.ones(3), special) == -np.inf
    assert measure_error(special, np.ones(3))[1].max() == np.inf
    assert find_defect(np.ones(3), special, FP16).is_severe


def test_lost_scores_fail_although_the_whole_is_good():
    rounded = in_8_bits(BOXES_AND_SCORES)
    assert measure_sqnr(BOXES_AND_SCORES, rounded) > 40
    defect = find_defect(BOXES_AND_SCORES, rounded, INTEGERS)
    assert "16 of the 20 slices along axis 1 are lost, from index 4 on" in defect.description


def test_one_saturated_element_is_doubtful_in_a_large_tensor():
    expected = 5e4 + 1e3 * X
    expected[0, 3, 7] = 1e5
    defect = find_defect(expected, np.minimum(expected, 65504), FP16)
    assert "65504 for 100000 at [0, 3, 7]" in defect.description


def test_collapse_around_a_large_mean_fails():
    assert "every element is 10" in find_defect(10 + X, np.full_like(X, 10), INTEGERS).description


@pytest.mark.parametrize(
    "values",
    [X, np.maximum(X - np.linspace(0, 4, 20)[:, None], 0), np.zeros(5), np.zeros((0, 3))],
    ids=["normal", "nearly dead channels", "zeros", "empty"],
)
def test_rounding_is_no_defect(values):
    assert find_defect(values, values.astype(np.float16), FP16) is None
    if values.any():
        assert find_defect(values, in_8_bits(values), INTEGERS) is None


def test_a_faint_probability_may_vanish():
    faint = SIGMOID * 1e-4
    assert find_defect(faint, 0 * faint, INTEGERS, "Sigmoid") is None
    assert find_defect(faint, 0 * faint, INTEGERS).is_severe
    assert find_defect(SIGMOID, 0 * faint, INTEGERS, "Sigmoid").is_severe


def test_a_softmax_that_keeps_only_its_mask_fails():
    weights = np.exp(X / 8) * (np.arange(500) < 300)
    expected = weights / weights.sum(-1, keepdims=True)
    flat = (weights > 0) / 300
    assert measure_sqnr(expected, flat) > INTEGERS.quiet_db
    assert "all alike" in find_defect(expected, flat, INTEGERS, "Softmax").description
    assert find_defect(expected, in_8_bits(expected), INTEGERS, "Softmax") is None


def test_masked_elements_may_saturate_but_hide_nothing():
    expected = np.where(X > 0, X, -np.finfo(np.float32).max)
    assert find_defect(expected, np.maximum(expected, -65504), FP16) is None
    assert find_defect(expected, np.where(X > 0, X / 2, expected), FP16).is_severe
