"""For each repair, graphs that need it. They reach beyond ONNX's own cases, whose data is tame."""

import itertools
from typing import NamedTuple

import numpy as np

from tests.operators.building import floats, ints, model_of
from tests.support.graphs import normal

_RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    repair: str
    body: str
    inputs: dict
    options: dict
    without: str | None
    """What happens with repairs off: "refused", "wrong", or None if the provider copes."""

    def model(self):
        return model_of(self.body, self.inputs, **self.options)


CASES: dict[str, Case] = {}


def add(repair, name, body, inputs, without="refused", **options):
    if not isinstance(inputs, dict):
        inputs = {"x": inputs}
    CASES[f"{repair}:{name}"] = Case(repair, body, inputs, options, without)


def noise(*shape, scale=1.0):
    """Values that fp16 holds exactly, so that comparisons come out alike on both sides."""
    return (_RANDOM.standard_normal(shape) * scale).astype(np.float16).astype(np.float32)


def whole(low, high, *shape, dtype=np.int64):
    return _RANDOM.integers(low, high, shape, endpoint=True).astype(dtype)


def span(low, high):
    return np.linspace(low, high, 65).astype(np.float16).astype(np.float32)


# fmt: off
_ = "inline-functions"
add(_, "celu", "y = Celu<alpha=2.0>(x)", noise(3, 4))
add(_, "reduce-l1", "y = ReduceL1(x, axes)", noise(3, 4), axes=ints(1))
add(_, "loss", "y = SoftmaxCrossEntropyLoss(x, t)", {"x": noise(3, 5), "t": ints(0, 4, 2)},
    without=None)

_ = "unroll-control-flow"
add(_, "if", """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
    y = If(c) <then_branch = a () => (float[3] p) { p = Relu(x) },
               else_branch = b () => (float[3] q) { q = Neg(x) }>""",
    floats(1, -4, 2), zero=np.float32(0), without=None)
add(_, "scan", """y, z = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1],
    scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],
    body = b (float[2] a, float[2] e) => (float[2] n, float[2] o)
    { m = Mul(a, k)  n = Add(m, e)  o = Tanh(n) }>""",
    {"s": noise(2), "x": noise(2, 5)}, outputs="y, z", k=floats(0.5, -1))
add(_, "loop", """y, z = Loop(n, go, x) <body = b (int64 i, bool c, float[2] a)
    => (bool d, float[2] o, float[2] p)
    { d = Less(i, last)  r = Gather(w, i)  o = Add(a, r)  p = Neg(o) }>""",
    noise(2), outputs="y, z", n=np.int64(9), go=np.True_, last=np.int64(2), w=noise(9, 2))

_ = "rewrite-elementwise"
add(_, "erf", "y = Erf(x)", np.append(span(-5, 5), floats(-6e4, 300)))
add(_, "erf-of-opset-9", "e = Erf(x)  y = Unsqueeze<axes=[0]>(e)", noise(4), opset=9)
for function, data in {
    "Asin": span(-1, 1), "Acos": span(-1, 1), "Sinh": span(-8, 8), "Cosh": span(-8, 8),
    "Asinh": span(-4, 4) ** 7, "Acosh": span(1, 8) ** 5, "Atanh": span(-0.99, 0.99),
    "Tan": span(-8, 8), "Softsign": span(-4, 4) ** 7, "Shrink": span(-2, 2),
}.items():
    add(_, function.lower(), f"y = {function}(x)", data)
for function in ("Exp", "Softplus", "Atan"):
    add(_, function.lower(), f"y = {function}(x)", floats(-6e4, -100, -1, 0.3, 1), without="wrong")
add(_, "fmod", "y = Mod<fmod=1>(x, d)", {"x": floats(2047, -7.5, 9), "d": floats(23, 2, -4)})
add(_, "pow", "y = Pow(x, e)", {"x": floats(2, -3), "e": ints(5, 3)})
add(_, "negative-zero", "n = Neg(x)  y = Pow(n, e)", floats(0, 1, -2), e=np.float32(2),
    without="wrong")
