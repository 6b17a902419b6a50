"""The models of the self-test: one for each repair, precision and way of running."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from qairt._core.tensors import Array, Values

_HEADER = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1, "local": 1]>'


class Case(NamedTuple):
    """A model in ONNX's text form. An input whose name starts with `w` is a random weight."""

    name: str
    text: str
    scale: float = 1.0
    """Of its random float inputs."""
    bits: tuple[int, int] | None = None
    """Of weights and activations, if it is to be calibrated."""
    measured: bool = False
    """Whether `convert` gets its inputs as samples."""
    compile: Mapping[str, Any] = {}
    call: Mapping[str, Any] = {}
    state: Mapping[str, str] | None = None
    verify: str = "always"

    def build(self) -> tuple[onnx.ModelProto, list[Values]]:
        """Give the model, and the inputs of three inferences."""
        model = onnx.parser.parse_model(f"{_HEADER} model {self.text}")
        graph, random = model.graph, np.random.default_rng(0)
        for weight in [value for value in graph.input if value.name.startswith("w")]:
            values = _draw(weight, random, 1.0)
            if values.dtype.kind == "f":
                values /= np.sqrt(values[0].size if values.ndim > 2 else len(values))
            graph.initializer.append(onnx.numpy_helper.from_array(values, weight.name))
            graph.input.remove(weight)
        inputs: list[Values] = [
            {x.name: _draw(x, random, self.scale) for x in graph.input} for _ in range(3)
        ]
        return model, inputs


def _draw(value: onnx.ValueInfoProto, random: np.random.Generator, scale: float) -> Array:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = [size.dim_value for size in tensor.shape.dim]
    if dtype.kind == "f":
        return (scale * random.standard_normal(shape)).astype(dtype)
    most = 100 if dtype.itemsize == 1 else 4
    return random.integers(-most if dtype.kind == "i" else 0, most, shape).astype(dtype)


def _on_rows(body: str, constants: str = "", width: int = 32) -> str:
    """Write a model from 8 rows of 32 floats to 8 rows of floats."""
    declared = f"<{constants}>" if constants else ""
    return f"(float[8,32] x) => (float[8,{width}] y) {declared} {{ {body} }}"


def _on_image(body: str, result: str, weights: str = "", constants: str = "") -> str:
    inputs = ", ".join(filter(None, ["float[1,4,12,12] x", weights]))
    declared = f"<{constants}>" if constants else ""
    return f"({inputs}) => (float[{result}] y) {declared} {{ {body} }}"


_LAST = "int64[1] last = {-1}"
_SCALE = "float s = {0.03125}"
_LAYERS = _on_image(
    "a = Conv<pads=[1,1,1,1]>(x, w1)  b = Relu(a)  y = Conv(b, w2)",
    "1,8,12,12",
    "float[16,4,3,3] w1, float[8,16,1,1] w2",
)

