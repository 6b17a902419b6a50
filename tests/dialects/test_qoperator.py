"""Files in which `quantize_static` has written operators on integers."""

import functools
import types

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

import qairt
from tests.dialects.files import (
    assert_close,
    assert_runs_on_npu,
    in_microsoft_domain,
    list_operators,
    quantize_dynamically,
    quantize_to_operators,
    run_normalized,
)
from tests.operators.building import floats, ints
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

SAMPLES = [{"x": normal(1, 3, 8, 8, seed=seed)} for seed in range(4)]


def residual():
    return parse(
        "g (float[1,3,8,8] x) => (float[1,3,8,8] y)"
        "{ c = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(c)  y = Add(r, x) }",
        w=normal(3, 3, 3, 3) / 4,
        b=normal(3),
    )


def everything(opset):
    return parse(
        """g (float[1,3,8,8] x) => (float[1,6] y, float[1,8,4,4] z, int64[1] best) {
            c = Conv<pads=[1,1,1,1]>(x, w, b)  l = LeakyRelu<alpha=0.2>(c)  s = Sigmoid(l)
            m = Mul(l, s)  p = Pad(m, pads, fill)  t = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p)
            u = Resize<mode="nearest">(t, none, twice)
            a = AveragePool<kernel_shape=[2,2], strides=[2,2]>(u)  h, k = Split<axis=1>(a)
            e = Where(pick, h, k)  z = Concat<axis=1>(t, e, k)  g = GlobalAveragePool(z)
            f = Flatten(g)  d = Gemm<transB=1>(f, fc, bias)  n = MatMul(d, square)
            y = Softmax(n)  best = ArgMax<axis=1, keepdims=0>(n) }""",
        opset,
        w=normal(4, 3, 3, 3) / 4,
        b=normal(4),
        pads=ints(0, 0, 1, 1, 0, 0, 0, 0),
        fill=np.float32(0.5),
        none=floats(),
        twice=floats(1, 1, 2, 2),
        pick=normal(1, 2, 4, 4) > 0,
        fc=normal(6, 8) / 2,
        bias=normal(6),
        square=normal(6, 6) / 2,
    )


@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (11, {}),
        (13, {"per_channel": True}),
        (13, {"per_channel": True, "weight_type": QuantType.QUInt8}),
        (17, {"activation_type": QuantType.QInt8}),
    ],
)
def test_every_operator_that_the_quantizer_writes_runs_on_the_npu(opset, options, tmp_path):
    # Some CPUs saturate on weights of the full range.
    options = options | {"reduce_range": True, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    proto = quantize_to_operators(everything(opset), SAMPLES, tmp_path, **options)
    kinds = "Conv LeakyRelu Sigmoid Mul AveragePool Where Concat GlobalAveragePool MatMul Softmax"
    assert {"QGemm", *(f"QLinear{kind}" for kind in kinds.split())} <= list_operators(proto)
    assert_close(on_cpu(proto, SAMPLES[0]), run_normalized(proto, SAMPLES[0]), 35)
    assert_runs_on_npu(proto, SAMPLES[0], 25)


def test_it_stays_on_integers_under_its_own_names(tmp_path):
    proto = quantize_to_operators(residual(), SAMPLES, tmp_path)
    assert_runs_on_npu(proto, SAMPLES[0], 35)
    model = qairt.convert(proto)
    report = qairt.check(model, soc_details="chipset:QCS6490")
    assert model.quantized
    assert not report.rejected
    rewritten = {r.node for r in report.repairs if r.repair == "rewrite-qoperator"}
    assert rewritten == {n.name for n in proto.graph.node if n.op_type.startswith("QLinear")}
    assert_close(on_cpu(proto, SAMPLES[0]), dict(model(SAMPLES[0])), 45)
    verdict = model(SAMPLES[0], backend="HTP").run.verified
    assert "the same quantized weights, unrounded" in verdict.reason


@pytest.mark.parametrize("is_static", [True, False])
def test_the_layout_of_its_input_is_found(is_static, tmp_path):
    if is_static:
        proto = quantize_to_operators(residual(), SAMPLES, tmp_path)
    else:
        proto = quantize_dynamically(residual(), tmp_path, weight_type=QuantType.QUInt8)
    with qairt.convert(proto, input_tensor_config=[{"name": "x", "layout": "NHWC"}]) as model:
        for backend in ("CPU", "HTP"):
            result = model(SAMPLES[0]["x"].transpose(0, 2, 3, 1), backend=backend)
            assert_close(on_cpu(proto, SAMPLES[0]), dict(result), 35)


@pytest.mark.parametrize(
    "body",
    [
        "c = com.microsoft.QLinearConv<channels_last=1>(q, s, z, w, s, o, t, z)"
        "  r = com.microsoft.NhwcMaxPool<kernel_shape=[2,2]>(c)",
        "r = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, z)",
        "r = com.microsoft.QLinearSoftmax<axis=2, opset=11>(q, s, z, t, z)",
        "f = Flatten<axis=3>(q)"
        "  r = com.microsoft.QGemm<alpha=0.5, transB=1>(f, s, z, m, s, o, bias, t, z)",
    ],
)
def test_the_forms_of_optimized_files_keep_their_meaning(body):
    proto = in_microsoft_domain(
        f"g (float[1,3,8,8] x) => (y) {{ q = QuantizeLinear(x, s, z)  {body}"
        "  y = DequantizeLinear(r, t, z) }",
        s=np.float32(1 / 32),
        t=np.float32(1 / 256 if "Softmax" in body else 1 / 16),
        z=np.uint8(0 if "Softmax" in body else 128),
        o=np.int8(0),
        w=(normal(4, 8, 1, 1) * 20).astype(np.int8),
        m=(normal(4, 8) * 20).astype(np.int8),
        bias=ints(900, -2000, 0, 40, dtype=np.int32),
    )
    assert_close(on_cpu(proto, SAMPLES[0]), run_normalized(proto, SAMPLES[0]), 35)


@pytest.mark.parametrize("chip", ["SM8650", "QCS6490"])
def test_signed_activations_are_padded_with_zeros_and_keep_their_boundary(chip, tmp_path):
    proto = parse(
        """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
            a = Conv(x, v)  r = Relu(a)  s = Add(r, offsets)  p = Pad(s, pads)  y = Conv(p, w) }""",
        opset=17,
        v=normal(4, 4, 1, 1),
        offsets=np.abs(normal(4, 1, 1)),
        pads=np.int64([0, 0, 1, 1] * 2),
        w=normal(4, 4, 3, 3),
    )
    onnx.save(proto, tmp_path / "float.onnx")
    x = normal(1, 4, 6, 6, seed=3)
    reader = types.SimpleNamespace(get_next=functools.partial(next, iter([{"x": x}]), None))
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "m.onnx", reader)
    config = qairt.CompileConfig(backend="HTP", soc_details=chip)
    compiled = qairt.compile(qairt.convert(tmp_path / "m.onnx"), config=config)
    assert sqnr_db(on_cpu(proto, {"x": x})["y"], compiled(x)["y"]) > 30
    assert compiled(x, use_native_output_data=True)["y"].dtype == np.int8