add(_, "tiny-power", "y = Pow(x, e)", {"x": floats(1e-3, -0.0, 0, -2), "e": floats(20, 2, 0, 3)},
    without="wrong")
add(_, "clip", "y = Clip(x, a, b)", {"x": noise(9), "a": np.array(0, "f"), "b": np.array(1, "f")})
add(_, "slope-along-a-line", "c = Conv<pads=[1,1]>(x, w)  y = PRelu(c, s)", normal(1, 8, 8),
    w=normal(8, 8, 3), s=normal(8))
add(_, "hard-sigmoid", "c = Conv(x, w)  p = Mul(c, x)  y = HardSigmoid(p)", normal(1, 9, 12, 14),
    w=normal(9, 9, 1, 1) / 3)
add(_, "inverse-root", "y = Pow(x, e)", floats(0.01, 4, 900), e=np.float32(-0.5), without=None)

_ = "guard-logarithms"
for name, (body, data) in {
    "floored-square": ("q = Mul(x, x)  m = Max(q, c)", floats(0, 1e-4, -0.01, 3, 300)),
    "raised-square": ("q = Mul(x, x)  m = Add(q, c)", floats(0, 1e-5, -1e-4, 3, 300)),
    "clipped": ("m = Clip(x, c)", floats(0, -1, 1e-4, 3)),
    "raised": ("m = Add(c, x)", floats(0, 1e-4, 3)),
    "softmax": ("m = Softmax(x)", floats(0, -1, -25)),
}.items():
    add(_, name, f"{body}  y = Log(m)", data, without="wrong", c=np.float32(1e-10))
add(_, "zero", "l = Log(x)  y = Max(l, c)", floats(0, 0.5, 3), without="wrong", c=np.float32(-100))
add(_, "sigmoid", "s = Sigmoid(x)  y = Log(s)", floats(-9, -8, 0, 4), without="wrong")

_ = "reduce-angles"
FREQUENCIES = np.geomspace(1, 1e-4, 64, dtype=np.float32)
add(_, "time-step", "a = Mul(x, f)  y = Sin(a)", floats([999], [37.5]), without="wrong",
    f=FREQUENCIES)
add(_, "rotary", """a = MatMul(f, x)  t = Transpose(a)  c = Concat<axis=1>(t, t)  y = Cos(c)""",
    floats([0, 5, 500, 777]), without="wrong", f=FREQUENCIES[:, None])
add(_, "phase", "s = Mul(x, k)  a = Div(s, f)  p = Add(a, f)  y = Sin(p)", floats([0.75]),
    without="wrong", k=np.float32(1000), f=np.geomspace(1, 100, 16, dtype=np.float32))

_ = "prevent-fusions"
IMAGE, MIXER = normal(1, 9, 12, 14), normal(9, 9, 1, 1) / 3
add(_, "offsets", "a = Add(x, c)  y = Mul(a, k)", normal(4, 10), c=normal(10), k=np.float32(3))
add(_, "condition", "g = Less(x, k)  c = Cast<to=1>(g)  y = Mul(c, z)",
    {"x": normal(8, 1, 4, 3), "z": normal(8, 1, 1, 3, seed=1)}, k=np.float32(0))
add(_, "softmax", "m = Mul(x, k)  y = Softmax<axis=0>(m)", normal(3, 4), k=np.float32(2))
add(_, "tanh", "m = MatMul(x, w)  y = Tanh(m)", normal(8, 16) / 20, without="wrong",
    w=normal(16, 16) / 4)