REPAIRS = (
    Case("inline-functions", _on_rows("y = Celu<alpha=2.0>(x)")),
    Case(
        "unroll-control-flow",
        """(float[4,16] x, float[16] first) => (float[16] last, float[4,16] y) {
          last, y = Scan<num_scan_inputs=1, body=step (float[16] sum, float[16] row)
            => (float[16] next, float[16] out) { next = Add(sum, row)  out = Relu(next) }>(first, x)
        }""",
    ),
    Case(
        "unroll-recurrent",
        """(float[4,1,8] x, float[1,48,8] w, float[1,48,16] wr) => (float[4,1,1,16] y)
        { y = GRU<hidden_size=16>(x, w, wr) }""",
    ),
    Case(
        "rewrite-attention",
        "(float[1,2,8,16] x) => (float[1,2,8,16] y) { y = Attention<is_causal=1>(x, x, x) }",
    ),
    Case(
        "keep-integer-weights",
        f"""(float[1,1024] x, int8[1024,256] w) => (float[1,256] y) <{_SCALE}>
        {{ d = DequantizeLinear(w, s)  y = MatMul(x, d) }}""",
        compile={"keep_integer_weights": True},
    ),
    Case("rewrite-elementwise", _on_rows("a = Erf(x)  y = Softsign(a)")),
    Case(
        "guard-logarithms",
        _on_rows("a = Mul(x, x)  b = Max(a, least)  y = Log(b)", "float least = {1e-10}"),
    ),
    Case(
        "reduce-angles",
        """(int64[8,1] step) => (float[8,4] y) <float[4] rate = {311.0, 97.3, 13.7, 1.1}>
        { t = Cast<to=1>(step)  a = Mul(t, rate)  y = Sin(a) }""",
    ),
    Case("rewrite-reductions", _on_rows("y = ReduceLogSumExp(x, last)", _LAST, width=1)),
    Case(
        "rewrite-normalization",
        _on_rows("y = LpNormalization<p=1>(x)"),
    ),
    Case(
        "rewrite-linear-algebra",
        """(float[2,8,16] x, float[16,4] w) => (float[8,2,4] y)
        { y = Einsum<equation="bij,jk->ibk">(x, w) }""",
    ),
    Case(
        "rewrite-convolution",
        _on_image("y = Conv<pads=[3,3,3,3]>(x, w)", "1,8,16,16", "float[8,4,3,3] w"),
    ),
    Case(
        "rewrite-pooling",
        _on_image("y = LpPool<kernel_shape=[2,2], strides=[2,2]>(x)", "1,4,6,6"),
    ),
    Case(
        "rewrite-resize",
        _on_image(
            'y = Resize<mode="linear", antialias=1>(x, , , size)',
            "1,4,5,5",
            "",
            "int64[4] size = {1,4,5,5}",
        ),
    ),
    Case(
        "rewrite-sampling",
        """(float[2,2,3] x) => (float[2,4,4,2] y) <int64[4] size = {2,1,4,4}>
        { y = AffineGrid(x, size) }""",
    ),
    Case("rewrite-fourier", "(float[2,16,1] x) => (float[2,16,2] y) { y = DFT(x) }"),
    Case(
        "rewrite-indexing",
        "(float[8,32] x, int64[6] rows) => (float[6,32] y) { t = Trilu(x)  y = Gather(t, rows) }",
    ),
    Case(
        "rewrite-layout",
        _on_rows('y = Pad<mode="wrap">(x, pads)', "int64[4] pads = {0,2,0,2}", width=36),
    ),
    Case("rewrite-integers", "(int32[8,32] x) => (int32[8,32] y) { a = Neg(x)  y = Sign(a) }"),
    Case("narrow-types", "(int16[8,32] x) => (int16[8,32] y) { y = Mul(x, x) }"),
    Case(
        "reduce-rank",
        "(float[2,2,2,3,4,5] x, float[3,4,5] w) => (float[2,2,2,3,4,5] y) { y = Mul(x, w) }",
    ),
    Case(
        "prevent-fusions",
        _on_image("a = Conv(x, w)  y = Tanh(a)", "1,8,10,10", "float[8,4,3,3] w"),
    ),
    Case(
        "fuse-norms",
        _on_rows(
            "a = Mul(x, x)  b = ReduceMean(a, last)  c = Add(b, e)  d = Sqrt(c)  y = Div(x, d)",
            f"{_LAST}, float e = {{1e-5}}",
        ),
        scale=1000,
    ),
    Case(
        "fuse-gelu",
        _on_rows(
            "a = Div(x, root)  b = Erf(a)  c = Add(b, one)  d = Mul(x, half)  y = Mul(d, c)",
            "float root = {1.41421356}, float one = {1.0}, float half = {0.5}",
        ),
    ),
    Case(
        "fuse-softmax",
        _on_rows("a = Exp(x)  b = ReduceSum(a, last)  y = Div(a, b)", _LAST),
        scale=5,
    ),
    Case(
        "clamp-masks",
        _on_rows(
            "c = Less(x, zero)  m = Where(c, huge, zero)  a = Add(x, m)  y = Softmax(a)",
            "float zero = {0.0}, float huge = {-3.4e38}",
        ),
    ),
    Case("scale-roots", _on_rows("y = ReduceL2(x, last)", _LAST, width=1), scale=1000),
    Case(
        "scale-sums",
        _on_rows(
            "a = Abs(x)  b = ReduceSum(a, last)  y = Div(b, n)",
            f"{_LAST}, float n = {{32.0}}",
            width=1,
        ),
        scale=5000,
    ),
    Case("split-factors", _on_rows("y = Div(x, n)", "float n = {1e6}"), scale=5000),
    Case(
        "rescale-measured",
        _on_rows("a = Mul(x, x)  b = Mul(a, x)  y = Div(b, n)", "float n = {1e4}"),
        scale=100,
        measured=True,
    ),
    Case(
        "rewrite-quantized",
        _on_rows("a = Relu(x)  y = CumSum(a, axis)", "int64 axis = {1}"),
        bits=(8, 8),
    ),
    Case(
        "fit-quantized-ranges",
        _on_rows("a = Abs(x)  b = Add(a, one)  y = Reciprocal(b)", "float one = {1.0}"),
        bits=(8, 8),
    ),
    Case(
        "unsign-activations",
        _on_rows(
            """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = Tanh(d)
            r = QuantizeLinear(a, s, z)  y = DequantizeLinear(r, s, z)""",
            f"{_SCALE}, int8 z = {{0}}",
        ),
    ),
    Case(
        "rewrite-qoperator",
        f"""(float[8,32] x, uint8[32,8] w) => (float[8,8] y)
        <{_SCALE}, float t = {{0.25}}, uint8 z = {{128}}, uint8 wz = {{50}}>
        {{ q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, s, wz, t, z)
           y = DequantizeLinear(p, t, z) }}""",
    ),
    Case(
        "drop-dynamic-quantization",
        f"""(float[8,32] x, int8[32,8] w) => (float[8,8] y) <{_SCALE}>
        {{ q, t, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)  f = Cast<to=1>(p)
           u = Mul(t, s)  y = Mul(f, u) }}""",
    ),
    Case(
        "expand-weights",
        f"""(float[8,32] x, int8[32,8] w) => (float[8,8] y) <{_SCALE}>
        {{ d = DequantizeLinear(w, s)  y = MatMul(x, d) }}""",
    ),
    Case("widen-float16", "(float16[8,32] x) => (float16[8,32] y) { a = Abs(x)  y = Sqrt(a) }"),
    Case("unfuse-microsoft", _on_rows("y = com.microsoft.QuickGelu(x)")),
    Case("replace-experimental", _on_rows("y = Affine<alpha=2.0, beta=0.5>(x)")),
)

