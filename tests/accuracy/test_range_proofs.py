"""The bounds behind the guard hold, on random graphs, and watches leave the results alone."""

import numpy as np
import pytest

import qairt
from qairt._chips import resolve_chip
from qairt._compiler.lowering import load_repaired_graph
from qairt._compiler.repairs.numeric.measuring import tensors_on
from qairt._compiler.request import CompileOptions
from qairt._compiler.watches import add_watches
from qairt._formats.accuracy import FP16_SMALLEST_NORMAL
from qairt._formats.range_proof import WATCHES
from tests.differential.graphs import generate
from tests.numerics.cases import case
from tests.support.graphs import normal


def watch(proto):
    model = load_repaired_graph(qairt.convert(proto)._runner.model, CompileOptions(resolve_chip()))
    return model, add_watches(model)[0]


@pytest.mark.parametrize("seed", range(60))
def test_every_tensor_lies_within_its_bound(seed):
    proto, inputs = generate(seed)
    model, proof = watch(proto)
    computed = [value.name for node in model.graph for value in node.outputs]
    (tensors,) = tensors_on(model, [inputs], computed)
    readings = [np.abs(tensors[name]).max() for name in proof.peaks]
    readings += [np.abs(tensors[name]).min() for name in proof.floors]
    np.testing.assert_allclose(tensors.get(WATCHES, []), readings)
    if min(readings[len(proof.peaks) :], default=1) < FP16_SMALLEST_NORMAL:
        # The guard doubts such a call, and the bounds assume that it is not one.
        return

    known = {}
    for bound in proof.bounds:
        low, high = known[bound.tensor] = bound.compute(known)
        if bound.tensor in tensors:
            # Each bound is tested by itself, from the true range of what it reads.
            actual = tensors[bound.tensor].astype(np.float64)
            slack = 1e-3 * np.abs(actual).max() + 1e-6
            assert low - slack <= actual.min() <= actual.max() <= high + slack, bound
            known[bound.tensor] = (actual.min(), actual.max())


def test_a_graph_that_its_inputs_bound_has_no_watch():
    _, proof = watch(case("h = MatMul(x, w) y = Relu(h)", normal(1, 8), w=normal(8, 8)).model)
    assert not proof.peaks
    assert proof.holds({"x": (-100, 100)})
    assert not proof.holds({"x": (-30000, 30000)})


def test_a_deep_graph_is_watched_at_a_few_rectified_tensors():
    layers = " ".join(f"h{i} = MatMul(r{i}, w) r{i + 1} = Relu(h{i})" for i in range(9))
    model = case(f"r0 = Neg(x) {layers} y = Neg(r9)", normal(1, 64), w=normal(64, 64) / 2).model
    assert watch(model)[1].peaks == ["r3", "r6", "r9"]