for name, (body, weights) in {
    "border-then-mean": ("p = Pad(c, n)  y = GlobalAveragePool(p)", {}),
    "border-then-transpose": ("p = Pad(c, n)  y = ConvTranspose(p, v)", {}),
    "filling-then-conv": ("p = Pad(c, n, k)  y = Conv(p, v)", {}),
    "joined-then-conv": ("p = Concat<axis=3>(z, c)  y = Conv(p, v)",
                         {"z": np.ones((1, 9, 12, 2), "f")}),
    "two-borders": ("p = Pad(c, n)  y = Pad(p, n, k)", {}),
    "crop": ("p = Slice(c, i, j, a)  y = Conv(p, v)", {"a": ints(2)}),
    "crop-then-border": ("p = Slice(c, i, j, a)  y = Pad(p, n)", {"a": ints(2)}),
    "turned-crop": ("""t = Transpose<perm=[0,2,3,1]>(c)  s = Slice(t, i, j, i)
        p = Transpose<perm=[0,3,1,2]>(s)  y = Conv(p, v)""", {}),
    "lost-factor": ("p = Conv<group=9>(c, d)  y = Mul(p, f)",
                    {"d": normal(9, 1, 1, 9), "f": floats([5])}),
}.items():
    add(_, name, f"c = Conv(x, w)  {body}", IMAGE, w=MIXER, v=normal(9, 9, 2, 2),
        n=ints(0, 0, 0, 2, 0, 0, 0, 0), k=np.float32(1.5), i=ints(1), j=ints(-1), **weights)
add(_, "overflowing-weights", "c = Conv(x, w)  y = Mul(c, k)", IMAGE / 100, w=MIXER * 1000,
    k=np.float32(500))

_ = "rewrite-reductions"
add(_, "length-of-one", "y = ReduceL2(x, axes)", floats([515], [-3]), without="wrong", axes=ints(1))
add(_, "one-class", "y = Softmax(x)", floats([1], [-3]), without=None)
add(_, "product", "y = ReduceProd<keepdims=0>(x, axes)", noise(3, 2, 5) / 2, axes=ints(0, -1))
add(_, "log-sum-exp", "y = ReduceLogSumExp<axes=[1]>(x)", noise(2, 9, scale=40), opset=13)
add(_, "confident-log-softmax", "y = LogSoftmax(x)", floats(0, -30, -100))
add(_, "long-log-softmax", "y = LogSoftmax(x)", np.zeros((1, 70_000), np.float32))
add(_, "last-index", "y = ArgMax<select_last_index=1>(x)", floats(1, 3, 3, 0))
add(_, "hardmax", "y = Hardmax<axis=0>(x)", noise(3, 4))
add(_, "cumsum", "y = CumSum<exclusive=1, reverse=1>(x, axis)", noise(4, 3), axis=np.int64(0))
add(_, "cumprod", "y = CumProd<exclusive=1>(x, axis)", noise(2, 7), axis=np.int64(-1), opset=26)
add(_, "tied-top-k", "y, i = TopK(x, k)", whole(0, 5, 3, 200, dtype="f"), outputs="y, i",
    k=ints(70))
add(_, "smallest", "y, i = TopK<largest=0, axis=0>(x, k)", noise(9, 2),
    outputs="y, i", k=ints(4))
add(_, "tied-long-top-k", "y, i = TopK(x, k)", (np.arange(70_000) % 23_000 == 7).astype("f"),
    outputs="y, i", k=ints(4))

_ = "rewrite-normalization"
add(_, "layer", "y, m, s = LayerNormalization<axis=1>(x, g, b)", noise(2, 3, 4),
    outputs="y, m, s", g=noise(3, 4), b=noise(3, 4))
add(_, "broadcast-gain", "y = LayerNormalization<axis=1>(x, g)", noise(2, 3, 4), g=noise(3, 1))
add(_, "rms", "y = RMSNormalization<axis=1>(x, g)", noise(2, 3, 4), g=noise(3, 4), opset=23)
add(_, "batch", "y = BatchNormalization(x, g, b, m, v)", {"x": noise(2, 3, 4), "g": noise(3)},
    b=noise(3), m=noise(3), v=floats(1, 2, 0.5))
add(_, "group", "y = GroupNormalization<num_groups=2>(x, g, b)", noise(1, 4, 2, 3, 2),
    g=noise(4), b=noise(4))
add(_, "row-of-one", "y = LayerNormalization(x, g, b)", normal(3, 1), without=None, g=floats(2),
    b=floats(3))
