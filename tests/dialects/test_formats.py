"""Files in float16, of old opsets, and in ONNX Runtime's own format."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import qairt
from tests.dialects.files import OLD_CHIP, assert_close, assert_runs_on_npu, mlp
from tests.operators.building import ints
from tests.support.graphs import normal, on_cpu, parse


@pytest.mark.parametrize("keeps_types", [True, False])
def test_a_float16_file_runs_and_is_quantized(keeps_types):
    proto = convert_float_to_float16(mlp(batch="n"), keep_io_types=keeps_types)
    inputs = {"x": normal(4, 64).astype(np.float32 if keeps_types else np.float16)}
    assert {r.repair for r in assert_runs_on_npu(proto, inputs, 55)} == {"widen-float16"}

    config = qairt.CalibrationConfig(dataset=[inputs])
    model = qairt.convert(proto, batch=4, calibration_config=config)
    assert model.quantized
    assert not model.quantization_report["float_nodes"]
    with qairt.compile(model, config=OLD_CHIP) as compiled:
        assert_close(on_cpu(proto, inputs), dict(compiled(inputs)), 28)


def test_a_float16_file_can_be_given_float32_tensors():
    inputs, proto = {"x": normal(4, 64)}, convert_float_to_float16(mlp())
    model = qairt.convert(
        proto,
        input_tensor_config=[{"name": "x", "datatype": "float32"}],
        output_tensor_config=[{"name": "y", "datatype": "float32"}],
        calibration_config=qairt.CalibrationConfig(dataset=[inputs]),
    )
    with qairt.compile(model, config=OLD_CHIP) as compiled:
        assert_close(on_cpu(mlp(), inputs), dict(compiled(inputs)), 28)


X = normal(1, 3, 6, 6)
_EXPERIMENTAL = {
    "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)": X / 2 + [[[1]], [[2]], [[3]]],
    "Scale<scale=3.0>(x)": 3 * X,
    "Affine<alpha=2.0, beta=-1.0>(x)": 2 * X - 1,
    "ScaledTanh<alpha=2.0, beta=0.5>(x)": 2 * np.tanh(X / 2),
    "ParametricSoftplus<alpha=2.0, beta=0.5>(x)": 2 * np.log1p(np.exp(X / 2)),
    "Crop<border=[1, 2, 0, 1]>(x)": X[:, :, 2:5, 1:],
    "Crop<border=[1, 2, 0, 0], scale=[2, 3]>(x)": X[:, :, 2:4, 1:4],
    "DynamicSlice(x, one, three, one)": X[:, 1:3],
    "ThresholdedRelu<alpha=0.5>(x)": X * (X > 0.5),
    "MeanVarianceNormalization<across_channels=1>(x)": (X - X.mean()) / X.std(),
    "MeanVarianceNormalization<normalize_variance=0>(x)": X - X.mean((2, 3), keepdims=True),
    "Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)": X.repeat(2, 2).repeat(2, 3),
}


@pytest.mark.parametrize("node", _EXPERIMENTAL)
def test_the_operators_of_opset_8_run_on_the_npu(node):
    expected = _EXPERIMENTAL[node].astype(np.float32)
    proto = parse(
        f"g (float[1,3,6,6] x) => (float{list(expected.shape)} y) {{ e = {node}  y = Neg(e) }}",
        8,
        one=ints(1),
        three=ints(3),
    )
    assert_close({"y": -expected}, on_cpu(proto, {"x": X}), 100)
    assert_runs_on_npu(proto, {"x": X}, 50)


@pytest.mark.parametrize("opset", [1, 3, 6, 7, 9])
def test_an_image_classifier_of_any_opset_runs(opset):
    def build(opset):
        test, spread = ("is_test=1, ", "broadcast=1") if opset < 7 else ("", "")
        used = "consumed_inputs=[0, 0, 0, 1, 1], " if opset < 6 else ""
        return parse(
            f"""g (float[1,3,6,6] x) => (float[1,5] y) {{
                i = ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)  c = Conv(i, w)
                n = BatchNormalization<{test}{used}epsilon=0.001>(c, g, b, b, g)  r = LeakyRelu(n)
                p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  f = Flatten(p)
                d = Gemm<transB=1{spread and ", "}{spread}>(f, m, e)  y = Softmax(d) }}""",
            opset,
            w=normal(4, 3, 3, 3) / 8,
            g=np.abs(normal(4)) + 1,
            b=normal(4, seed=1),
            m=normal(5, 16) / 8,
            e=normal(5),
        )

    assert_runs_on_npu(build(opset), {"x": X}, 45, on_cpu(build(8), {"x": X}))


def test_an_ort_file_is_named_for_what_it_is(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path = str(tmp_path / "mlp.ort")
    onnxruntime.InferenceSession(mlp().SerializeToString(), options, ["CPUExecutionProvider"])
    for read in (qairt.convert, qairt.load):
        with pytest.raises(qairt.QairtError, match=r"own \.ort format.*the \.onnx file"):
            read(path)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16"])
def test_a_model_that_takes_and_gives_integers_gets_them_as_they_are(dtype, tmp_path):
    proto = parse(
        f"""g ({dtype}[1,32] x) => ({dtype}[1,32] y) {{
            a = DequantizeLinear(x, s, z)  b = Sigmoid(a)  c = QuantizeLinear(b, t, z)
            d = DequantizeLinear(c, t, z)  e = Mul(d, d)  y = QuantizeLinear(e, t, z) }}""",
        s=np.float32(0.02),
        t=np.float32(0.01),
        z=np.array(3, dtype),
    )
    x, model = np.arange(0, 128, 4, dtype=dtype)[None], qairt.convert(proto)
    assert model.output_tensors[0].quantization.scale == np.float32(0.01)
    expected = on_cpu(proto, {"x": x})["y"]
    compiled = qairt.compile(model)
    files = (qairt.load(compiled.save(tmp_path / name)) for name in ("m.bin", "m.onnx"))
    for result in (model(x), compiled(x, use_native_input_data=True), *(m(x) for m in files)):
        assert result["y"].dtype == dtype
        assert np.abs(result["y"].astype(int) - expected).max() <= 2
    assert result.run.verified.status == "passed"
    assert qairt.compare(model, x).ok
