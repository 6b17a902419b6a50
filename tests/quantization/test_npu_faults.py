"""Quantized graphs that Qualcomm's compiler gets wrong or refuses as they are written."""

from typing import NamedTuple

import numpy as np
import pytest

import qairt
from tests.operators.building import floats, ints, model_of
from tests.quantization.helpers import quantize
from tests.support.graphs import normal, on_cpu, parse, sqnr_db


class Case(NamedTuple):
    body: str
    inputs: dict
    constants: dict
    bits: int


CASES = {}


def add(name, widths, body, inputs, **constants):
    inputs = inputs if isinstance(inputs, dict) else {"x": inputs}
    for bits in widths:
        CASES[f"{name}-{bits}"] = Case(body, inputs, constants, bits)


def between(low, high, *shape):
    return np.random.default_rng(1).uniform(low, high, shape or (8, 16)).astype(np.float32)


def scalars(**numbers):
    return {name: np.float32(number) for name, number in numbers.items()}


NARROW, WIDE, BOTH = (8,), (16,), (8, 16)
IMAGE, ROWS, OTHER = normal(1, 8, 12, 12), normal(8, 16), normal(8, 16, seed=2)
DENSE, DEPTHWISE = normal(8, 8, 3, 3, seed=3), normal(8, 1, 3, 3, seed=4)
CROP = {"start": ints(1, 1), "end": ints(9, 9), "axes": ints(2, 3)}
CUT = "s = Slice(x, start, end, axes)"

# fmt: off
add("slice-then-pad", BOTH, f"{CUT}  y = Pad(s, p)", normal(32, 8),
    start=ints(1), end=ints(8), axes=ints(1), p=ints(0, 1, 0, 1))
add("crop-then-pad-then-conv", NARROW, f"{CUT}  t = Pad(s, p)  y = Conv(t, w)", IMAGE,
    **CROP, p=ints(0, 0, 1, 1, 0, 0, 1, 1), w=DENSE)
add("gather-then-pad", NARROW, "g = Gather<axis=1>(x, at)  y = Pad(g, p)", normal(1, 8),
    at=np.int64(6), p=ints(2, 1))
add("pad-beyond-the-range", BOTH, "y = Pad(x, p, v)", ROWS, p=ints(0, 1, 0, 1), **scalars(v=9))
add("reshaped-input-joined", BOTH, "t = Reshape(x, s)  y = Concat<axis=0>(t, z)",
    {"x": normal(16, 8), "z": 2 * OTHER}, s=ints(8, 16))
add("column-joined-to-itself", NARROW, "t = Concat<axis=1>(x, x, x)  y = Mul(t, c)", normal(5, 1),
    c=normal(5, 3, seed=1))
add("faint-layer-joined", BOTH, "t = Conv(x, w)  y = Concat<axis=1>(c, t)", IMAGE / 1e5,
    w=DENSE, c=500 * normal(1, 2, 10, 10))