add(_, "unit-of-one", "y = LpNormalization(x)", floats([1e-6], [-3], [0]), without=None)
add(_, "l1", "y = LpNormalization<p=1>(x)", noise(2, 64, scale=1000))

_ = "rewrite-indexing"
add(_, "gather-elements", "y = GatherElements<axis=1>(x, i)",
    {"x": noise(2, 5), "i": whole(-5, 4, 2, 6)})
add(_, "scatter-nd", "y = ScatterND(x, i, u)", {"x": noise(3, 4), "i": ints([-1, -2], [0, 1])},
    u=noise(2))
add(_, "scatter-add", 'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
    {"x": noise(3, 4), "i": whole(-4, 3, 2, 5), "u": noise(2, 5)})
add(_, "gather-nd", "y = GatherND<batch_dims=1>(x, i)",
    {"x": noise(2, 3, 4, 2), "i": whole(-3, 2, 2, 5, 2)})
add(_, "one-hot", "y = OneHot<axis=0>(x, n, v)", ints(0, -1, 7), n=np.int64(4), v=floats(2, 5))
add(_, "trilu", "y = Trilu<upper=0>(x, k)", noise(2, 3, 4), k=np.int64(1))
add(_, "reverse-sequence", "y = ReverseSequence(x, n)", {"x": noise(4, 3, 2), "n": ints(4, 1, 3)})
add(_, "cache", 'y = TensorScatter<mode="circular">(x, u, at)',
    {"x": noise(2, 2, 4, 3), "u": noise(2, 2, 2, 3), "at": ints(3, 1)}, opset=24)

_ = "rewrite-layout"
for mode in ("edge", "wrap"):
    add(_, mode, f'y = Pad<mode="{mode}">(x, p)', noise(1, 2, 3, 4), p=ints(0, 0, 1, 2, 0, 0, 2, 0))
add(_, "crop", "y = Pad(x, p, v, axes)", noise(3, 4), p=ints(-1, 2), v=floats(7)[0], axes=ints(1))
add(_, "trailing", "p = Pad(x, n)  y = Mul(p, p)", noise(24, 33), n=ints(0, 0, 0, 1))
add(_, "trailing-output", "a = Add(x, c)  y = Pad(a, n)", normal(1, 7, 2, 3), c=floats(2),
    n=ints(0, 0, 2, 0, 0, 0, 1, 1))
add(_, "tile-of-one", "t = Tile(x, n)  y = Mul(t, k)", floats([1], [2]), n=ints(2, 3), k=floats(3))
add(_, "integer-pad", "y = Pad(x, p)", whole(-9, 9, 2, 2), p=ints(1, 0, 0, 2))
add(_, "empty-part", "a, b = Split(x, n)  y = Neg(a)", noise(3), n=ints(3, 0))
add(_, "crd", 'y = SpaceToDepth<blocksize=2, mode="CRD">(x)', noise(2, 3, 4, 6), opset=28)

_ = "rewrite-linear-algebra"
add(_, "outer-product", "u = Unsqueeze(x, a)  y = MatMul(u, w)", normal(32), without=None,
    a=ints(1), w=floats(2))
add(_, "gemm", "y = Gemm<alpha=0.5, beta=2.0, transA=1>(x, w, c)", noise(3, 2), w=noise(3, 4),
    c=noise(2, 1))
for equation, shapes in {
    "bhwc,hkc->bhwk": [(2, 3, 4, 5), (3, 6, 5)],
    "...ii,...j": [(2, 3, 3), (1, 5)],
    "ab,bc,cd->da": [(2, 3), (3, 4), (4, 5)],
    "abc,ab->b": [(2, 3, 4), (1, 3)],
}.items():
    operands = {f"x{index}": noise(*shape) for index, shape in enumerate(shapes)}
    add(_, equation, f'y = Einsum<equation="{equation}">({", ".join(operands)})', operands,
        without=None)

