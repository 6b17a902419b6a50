"""Small graphs with a numeric weakness, in the spellings that exporters use."""

import math
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from qairt._graph.graphs import infer_shapes, tidy
from qairt._graph.passes import PassContext, run_passes
from tests.support.graphs import normal, parse

LOWEST = float(np.finfo(np.float32).min)
TYPES = {"float32": "float", "int64": "int64", "int32": "int32", "bool": "bool"}


class Case(NamedTuple):
    model: onnx.ModelProto
    inputs: dict


def case(body, inputs, opset=21, outputs="float[] y", **constants):
    """Floats become float32 constants, and lists of whole numbers int64."""
    inputs = inputs if isinstance(inputs, dict) else {"x": inputs}
    signature = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape)} {n}" for n, x in inputs.items())
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    weights = {n: a.astype(np.float32) if a.dtype.kind == "f" else a for n, a in arrays.items()}
    model = parse(f"g ({signature}) => ({outputs}) {{ {body} }}", opset, **weights)
    return Case(onnx.shape_inference.infer_shapes(model), inputs)


def rewritten(model, passes, samples=()):
    """The model after some passes, and what they reported."""
    graph, context = (
        ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString())),
        PassContext(samples=samples),
    )
    infer_shapes(graph)
    run_passes(graph, passes, context)
    tidy(graph)
    return ir.to_proto(graph), context


def op_types(model):
    return [node.op_type for node in model.graph.node]


X = normal(2, 4, 32)
LARGE = 1000 * X
GAIN, BIAS = 1 + normal(32, seed=1) / 4, normal(32, seed=2)

_HALVES = {"half": 0.5, "one": 1.0}
_TANH = {**_HALVES, "a": 0.044715, "b": math.sqrt(2 / math.pi), "three": 3.0}
GELUS = {
    "pytorch": case(
        "d = Div(x, r) e = Erf(d) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)",
        3 * X, opset=14, r=math.sqrt(2), **_HALVES,
    ),
    "tensorflow": case(
        "h = Mul(half, x) d = Mul(r, x) e = Erf(d) s = Add(one, e) y = Mul(s, h)",
        3 * X, r=math.sqrt(0.5), **_HALVES,
    ),
    "expanded": case(
        "d = Div(x, r) e = Erf(d) h = Mul(e, half) s = Add(h, half) y = Mul(x, s)",
        3 * X, r=1.4142, half=0.5,
    ),
    "gpt-2": case(
        """c = Pow(x, three) t = Mul(c, a) u = Add(x, t) v = Mul(u, b) e = Tanh(v)
        s = Add(e, one) h = Mul(x, half) y = Mul(h, s)""",
        3 * X, **_TANH,
    ),
    "jax": case(
        """c = Mul(a, x) d = Mul(x, c) t = Mul(x, d) u = Add(x, t) v = Mul(b, u) e = Tanh(v)
        s = Add(one, e) h = Mul(half, s) y = Mul(x, h)""",
        3 * X, opset=15, **_TANH,
    ),
}  # fmt: skip

