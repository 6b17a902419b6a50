"""The bounds behind the guard hold, on random graphs, and watches leave the results alone."""

import numpy as np
import pytest

import qairt
from qairt._backends.options import RunOptions
from qairt._compiler.compilation import compile_sources
from qairt._compiler.guards.watches import add_watches
from qairt._compiler.legalize.numeric.measuring import run_samples
from qairt._compiler.lower.lowering import load_repaired_graph
from qairt._compiler.request import CompileOptions
from qairt._core.chips import resolve_chip
from qairt._core.metrics import FP16_SMALLEST_NORMAL
from qairt._core.range_proof import WATCHES
from qairt._runtime.sessions import SessionPool
from qairt._runtime.staged import load_graph_on
from qairt._targets.local import LOCAL
from tests.differential.graphs import generate
from tests.numerics.cases import BIAS, GAIN, X, case
from tests.support.graphs import normal


def watch(proto):
    model = load_repaired_graph(qairt.convert(proto)._model, CompileOptions(resolve_chip()))
    return model, add_watches(model)[0]


@pytest.mark.parametrize("seed", range(60))
def test_every_tensor_lies_within_its_bound(seed):
    proto, inputs = generate(seed)
    model, proof = watch(proto)
    computed = [value.name for node in model.graph for value in node.outputs]
    (tensors,) = run_samples(model, [inputs], computed)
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


@pytest.mark.parametrize(
    "shape", [(1,), (2, 64), (1, 8, 6, 6), (1, 1, 6, 6), (2, 2, 3, 4, 5)], ids=str
)
def test_the_npu_reads_its_watches_rightly(shape):
    x = normal(*shape) + 0.1
    proto = case("a = Abs(x) s = Mul(a, k) y = Div(x, s)", x, k=2000.0).model
    source, options = qairt.convert(proto)._model, CompileOptions(resolve_chip(), watch=True)
    watched = compile_sources([source], options)
    proof = watched.get_range_proof(source.name)
    graph = load_graph_on(watched, source.name, RunOptions(), LOCAL, SessionPool())
    names = [tensor.name for tensor in graph.manifest.native.outputs]
    readings = graph.run({"x": x}, None).inference.outputs[names.index(WATCHES)]

    model, _ = watch(proto)
    (tensors,) = run_samples(model, [{"x": x}], [])
    assert proof.peaks
    assert proof.floors
    np.testing.assert_allclose(readings, tensors[WATCHES], rtol=0.01)


NORMALIZED = case(
    """n = LayerNormalization(x, gain, bias) h = MatMul(n, w) t = Transpose<perm=[0, 2, 1]>(h)
    s = MatMul(h, t) p = Softmax(s) y = MatMul(p, h)""",
    X, gain=GAIN, bias=BIAS, w=normal(32, 32) / 4,
)  # fmt: skip


def test_a_normalized_product_is_bounded_whatever_the_input():
    model, proof = watch(NORMALIZED.model)
    assert not proof.peaks
    known = {}
    for bound in proof.bounds:
        known[bound.tensor] = bound.compute(known)
    weights = normal(32, 32) / 4
    for column in weights.T:
        worst = np.broadcast_to(column * GAIN, X.shape)
        (tensors,) = run_samples(model, [{"x": worst}], ["h"])
        assert np.abs(tensors["h"]).max() <= known["h"][1] == known["y"][1]