_ = "rewrite-pooling"
for name, (node, shape) in {
    "padded-mean": ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>", (35, 34)),
    "counted-pad": ("AveragePool<kernel_shape=[7,7], pads=[3,3,3,3], count_include_pad=1>", (8, 8)),
    "ceil-mean": ("AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>", (8,)),
    "same-mean": ('AveragePool<kernel_shape=[2,2], auto_pad="SAME_UPPER">', (6, 6)),
    "dilated-mean": ("AveragePool<kernel_shape=[2,2,2], dilations=[2,1,2]>", (4, 4, 4)),
    "lp": ('LpPool<kernel_shape=[2,2], p=3, auto_pad="SAME_UPPER">', (5, 5)),
    "volume-max": ("MaxPool<kernel_shape=[3,3,3], pads=[1,1,1,1,1,1], strides=[2,2,2]>", (4, 5, 6)),
    "ceil-max": ("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>", (6, 6)),
    "thin-max": ("MaxPool<kernel_shape=[4,1], strides=[2,2]>", (28, 23)),
    "global-lp": ("GlobalLpPool<p=3>", (3, 3)),
}.items():
    add(_, name, f"y = {node}(x)", noise(1, 2, *shape) - 2)
for name, (node, shape) in {
    "sliding-mean": ("AveragePool<kernel_shape=[1,2]>", (21, 4)),
    "wide-mean": ("AveragePool<kernel_shape=[8,8], strides=[8,8]>", (20, 40)),
    "wide-max": ("MaxPool<kernel_shape=[7,7], strides=[2,2]>", (9, 40)),
    "shifted-max": ("MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]>", (12, 8)),
}.items():
    add(_, name, f"y = {node}(x)", normal(1, 2, *shape) - 1)
add(_, "pad-then-mean", "p = Pad(x, n)  y = AveragePool<kernel_shape=[2,2]>(p)", noise(1, 2, 5, 5),
    n=ints(0, 0, 1, 1, 0, 0, 1, 1))
add(_, "unpool", """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)""", noise(2, 3, 4, 6), outputs="y, i")

_ = "rewrite-convolution"
add(_, "wide-stride", 'y = Conv<auto_pad="SAME_UPPER", strides=[3,3]>(x, w)', noise(1, 2, 6, 6),
    w=noise(2, 2, 1, 1))
add(_, "wide-padding", "y = Conv<pads=[2,0]>(x, w)", noise(1, 2, 9), w=noise(2, 2, 2))
add(_, "pad-then-conv", "p = Pad(x, n)  y = Conv(p, w)", noise(1, 2, 9), w=noise(2, 2, 2),
    n=ints(0, 0, 2, 0, 0, 0))
add(_, "one-window", "y = Conv<pads=[1,1], strides=[3]>(x, w)", noise(1, 2, 4), w=noise(2, 2, 4))
for name, (settings, image, kernel) in {
    "idle-stride": ("strides=[1,2]", (7, 5, 1), (8, 7, 1, 1)),
    "one-dilated-window": ("dilations=[2], pads=[1,0]", (3, 2), (4, 3, 2)),
    "short-row": ("pads=[3,3]", (8, 16), (8, 8, 7)),
    "one-pixel": ("pads=[8,8]", (1, 1), (3, 1, 9)),
    "nine-by-nine": ("group=32, strides=[2,2]", (32, 17, 18), (32, 1, 9, 9)),
    "strided-factors": ("group=40, strides=[2]", (40, 40), (40, 1, 1)),
}.items():
    add(_, name, f"y = Conv<{settings}>(x, w)", normal(1, *image), w=normal(*kernel))
add(_, "wide-padding-second", "c = Conv(x, w)  y = Conv<pads=[2,2]>(c, w)", normal(1, 9, 8),
    w=normal(9, 9, 2))
add(_, "one-channel", "y = Conv<strides=[3,3]>(x, w, b)", noise(1, 1, 9, 8), w=noise(1, 1, 3, 3),
    b=noise(1))
add(_, "strided-depthwise", "y = Conv<group=4, strides=[2,2], dilations=[2,2]>(x, w)",
    noise(1, 4, 9, 8), w=noise(4, 1, 3, 3))