_RMS = "q = Mul(x, x) m = ReduceMean(q, last) e = Add(m, eps) r = Sqrt(e)"
_CENTRED = (
    "u = ReduceMean<axes=[{0}]>(x) d = Sub(x, u) q = Pow(d, two) v = ReduceMean<axes=[{0}]>(q)"
)
_NORM = {"last": [-1], "eps": 1e-5, "two": 2.0, "gain": GAIN, "bias": BIAS}
NORMS = {
    "rms": case(f"{_RMS} y = Div(x, r)", LARGE, **_NORM),
    "rms without epsilon": case(
        "q = Mul(x, x) m = ReduceMean(q, last) r = Sqrt(m) y = Div(x, r)", LARGE, **_NORM
    ),
    "llama": case(
        f"{_RMS} i = Div(one, r) n = Mul(x, i) y = Mul(gain, n)", LARGE, opset=23, one=1.0, **_NORM
    ),
    "pytorch layer norm": case(
        _CENTRED.format(-1) + " e = Add(v, eps) r = Sqrt(e) n = Div(d, r) g = Mul(n, gain)"
        " y = Add(g, bias)",
        LARGE, opset=11, **_NORM,
    ),
    "over channels": case(
        _CENTRED.format(1) + " e = Add(v, eps) r = Pow(e, power) n = Mul(r, d) y = Mul(n, gain)",
        LARGE, opset=17, power=-0.5, **_NORM,
    ),
    "over two axes": case(
        _CENTRED.format("0, 2") + " e = Add(v, eps) r = Sqrt(e) n = Div(d, r) y = Add(n, bias)",
        LARGE, opset=17, **_NORM,
    ),
    "flax": case(
        """s = ReduceSum<keepdims=0>(x, last) u = Mul(s, nth) q = Mul(x, x)
        t = ReduceSum<keepdims=0>(q, last) m = Div(t, n) uu = Mul(u, u) v = Sub(m, uu)
        p = Max(zero, v) k = Unsqueeze(p, last) e = Add(k, eps) r = Sqrt(e) i = Reciprocal(r)
        g = Mul(i, gain) uk = Unsqueeze(u, last) d = Sub(x, uk) z = Mul(d, g) y = Add(z, bias)""",
        LARGE, nth=1 / 32, n=32.0, zero=0.0, **_NORM,
    ),
    "unit length": case(
        "r = ReduceL2(x, last) c = Clip(r, tiny) w = Expand(c, shape) y = Div(x, w)",
        LARGE, tiny=1e-12, shape=X.shape, **_NORM,
    ),
}  # fmt: skip

ROOTS = {
    "length": case("y = ReduceL2<keepdims=0>(x, last)", LARGE, **_NORM),
    "tiny length": case("y = ReduceL2<axes=[1, 2]>(x)", X * 1e-4, opset=13),
    "rms": case(f"{_RMS} y = Neg(r)", LARGE, **_NORM),
    "deviation": case(_CENTRED.format(-1) + " y = Sqrt(v)", LARGE, opset=13, **_NORM),
    "sum of squares": case(
        "s = ReduceSumSquare(x, last) y = Pow(s, power)", 50 * X, power=-0.5, **_NORM
    ),
    "magnitude": case(
        "a = Pow(x, two) b = Mul(z, z) s = Add(a, b) y = Sqrt(s)",
        {"x": LARGE, "z": 1000 * normal(2, 4, 32, seed=3)}, **_NORM,
    ),
}  # fmt: skip

SUMS = {
    "divided": case("s = ReduceSum(x, last) y = Div(s, n)", 5000 + LARGE, n=32.0, last=[-1]),
    "reshaped and multiplied": case(
        "s = ReduceSum<keepdims=0, axes=[1, 2]>(x) k = Flatten(s) y = Mul(c, k)",
        5000 + LARGE, opset=11, c=0.001,
    ),
    "of squares": case("s = ReduceSumSquare(x) y = Div(s, n)", 50 * X, n=256.0),
}  # fmt: skip

FACTORS = {
    "large divisor": case("y = Div(x, c)", 10 * LARGE, c=1e6),
    "large factor": case("y = Mul(c, x)", X / 100, c=1e6),
}

SOFTMAXES = {
    "unshifted": case("e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)", X + 15, last=[-1]),
    "shifted": case(
        """m = ReduceMax(x, axis) d = Sub(x, m) e = Exp(d) s = ReduceSum<keepdims=0>(e, axis)
        k = Unsqueeze(s, axis) y = Div(e, k)""",
        X, axis=[1],
    ),
}  # fmt: skip

SCORES = 2 * normal(2, 8, 8)
KEEP = np.array([[[1] * 5 + [0] * 3], [[1] * 7 + [0]]])
FUTURE = np.triu(np.ones((8, 8), bool), 1)


def _masked(body, keep, **constants):
    inputs = {"x": SCORES} if keep is None else {"x": SCORES, "m": keep}
    return case(f"{body} y = Softmax(s)", inputs, one=1.0, zero=0.0, **constants)