_PRECISIONS = ((8, 8), (8, 16), (4, 8), (4, 16), (16, 16))
_PROFILES = ("burst", "high_performance", "balanced", "power_saver")
# These take long enough on an NPU for the call's own cost to matter little.
_CONVOLUTIONS = """(float[1,32,56,56] x, float[64,32,3,3] w1, float[64,64,3,3] w2)
  => (float[1,64,52,52] y) { a = Conv(x, w1)  b = Relu(a)  y = Conv(b, w2) }"""
_PRODUCTS = """(float[128,512] x, float[512,1024] w1, float[1024,512] w2) => (float[128,512] y)
  { a = MatMul(x, w1)  b = Gelu(a)  y = MatMul(b, w2) }"""

CASES = (
    *REPAIRS,
    Case("fp16", _LAYERS),
    *(Case(f"w{bits[0]}a{bits[1]}", _LAYERS, bits=bits) for bits in _PRECISIONS),
    Case(
        "state",
        """(float[1,32] x, float[1,32] h, float[32,32] w) => (float[1,32] y, float[1,32] next)
        { a = MatMul(h, w)  y = Add(a, x)  next = Tanh(y) }""",
        state={"next": "h"},
    ),
    Case(
        "stages",
        """(float[16,3,3] x, float[3,3] w) => (float[16] y)
        { a = MatMul(x, w)  b = Det(a)  y = Tanh(b) }""",
        compile={"allow_cpu_fallback": True},
    ),
    Case("guard", _LAYERS, verify="auto"),
    Case("shared-buffers", _LAYERS, call={"memory_custom_config": {"mem_type": "shared_buffer"}}),
    Case("shared-spill-fill", _LAYERS, call={"shared_spill_fill_mb": 8}),
    Case("convolutions-fp16", _CONVOLUTIONS),
    Case("products-fp16", _PRODUCTS),
    Case("products-w8a16", _PRODUCTS, bits=(8, 16)),
    *(Case(name, _CONVOLUTIONS, bits=(8, 8), call={"perf_profile": name}) for name in _PROFILES),
)