add(_, "depthwise-transpose", "y = ConvTranspose<group=4, strides=[2,2]>(x, w)", noise(1, 4, 5, 6),
    w=noise(4, 1, 5, 5))
add(_, "dilated", "y = ConvTranspose<dilations=[2,3], pads=[1,0,0,1]>(x, w)", noise(1, 2, 3, 3),
    w=noise(2, 3, 2, 3))
add(_, "extended", "y = ConvTranspose<strides=[3,2], output_padding=[1,1]>(x, w, b)",
    noise(1, 2, 3, 3), w=noise(2, 3, 3, 3), b=noise(3))
add(_, "fold", "y = Col2Im<strides=[2,2], pads=[1,0,1,0]>(x, image, block)", noise(2, 12, 6),
    image=ints(6, 5), block=ints(3, 2))

_ = "rewrite-resize"
for coordinates, rounding in itertools.product(
    ("half_pixel", "asymmetric", "align_corners"), ("ceil", "round_prefer_floor")
):
    add(_, f"{coordinates}-{rounding}", f"""y = Resize<nearest_mode="{rounding}",
        coordinate_transformation_mode="{coordinates}">(x, , , n)""", noise(1, 2, 6, 8),
        n=ints(1, 2, 9, 5))
add(_, "pixels", "y = Resize(x, , , n)", noise(1, 16, 6, 8), n=ints(1, 16, 9, 5))
add(_, "near-tie", "y = Resize(x, , , n)", noise(1, 2, 1, 286), n=ints(1, 2, 1, 169))
add(_, "doubling", "y = Resize(x, , s)", noise(1, 2, 3, 4), s=floats(1, 1, 2, 2))
add(_, "rounded-size", 'y = Resize<mode="linear">(x, , s)', noise(1, 2, 7, 9),
    s=floats(1, 1, 0.6, 1.5))
add(_, "antialias", 'y = Resize<mode="cubic", antialias=1>(x, , , n)', noise(1, 2, 12, 9),
    n=ints(1, 2, 5, 4))
add(_, "volume", 'y = Resize<mode="linear">(x, , s)', noise(1, 2, 2, 3, 4), s=floats(1, 1, 2, 2, 2))

_ = "rewrite-sampling"
add(_, "affine", "y = AffineGrid(x, n)", noise(2, 2, 3), n=ints(2, 1, 4, 5))
for mode, padding, lengths in [
    ("nearest", "zeros", (4, 4)), ("cubic", "reflection", (4, 5)), ("linear", "border", (3, 4, 2)),
]:
    add(_, mode, f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, g)',
        {"x": noise(2, 3, *lengths), "g": whole(-12, 12, 2, *lengths, len(lengths), dtype="f") / 8})

_ = "rewrite-fourier"
add(_, "dft", "y = DFT<inverse=1>(x, n, axis)", noise(2, 6, 3, 2), n=np.int64(8), axis=np.int64(1))
add(_, "stft", "y = STFT(x, hop, w)", noise(2, 800, 1), hop=np.int64(160),
    w=np.hanning(400).astype("f"))

_ = "unroll-recurrent"
for name, (node, gates) in {
    "lstm": ("y, h, c = LSTM<hidden_size=8{}>(x, w, r, b, {}, h0, h0)", 4),
    "peepholes": ("y, h, c = LSTM<hidden_size=8, clip=2.0{}>(x, w, r, b, {}, h0, h0, p)", 4),
    "gru": ("y, h = GRU<hidden_size=8, linear_before_reset=1{}>(x, w, r, b, {}, h0)", 3),
    "gru-reset-first": ("y, h = GRU<hidden_size=8{}>(x, w, r, b, {}, h0)", 3),
    "rnn": ("y, h = RNN<hidden_size=8{}>(x, w, r, b, {}, h0)", 1),
}.items():
    for ways, direction, lengths in [(1, "", ""), (2, ', direction="bidirectional"', "n")]:
        data = {"x": noise(12, 2, 5), "h0": noise(ways, 2, 8)}
        data |= {"n": ints(12, 7, dtype="i4")} if lengths else {}
        add(_, f"{name}-{ways}", node.format(direction, lengths), data,
            without="refused" if lengths else None,
            outputs=node.partition(" =")[0], w=noise(ways, gates * 8, 5) / 2, p=noise(ways, 24),
            r=noise(ways, gates * 8, 8) / 4, b=noise(ways, gates * 16))

