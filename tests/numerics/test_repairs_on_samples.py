"""One binary is right for each of its samples, however small or large they make a tensor."""

import numpy as np
import pytest

import qairt
from tests.numerics import cases
from tests.numerics.cases import BIAS, GAIN, X, case
from tests.support.graphs import normal, on_cpu, sqnr_db

AWAY_FROM_ZERO = 1 + np.abs(X[0]) / 4
WEIGHTS = normal(32, 32, seed=4)
IMAGE = normal(1, 4, 8, 8)


def find_worst_db(model, samples):
    with qairt.convert(model, samples=samples) as converted:
        results = [converted(sample, backend="HTP", verify="off")["y"] for sample in samples]
    return min(map(sqnr_db, (on_cpu(model, sample)["y"] for sample in samples), results))


SQUARE = "q = Mul(x, x) y = Div(q, x)"
FAR_APART = {
    "overflow": (SQUARE, (2, 400), {}),
    "underflow": (SQUARE, (1e-4, 3), {}),
    "both": (SQUARE, (0.01, 2, 400), {}),
    "small and smaller": (SQUARE, (1e-4, 1e-2), {}),
    "cube": ("q = Pow(x, n) y = Pow(q, third)", (0.3, 100), {"n": 3.0, "third": 1 / 3}),
    "divisor": ("d = Mul(x, c) y = Div(x, d)", (1e-3, 1e3), {"c": 100.0}),
    "logarithm": ("q = Mul(x, x) s = ReduceSum(q) y = Log(s)", (0.01, 100), {}),
    "exponential": ("e = Exp(x) s = ReduceSum(e) y = Log(s)", (-4, 8), {}),
    "layers": (
        "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)",
        (0.01, 1000), {"w": 100 * WEIGHTS, "v": WEIGHTS / 1e4},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("body", "sizes", "constants"), FAR_APART.values(), ids=FAR_APART)
def test_samples_of_unlike_sizes_are_all_right(body, sizes, constants):
    samples = [{"x": AWAY_FROM_ZERO * np.float32(size)} for size in sizes]
    assert find_worst_db(case(body, samples[0], **constants).model, samples) > 40


def magnify(node, x, factor, **constants):
    return case(f"t = {node} y = Mul(t, k)", x.astype("f2").astype("f4"), k=factor, **constants)


CHANNELS = {"g": 1e5 * normal(4), "b": 1e5 * normal(4, seed=1), "m": normal(4), "v": GAIN[:4]}
DEMANDING = {
    **{
        f"small {op}": magnify(f"{op}(x)", X / 2000, 1e3)
        for op in ("Atan", "Elu", "HardSwish", "Selu", "Sin")
    },
    **{f"tail of {op}": magnify(f"{op}(x)", X / 4 - 12, 1e5) for op in ("Softplus", "Exp")},
    **{
        f"large {op}": case(f"s = Mul(x, c) t = {op}(s) y = Div(t, c)", X, c=1e5)
        for op in ("Ceil", "Elu", "Floor", "Gelu", "HardSwish", "Round")
    },
    **{
        f"tiny {op}": case(f"s = Mul(x, c) t = {op}(s) y = Div(t, c)", X, c=1e-7)
        for op in ("Sin", "Tanh")
    },
    "tail of Sigmoid": magnify("Sigmoid(x)", X / 4 - 7, 1e3),
    "tail of Gelu": magnify("Gelu(x)", X / 8 - 3.5, 1e3),
    "tail of Gelu by Tanh": magnify('Gelu<approximate="tanh">(x)', X / 8 - 3.5, 1e3),
    "unlikely classes": case(
        "s = Softmax(x) t = Gather<axis=1>(s, i) y = Mul(t, k)",
        np.float32([[0, -17, -18, -19]]), i=[1, 2, 3], k=1e7,
    ),
    "floor of zero": case("e = Elu(x) y = Floor(e)", np.float32([0, 1.5, -2])),
    "tiny floor": case("s = Mul(x, c) y = Floor(s)", X, c=1e-8),
    "large angle": magnify("Cos(x)", 500 * X, 1.5),
    "large scores": case("s = Mul(x, c) y = Softmax(s)", X - 4, c=1e5),
    "small divisors": case("q = Mul(x, x) s = Add(q, c) y = Div(c, s)", X / 10, c=1e-6),
    "large gain": magnify("LayerNormalization(x, g, b)", X, 1e-5, g=1e5 * GAIN, b=1e5 * BIAS),
    "small gain": magnify("LayerNormalization(x, g)", X, 1e6, g=1e-7 * GAIN),
    "large batch norm": magnify("BatchNormalization(x, g, b, m, v)", IMAGE, 1e-5, **CHANNELS),
    "far mean": magnify("InstanceNormalization(x, v, m)", IMAGE + 2000, 1.5, **CHANNELS),
    "steep slope": case("s = Mul(x, c) y = PRelu(s, k)", X, c=1e-7, k=[1e6]),
    "faint convolution": magnify("Conv(x, w)", IMAGE / 100, 1e3, w=normal(4, 4, 3, 3) / 500),
    "data like a mask": case("s = Mul(x, c) y = Div(s, c)", 10 * X, c=-2e4),
    "fed mask": cases.FED_MASK,
}  # fmt: skip


@pytest.mark.parametrize(("model", "inputs"), DEMANDING.values(), ids=DEMANDING)
def test_small_and_large_results_keep_their_digits(model, inputs):
    assert find_worst_db(model, [inputs]) > 40
