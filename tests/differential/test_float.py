"""Random float graphs give the CPU's result on the NPU, and the trial that says so can fail."""

import numpy as np
import pytest

from tests.differential.graphs import evaluate, generate
from tests.differential.trial import Outcome, Trials, find_float_fault
from tests.support.graphs import normal, parse, slow_on_the_emulator


@pytest.fixture(scope="module")
def trials():
    with Trials() as running:
        yield running


@pytest.mark.parametrize("seed", range(48))
def test_a_random_graph_is_right(trials, seed):
    assert trials.run_seed(seed) == Outcome("right")


@pytest.mark.parametrize("seed", range(12))
def test_a_large_random_graph_is_right(trials, seed):
    assert trials.run(*generate(seed, large=True)) == Outcome("right")


def test_the_oracle_sees_an_error_of_a_tenth_in_most_graphs():
    seen = 0
    for model, inputs in map(generate, range(50)):
        result = {name: array * np.float32(1.1) for name, array in evaluate(model, inputs).items()}
        seen += find_float_fault(model, inputs, result) is not None
    assert seen >= 45


def test_a_seed_always_gives_the_same_graph():
    (first, inputs), (second, again) = generate(7), generate(7)
    assert first == second != generate(8)[0]
    np.testing.assert_equal(inputs, again)


def test_the_oracle_excuses_only_what_rounding_explains():
    inputs = {"x": normal(64)}
    plain = parse("g (float[64] x) => (float[64] y) { t = Add(x, c)  y = Sub(t, c) }", c=normal(1))
    cancelling = parse(
        "g (float[64] x) => (float[64] y) { t = Add(x, c)  y = Sub(t, c) }", c=np.float32([1000])
    )
    result = {"y": evaluate(plain, inputs)["y"] + normal(64, seed=1) / 10}
    assert "'y' is off by" in find_float_fault(plain, inputs, result)
    assert find_float_fault(cancelling, inputs, result) is None


def test_a_trial_past_its_cap_has_hung():
    with Trials(seconds=0.1) as hasty:
        outcome = hasty.run(slow_on_the_emulator(), {"t0": normal(1, 64, 128, 128)})
    assert outcome == Outcome("hung", "No result in 0.1 s.")