_ = "rewrite-attention"
_HEADS = {"q": noise(2, 4, 3, 8), "k": noise(2, 2, 5, 8), "v": noise(2, 2, 5, 6)}
add(_, "window", "y = Attention<is_causal=1, left_window_size=1>(q, k, v)", _HEADS, opset=25)
add(_, "mask", "y = Attention<softcap=2.0>(q, k, v, m)",
    _HEADS | {"m": np.tril(np.ones((3, 5), bool), -1)}, opset=23)

# Conversion does these, whatever `repairs` says.
_ = "unfuse-microsoft"
add(_, "packed", "y = com.microsoft.Attention<num_heads=2>(x, w, b, m)",
    {"x": noise(2, 4, 8), "m": ints([1, 1, 1, 0], [1, 1, 0, 0], dtype="i4")},
    w=noise(8, 24) / 3, b=noise(24), without=None)
add(_, "causal", "y, p = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, n, c)",
    {"x": noise(1, 3, 8), "n": ints(4, dtype="i4"), "c": noise(2, 1, 2, 2, 4)}, outputs="y, p",
    w=noise(8, 24) / 3, b=noise(24), without=None)
add(_, "multi-head", "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b, , s)",
    {"q": noise(2, 3, 8), "k": noise(2, 5, 8), "v": noise(2, 5, 4), "s": noise(1, 2, 3, 5)},
    b=noise(20), without=None)
add(_, "rotary", "y = com.microsoft.RotaryEmbedding<interleaved=1>(x, at, c, s)",
    {"x": noise(1, 3, 16), "at": ints(2)}, c=noise(8, 4), s=noise(8, 4), without=None)
for name, (node, weights) in {
    "BiasGelu": ("(x, a)", {}),
    "FastGelu": ("(x, a)", {}),
    "QuickGelu": ("(x)", {}),
    "SkipLayerNormalization": ("(x, x, a, b, b)", {}),
    "SkipSimplifiedLayerNormalization": ("(x, x, a)", {}),
    "FusedMatMul": ("<alpha=0.5, transB=1>(x, w)", {"w": noise(5, 8)}),
}.items():
    add(_, name, f"y = com.microsoft.{name}{node}", noise(2, 3, 8, scale=3), without=None,
        a=noise(8), b=noise(8), **weights)
add(_, "FusedConv", """y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.2],
    pads=[1,1,1,1]>(x, w, b)""", noise(1, 2, 4, 4), w=noise(3, 2, 3, 3), b=noise(3), without=None)
add(_, "FusedGemm", 'y = com.microsoft.FusedGemm<activation="Relu", transB=1>(x, w, b)',
    noise(2, 4), w=noise(3, 4), b=noise(3), without=None)
add(_, "EmbedLayerNormalization",
    "y, n = com.microsoft.EmbedLayerNormalization(t, s, words, places, kinds, a, b, m)",
    {"t": whole(0, 9, 2, 4, dtype="i4"), "s": whole(0, 1, 2, 4, dtype="i4"),
     "m": ints([1, 1, 1, 0], [1, 1, 0, 0], dtype="i4")}, outputs="y, n",
    words=noise(10, 8), places=noise(6, 8), kinds=noise(2, 8), a=noise(8), b=noise(8), without=None)

_ = "rewrite-integers"
_LARGE = {"x": ints(2**30 + 7, -40_001, 5, -9, dtype="i4"), "d": ints(11, 7, -3, -3, dtype="i4")}
add(_, "mod", "y = Mod(x, d)", _LARGE)
add(_, "fmod", "y = Mod<fmod=1>(x, d)", _LARGE)
add(_, "unary", "a = Neg(x)  b = Sign(d)  c = Relu(a)  y = Sub(c, b)", _LARGE)
add(_, "square", "y = Pow(x, two)", ints(-3001, 46_340, dtype="i4"), two=np.int32(2))
add(_, "mean", "y = ReduceMean(x)", ints(5001, -2, 8, dtype="i4"))
add(_, "matmul", "y = MatMul(x, w)", whole(-999, 999, 2, 3, dtype="i4"),
    w=whole(-99, 99, 3, 4, dtype="i4"))
