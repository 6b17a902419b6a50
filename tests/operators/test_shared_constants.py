"""A constant with several readers is right for each."""

import numpy as np
import pytest

import qairt
from tests.operators.building import assert_agrees, ints, model_of, repaired
from tests.support.graphs import normal, on_cpu

IMAGE, ROWS = normal(1, 4, 8, 8), normal(4, 4)
SMALL = normal(2, 2, 1, 1, seed=1)
_BOTH = "c = Conv(x, w)  y = ConvTranspose(c, w)"
SHARED = {
    "conv and its transpose": (_BOTH, IMAGE, {"w": normal(4, 4, 3, 3)}),
    "of unlike sizes": (_BOTH, IMAGE, {"w": normal(6, 4, 3, 2)}),
    "of a few numbers": (_BOTH, IMAGE[:, :2], {"w": SMALL}),
    "equal but apart": (
        "c = Conv(x, w)  y = ConvTranspose(c, v)", IMAGE[:, :2], {"w": SMALL, "v": SMALL},
    ),
    "weight and term": (
        "c = Conv<pads=[1,1,1,1]>(x, w)  y = Add(c, w)", normal(4, 4, 3, 3),
        {"w": normal(4, 4, 3, 3, seed=1)},
    ),
    "turned or not": ("g = Gemm<transB=1>(x, w)  y = Gemm(g, w)", ROWS, {"w": ROWS.T}),
    "indices of two lengths": (
        "a = Gather<axis=1>(x, i)  y = Gather<axis=2>(a, i)", IMAGE, {"i": ints(-1, 0, -2)},
    ),
    "quantized": (
        "w = DequantizeLinear(q, s)  a = QuantizeLinear(x, t, z)  b = DequantizeLinear(a, t, z)"
        "  c = Conv(b, w)  d = QuantizeLinear(c, t, z)  e = DequantizeLinear(d, t, z)"
        "  f = ConvTranspose(e, w)  g = QuantizeLinear(f, t, z)  y = DequantizeLinear(g, t, z)",
        IMAGE,
        {"q": (normal(4, 4, 3, 3) * 30).astype(np.int8), "s": np.float32(1 / 200),
         "t": np.float32(1 / 2048), "z": np.uint16(32768)},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("body", "x", "weights"), SHARED.values(), ids=SHARED)
def test_each_reader_gets_its_own_form(body, x, weights):
    source = model_of(body, {"x": x}, **weights)
    with qairt.convert(source) as model:
        result = model(x, backend="HTP", verify="off")
    assert_agrees(dict(result), on_cpu(source, {"x": x}), 1e-2)


def test_readers_of_one_kind_go_on_sharing():
    body = "a = Conv(x, w)  b = Conv(a, w)  c = ConvTranspose(b, w)  y = ConvTranspose(c, w)"
    model, _ = repaired(model_of(body, {"x": IMAGE}, w=normal(4, 4, 3, 3)))
    assert len(model.graph.initializers) == 2