_FLOAT_KEEP = KEEP.astype(np.float32)
MASKS = {
    "multiplied": _masked("i = Sub(one, m) b = Mul(i, c) s = Add(x, b)", _FLOAT_KEEP, c=LOWEST),
    "bert": _masked(
        "f = Cast<to=1>(m) i = Sub(one, f) b = Mul(c, i) s = Add(b, x)", KEEP, c=-1e5
    ),
    "subtracted": _masked("i = Sub(one, m) b = Mul(i, c) s = Sub(x, b)", _FLOAT_KEEP, c=1e30),
    "minus one": _masked("i = Sub(m, one) b = Mul(i, c) s = Add(x, b)", _FLOAT_KEEP, c=1e9),
    "cancelling": _masked("p = Mul(m, c) b = Sub(p, c) s = Add(x, b)", _FLOAT_KEEP, c=1e9),
    "cancelling, mirrored": _masked(
        "p = Mul(c, m) b = Sub(c, p) s = Add(x, b)", _FLOAT_KEEP, c=LOWEST
    ),
    "filled": _masked("s = Where(m, x, c)", KEEP == 1, c=-np.inf),
    "filled, then added": _masked(
        "b = Where(m, zero, c) e = Expand(b, shape) s = Add(x, e)",
        KEEP == 1, c=LOWEST, shape=SCORES.shape,
    ),
    "cast constant": _masked(
        "k = Cast<to=1>(c) s = Where(m, x, k)", KEEP == 1, c=np.float16(-65504)
    ),
    "causal": _masked("s = Add(x, c)", None, c=np.where(FUTURE, -np.inf, 0)),
    "causal triangle": _masked(
        "t = Trilu(c, k) s = Add(x, t)", None, c=np.full((8, 8), LOWEST), k=1
    ),
    "causal and padded": _masked(
        "b = Where(m, causal, c) a = Add(x, b) s = Max(a, c)",
        KEEP == 1, causal=np.where(FUTURE, LOWEST, 0), c=LOWEST,
    ),
    "scaled afterwards": _masked("w = Where(m, x, c) s = Div(w, n)", KEEP == 1, c=-1e9, n=2.0),
    "blended": _masked(
        "p = Mul(x, m) i = Sub(one, m) b = Mul(i, c) s = Add(p, b)", _FLOAT_KEEP, c=-1e30
    ),
}  # fmt: skip

SMALL_MASK = _masked("i = Sub(one, m) b = Mul(i, c) s = Add(x, b)", _FLOAT_KEEP, c=-1e3)
FED_MASK = _masked("s = Add(x, m)", np.where(KEEP, 0, LOWEST).astype(np.float32))

_W = normal(32, 32, seed=4)
RANGES = {
    "square": case("q = Mul(x, x) y = Div(q, x)", np.full((1, 8), 400, np.float32)),
    "cube": case("q = Pow(x, three) a = Abs(q) y = Pow(a, third)", LARGE, three=3.0, third=1 / 3),
    "residual": case(
        "h = MatMul(x, w) r = Relu(h) s = Add(r, x) y = LayerNormalization(s, gain)",
        LARGE, w=100 * _W, gain=GAIN,
    ),
    "biased layers": case(
        "h = Gemm(x, w, b) c = Clip(h, low) y = Gemm(c, v)",
        LARGE[0], w=100 * _W, b=1e5 * BIAS, low=-1e5, v=1e-6 * _W,
    ),
    "attention": case(
        "t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) d = Div(s, n) y = Softmax(d)",
        100 * X, n=1e5,
    ),
    "log of power": case(
        "q = Mul(x, x) s = ReduceSum(q, last) e = Add(s, eps) y = Log(e)", LARGE, **_NORM
    ),
    "log of exponentials": case("e = Exp(x) s = ReduceSum(e, last) y = Log(s)", X + 15, **_NORM),
    "large divisor": case("a = Abs(x) s = Add(a, n) y = Div(x, s)", LARGE, n=3e4),
    "tiny product": case(
        "q = Mul(x, x) s = ReduceMean(q, last) y = Div(q, s)", X * 1e-4, **_NORM
    ),
}  # fmt: skip