add(_, "to-bool", "y = Cast<to=9>(x)", ints(-1, 0, 256, dtype="i4"))
add(_, "pixels", "f = Cast<to=1>(x)  y = Mul(f, k)", ints(0, 2, 255, dtype="u1"), k=floats(0.5))
add(_, "truths", "e = Equal(x, z)  y = ReduceMin(e, axes)",
    {"x": noise(6, 2) > 0, "z": noise(6, 2) > 0}, axes=ints(1))

_ = "narrow-types"
for dtype in ("int8", "uint8", "int16"):
    limits = np.iinfo(dtype)
    add(_, f"wrapping-{dtype}", "s = Add(x, z)  p = Mul(s, z)  d = Sub(p, x)  y = Sub(d, z)",
        {name: whole(limits.min, limits.max, 24, dtype=dtype) for name in "xz"})
add(_, "short-cast", "s = Cast<to=3>(x)  y = Cast<to=7>(s)", ints(300, -129, 5, 70_000))
add(_, "int64", "t = Transpose(x)  c = Min(t, most)  y = Add(c, c)", whole(-10**9, 10**9, 2, 3),
    most=ints(2**63 - 1), without=None)
add(_, "float64", "s = Softmax(x)  y = Max(s, x)", noise(2, 3).astype(np.float64))
add(_, "image", "t = Transpose<perm=[2,0,1]>(x)  y = Cast<to=1>(t)",
    whole(0, 255, 4, 4, 3, dtype="u1"))

_ = "reduce-rank"
add(_, "broadcast-choice", "m = Less(x, c)  y = Where(m, c, x)", normal(2, 3, 4, 2, 2),
    without=None, c=floats(0.5))
_SIX = noise(2, 2, 3, 2, 3, 4)
add(_, "relu-transpose", "r = Relu(x)  y = Transpose<perm=[0,1,4,5,2,3]>(r)", _SIX)
add(_, "full-reversal", "y = Transpose(x)", _SIX)
add(_, "window-partition", "w = Reshape(x, a)  t = Transpose<perm=[0,1,3,2,4,5]>(w)  "
    "y = Reshape(t, b)", noise(2, 4, 6, 3), a=ints(2, 2, 2, 3, 2, 3), b=ints(-1, 4, 3),
    without=None)
add(_, "alternating-broadcast", "y = Mul(x, w)", _SIX, w=noise(2, 1, 3, 1, 3, 1))
add(_, "rank-5", "t = Tanh(x)  s = Sign(t)  m = Max(s, x)  y = MatMul(m, w)", _SIX[0],
    w=noise(4, 2))
add(_, "batched-matmul", "y = MatMul(x, w)", _SIX, w=noise(3, 1, 4, 2))
add(_, "axes", "s = Softmax<axis=2>(x)  c = Concat<axis=-2>(s, x)  a, b = Split<axis=5, "
    "num_outputs=2>(c)  g = Gather<axis=1>(a, i)  y = ReduceMean<keepdims=0>(g, axes)", _SIX,
    outputs="y, b", i=ints(1, 0, 1), axes=ints(0, 2, 3))
add(_, "slice-pad-tile", "s = Slice(x, a, b, axes)  p = Pad(s, n)  y = Tile(p, r)", _SIX,
    a=ints(1, 0), b=ints(3, -1), axes=ints(2, -1), n=ints(0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0),
    r=ints(2, 1, 1, 2, 1, 1))
add(_, "volume-norm", "n = InstanceNormalization(x, g, g)  y = GlobalMaxPool(n)", _SIX[0],
    g=noise(3))
# fmt: on