add("transposed-input", NARROW, "y = Transpose<perm=[0,2,1]>(x)", normal(1, 3, 7))
add("two-transposes", NARROW, "t = Transpose(x)  u = Transpose(t)  y = MatMul(t, u)", ROWS)
add("gather-of-short-rows", BOTH, "y = Gather(x, at)", normal(16, 8), at=np.arange(32) // 2)
add("long-gather-from-odd-rows", NARROW, "y = Gather<axis=1>(x, at)", normal(2, 45),
    at=np.arange(257) % 45 - 20)
add("resize-near-boundaries", BOTH, 'y = Resize<nearest_mode="round_prefer_ceil">(x, , , n)',
    normal(1, 3, 2, 379), n=np.array([1, 3, 2, 384]))

add("one-number-times-a-row", BOTH, "y = MatMul(x, w)", floats([0.7]), w=normal(1, 8))
add("one-number-in-a-gemm", NARROW, "y = Gemm<transB=1>(x, w, b)", floats([0.7]),
    w=normal(8, 1), b=normal(8, seed=1))
for left, right in [((4, 8), (8, 16)), ((4, 8), (2, 8, 16)), ((8,), (8, 16)), ((4, 8), (8,))]:
    add(f"constant-{left}-times-{right}", WIDE, "y = MatMul(w, x)", normal(*right),
        w=normal(*left, seed=1))
add("constant-first-in-a-gemm", BOTH, "y = Gemm<alpha=0.5, transA=1>(w, x, b)", ROWS,
    w=normal(8, 4, seed=1), b=normal(16, seed=2))
add("bias-for-each-row", NARROW, "y = Gemm(x, w, b)", ROWS, w=normal(16, 4), b=normal(8, 1))
add("square-of-a-matrix", WIDE, "y = MatMul(x, x)", normal(8, 8))
add("channel-of-no-size", WIDE, "y = Gemm(x, w, b)", ROWS / 1e5,
    w=normal(16, 4) / 1e5, b=floats(1, 0, -1, 0))

add("grouped-transposed-conv", NARROW, "y = ConvTranspose<group=2>(x, w, b)", IMAGE,
    w=normal(8, 3, 3, 3), b=normal(6))
add("dilated-transposed-conv", BOTH,
    "t = ConvTranspose<dilations=[2,2], strides=[2,2], pads=[1,1,1,1]>(x, w, b)  y = Relu(t)",
    IMAGE, w=DENSE, b=normal(8))
add("padding-in-one-window", NARROW, "y = Conv<pads=[1,0], strides=[2]>(x, w, b)", normal(1, 8, 3),
    w=normal(8, 8, 3, seed=1), b=normal(8))
add("long-depthwise-stride", NARROW, "t = Conv<group=8, strides=[3,1]>(x, w)  y = Relu(t)", IMAGE,
    w=DEPTHWISE)
add("dilation-with-a-stride", WIDE, "y = Conv<dilations=[2,2], strides=[2,2]>(x, w)", IMAGE,
    w=DENSE)
add("one-faint-weight-a-channel", WIDE, "y = Conv<group=8>(x, w, b)", IMAGE,
    w=normal(8, 1, 1, 1) / 1e5, b=normal(8))
add("crop-between-convs", BOTH, "t = Conv(x, w)  s = Slice(t, start, end, axes)  y = Conv(s, w)",
    IMAGE, **CROP, w=DENSE)

add("slope-for-each-channel", WIDE, "y = PRelu(x, s)", IMAGE, s=normal(8, 1, 1))
add("steep-slope", NARROW, "y = PRelu(x, s)", between(0, 1), s=1000 * normal(16))
add("running-sum", NARROW, "y = CumSum(x, axis)", between(0, 1), axis=np.int64(0))
add("least-of-one", NARROW, "y = ReduceMin(x, axes)", normal(1, 5, 1), axes=ints(0, 2))
add("largest-of-a-column", BOTH, "y = ReduceMax<keepdims=0>(x, axes)", between(1, 2, 4, 1),
    axes=ints(0, 1))
add("constant-of-the-same-range", NARROW, "y = Max(x, c)", abs(ROWS), c=abs(ROWS)[::-1])
add("choice-of-a-sum", WIDE, "t = Add(x, z)  y = Where(m, t, z)",
    {"x": ROWS, "z": OTHER, "m": normal(8, 16, seed=5) > 0})
add("straight-through", BOTH, "d = Sub(z, x)  y = Add(x, d)", {"x": ROWS, "z": OTHER / 2})
add("difference-undone", WIDE, "d = Sub(c, x)  t = Add(d, x)  y = Concat<axis=0>(t, x)", ROWS,
    c=floats(-1.5))

add("reciprocal", BOTH, "y = Reciprocal(x)", between(0.1, 0.3))
add("log", WIDE, "y = Log(x)", between(0.1, 2))
add("cube", WIDE, "y = Pow(x, p)", between(-3, 2), **scalars(p=3))
add("softplus", WIDE, "y = Softplus(x)", between(-5, -2))
for name in ("Elu", "Erf", "Sin"):
    add(f"faint-{name}", WIDE, f"y = {name}(x)", ROWS / 1e6)
add("even-softmax", WIDE, "y = Softmax(x)", normal(8, 4) / 1000)
add("huge-log-softmax", BOTH, "y = LogSoftmax(x)", ROWS * 1e5)
add("huge-log-sum-exp", WIDE, "y = ReduceLogSumExp(x, axes)", ROWS * 1e5, axes=ints(1))
add("moved-hard-sigmoid", WIDE, "t = HardSigmoid(x)  y = Flatten<axis=0>(t)", ROWS / 3)
for size in (1e-5, 1e3):
    add(f"length-at-{size}", BOTH, "y = ReduceL2(x, axes)", ROWS * size, axes=ints(1))
add("huge-sum", NARROW, "y = Sum(x, z, x)", {"x": ROWS * 1e5, "z": OTHER * 1e5})
add("least-of-three", NARROW, "y = Min(x, z, z)", {"x": ROWS / 1e7, "z": between(50, 100)})
add("least-of-far-scales", NARROW, "y = Min(c, x)", between(20, 4000), c=between(0, 2, 8, 1))
add("clip-within-the-range", BOTH, "t = Mul(x, z)  y = Clip(t, low, high)",
    {"x": ROWS, "z": OTHER}, **scalars(low=-1.4, high=-1.3))
add("clip-then-concat", NARROW, "t = Add(x, z)  c = Clip(t, low, high)  y = Concat<axis=0>(c, x)",
    {"x": ROWS, "z": OTHER}, **scalars(low=-0.5, high=0.5))
add("norm-of-large-values", NARROW, "y = LayerNormalization(x, g, b)", ROWS * 1e4,
    g=normal(16), b=normal(16, seed=1))
add("faint-slope", NARROW, "y = PRelu(x, s)", ROWS / 1e6, s=normal(16))
add("tanh-of-16-rows", WIDE, "t = MatMul(x, w)  y = Tanh(t)", normal(16, 8), w=normal(8, 8, seed=1))
add("input-to-channels-last", NARROW, "y = Transpose<perm=[0,2,3,1]>(x)", IMAGE)
add("column-plus-row", BOTH, "t = Add(x, c)  y = Add(t, z)",
    {"x": normal(16, 1), "z": normal(1, 8, seed=3)}, c=normal(16, 1, seed=1))
add("least-joined", NARROW, "t = ReduceMin(x, axes)  y = Concat<axis=0>(c, t)", ROWS,
    axes=ints(1), c=3 * normal(8, 1, seed=1))
add("compared-with-a-far-scale", NARROW, "m = Greater(x, c)  y = Cast<to=1>(m)",
    between(0.1, 1) * np.sign(ROWS), c=np.where(OTHER > 0, 0, 1e4 * ROWS[::-1]))
# fmt: on


@pytest.fixture(autouse=True)
def _stop_runaways_early(monkeypatch):
    monkeypatch.setenv("QAIRT_COMPILE_MAX_GB", "1")


@pytest.mark.filterwarnings("ignore:The Concat .* joins unlike ranges")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_is_right_on_the_npu(case):
    source = model_of(case.body, case.inputs, **case.constants)
    with quantize(source, [case.inputs], act_precision=case.bits) as model:
        result = model(case.inputs, backend="HTP", verify="off")
    assert sqnr_db(on_cpu(source, case.inputs)["y"], result["y"]) > {8: 30, 16: 40}[case.bits]


@pytest.mark.parametrize(
    "name", ["slice-then-pad-8", "reciprocal-8", "log-16", "dilated-transposed-conv-8"]
)
def test_the_repair_needs_no_floating_point(name):
    case = CASES[name]
    source = model_of(case.body, case.inputs, **case.constants)
    with quantize(source, [case.inputs], act_precision=case.bits) as model:
        result = model(case.inputs, backend="HTP", verify="off", soc_details="chipset:QCS6490")
    assert sqnr_db(on_cpu(source, case.inputs)["y"], result["y"]) > 30


@pytest.mark.parametrize(
    ("name", "repair"),
    [("slice-then-pad-8", "rewrite-quantized"), ("log-16", "fit-quantized-ranges")],
)
def test_without_its_repair_a_faulty_node_is_refused(name, repair):
    case = CASES[name]
    source = model_of(case.body, case.inputs, **case.constants)
    model = quantize(source, [case.inputs], act_precision=case.bits)
    with pytest.raises(qairt.QairtError, match=f"Add '{repair}' to `repairs`"):
        qairt.compile(model, config=qairt.CompileConfig(backend="HTP", repairs=False))


def test_a_relu_of_nothing_but_negatives_gives_zeros():
    inputs = {"x": between(-3, 0)}
    model = quantize(model_of("y = Relu(x)", inputs), [inputs], act_precision=16)
    assert not model(inputs, backend="HTP", verify="off")["y"].any()


def test_a_sigmoid_from_another_quantizer_keeps_its_own_encoding():
    source = parse(
        "g (float[8,16] x) => (float[128] y) {"
        " q = QuantizeLinear(x, xs, mid)  d = DequantizeLinear(q, xs, mid)  s = Sigmoid(d)"
        " r = QuantizeLinear(s, ys, zero)  e = DequantizeLinear(r, ys, zero)  f = Reshape(e, n)"
        " o = QuantizeLinear(f, ys, zero)  y = DequantizeLinear(o, ys, zero) }",
        **scalars(xs=1e-4, ys=0.75 / 65535),
        mid=np.uint16(32768),
        zero=np.uint16(0),
        n=ints(128),
    )
    inputs = {"x": between(-1, 1)}
    result = qairt.convert(source)(inputs, backend="HTP", verify="off")
    assert sqnr_db(on_cpu(source, inputs)["y"], result["y"]) > 60


@pytest.mark.parametrize("bits", BOTH)
@pytest.mark.parametrize("backend", ["CPU", "HTP"])
def test_one_weight_serves_two_layers(backend, bits):
    inputs = {"x": ROWS}
    source = model_of("t = MatMul(x, w)  y = MatMul(t, w)", inputs, w=normal(16, 16))
    result = quantize(source, [inputs], act_precision=bits)(inputs, backend=backend, verify="off")
    assert sqnr_db(on_cpu(source, inputs)["y"], result["y"]) > 30
