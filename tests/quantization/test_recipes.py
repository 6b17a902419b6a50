import numpy as np
import pydantic
import pytest

import qairt
from tests.quantization.helpers import (
    accuracy,
    detector,
    images,
    quantize,
    stored_constants,
    two_layers,
)
from tests.support.graphs import normal, on_cpu, parse, sqnr_db


@pytest.mark.parametrize(
    ("weights", "activations", "least_db"),
    [(4, 8, 15), (4, 16, 15), (8, 8, 33), (8, 16, 40), (16, 16, 55)],
)
def test_each_precision_runs_wholly_on_the_npu(tmp_path, weights, activations, least_db):
    source, data = two_layers(), images()
    model = quantize(source, data, weights_precision=weights, act_precision=activations)
    assert model.quantized
    assert accuracy(source, model, data) > least_db
    assert accuracy(source, model, data, backend="HTP") > least_db
    stored = stored_constants(model, tmp_path)
    assert stored["v_quantized"].dtype.name == f"int{weights}"
    assert stored["v_scale"].shape == (10,)
    assert stored["x_zero_point"].dtype.name == f"uint{activations}"


def test_16_bit_weights_are_refused_for_a_chip_that_lacks_them():
    model = quantize(two_layers(), images(), weights_precision=16, act_precision=16)
    config = qairt.CompileConfig(backend="HTP", soc_details="chipset:QCS6490")
    with pytest.raises(qairt.QairtError, match=r"QCS6490.*16-bit weights.*'Conv_c'.*precision=8"):
        qairt.compile(model, config=config)


@pytest.mark.parametrize(
    "fields",
    [
        {"weights_precision": 16},
        {"act_precision": 4},
        {"act_calibration_method": "median"},
        {"num_of_samples": 0},
        {"target_sqnr_db": float("nan")},
        {"executor": "tcp://scheduler"},
    ],
)
def test_impossible_settings_are_refused(fields):
    with pytest.raises(pydantic.ValidationError):
        qairt.CalibrationConfig(**fields)


def test_per_channel_scales_keep_a_faint_channel():
    weight = normal(16, 2) * np.float32([1, 1e-3])
    source = parse("g (float[8,16] x) => (float[8,2] y) { y = MatMul(x, w) }", w=weight)
    x = normal(8, 16, seed=1)

    def faint_db(per_channel):
        model = quantize(source, x, act_precision=16, per_channel_quantization=per_channel)
        return sqnr_db((x @ weight)[:, 1], model(x, backend="HTP", verify="off")["y"][:, 1])

    assert faint_db(False) < 3 < 25 < faint_db(True)


@pytest.mark.parametrize("method", ["percentile", "entropy", "MSE"])
def test_clipping_methods_give_up_the_tail_for_the_bulk(method):
    source = parse("g (float[1,500000] x) => (float[1,500000] y) { y = Neg(x) }")
    data = [np.random.default_rng(seed).laplace(size=(1, 500000)) for seed in range(2)]
    data[1][0, 0] = 50
    typical = [{"x": normal(1, 500000)}]
    widest = accuracy(source, quantize(source, data), typical)
    clipped = accuracy(source, quantize(source, data, act_calibration_method=method), typical)
    assert clipped > widest + 1


def test_a_percentile_is_the_share_of_values_kept():
    source = parse("g (float[1,1001] x) => (float[1,1001] y) { y = Neg(x) }")
    data = np.linspace(-100, 100, 1001)[None]
    model = quantize(
        source, data, act_calibration_method="percentile", percentile_calibration_value=90
    )
    assert model.quantization_report["tensors"]["x"]["scale"] == pytest.approx(180 / 255, 0.01)
    with pytest.raises(ValueError, match="no effect on the method 'min-max'"):
        quantize(source, data, percentile_calibration_value=90)


def test_an_8_bit_bias_has_8_bits_of_values():
    source = parse(
        "g (float[1,4] x) => (float[1,1000] y) { y = Gemm(x, w, b) }",
        w=normal(4, 1000),
        b=normal(1000, seed=1),
    )
    zeros = np.zeros((1, 4), np.float32)

    def distinct(bits):
        model = quantize(source, [normal(1, 4), zeros], act_precision=16, bias_precision=bits)
        return len(np.unique(np.round(model(zeros, backend="HTP")["y"], 2)))

    assert distinct(8) <= 256 < distinct(32)


def test_the_bias_makes_up_for_the_mean_error_of_rounded_weights():
    weight = normal(256, 8)
    source = parse(
        "g (float[64,256] x) => (float[64,8] y) { y = Gemm(x, w, b) }", w=weight, b=normal(8)
    )
    data = [{"x": 5 + 0.1 * normal(64, 256, seed=1)}]
    # Four bits alone give about 20 dB.
    assert (
        accuracy(source, quantize(source, data, weights_precision=4, act_precision=16), data) > 45
    )


def test_a_large_bias_on_a_dead_channel_does_not_overflow():
    weight = normal(4, 3, 3, 3) * np.float32([1, 1, 1e-9, 0]).reshape(4, 1, 1, 1)
    source = parse(
        "g (float[1,3,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w, b) }",
        w=weight,
        b=np.float32([0, 1, 20, -20]),
    )
    model = quantize(source, images(), act_precision=16)
    assert accuracy(source, model, images(), backend="HTP") > 45


def statistics(size):
    gain, variance = 1 + 0.2 * normal(size), 1 + normal(size, seed=3) ** 2
    return {"g": gain, "s": 3 * normal(size, seed=1), "m": normal(size, seed=2), "v": variance}


NORM = "BatchNormalization(c, g, s, m, v)"
GRAPHS = {
    "folded norm": (
        "1,4,6,6",
        f"c = Conv(x, w)  y = {NORM}",
        {"w": normal(4, 4, 3, 3), **statistics(4)},
    ),
    "lone norm": ("1,4,8,8", f"c = Relu(x)  y = {NORM}", statistics(4)),
    "layer norm": (
        "1,4,8,8",
        "y = LayerNormalization(x, g, s)",
        {"g": 1 + 0.2 * normal(8), "s": 3 * normal(8, seed=1)},
    ),
    "relu6 and groups": (
        "1,4,6,6",
        "c = Conv<group=2>(x, w, b)  y = Clip(c, low, high)",
        {"w": normal(4, 2, 3, 3), "b": normal(4), "low": np.float32(0), "high": np.float32(6)},
    ),
    "gemm with factors": (
        "1,5",
        "f = Flatten(x)  y = Gemm<alpha=0.5, beta=2.0>(f, w, b)",
        {"w": normal(256, 5), "b": normal(1, 5)},
    ),
    "large offset": (
        "1,4,8,8",
        "m = MatMul(x, w)  a = Add(m, offset)  y = Sub(a, offset)",
        {"w": normal(8, 8), "offset": np.float32(20)},
    ),
    "shared constants": (
        "1,4,8,8",
        "a = MatMul(x, w)  b = Add(a, w)  t = Transpose(w)  y = MatMul(b, t)",
        {"w": normal(8, 8)},
    ),
    "square": ("1,4,8,8", "y = Pow(x, two)", {"two": np.float32(2)}),
    "attention": ("1,4,8,8", "t = Transpose<perm=[0,1,3,2]>(x)  y = MatMul(x, t)", {}),
}


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", GRAPHS)
def test_common_layers_stay_accurate_on_a_chip_without_floating_point(name, bits):
    shape, body, weights = GRAPHS[name]
    source = parse(f"g (float[1,4,8,8] x) => (float[{shape}] y) {{ {body} }}", **weights)
    data = images(2, channels=4)
    model = quantize(source, data, act_precision=bits)
    assert accuracy(source, model, data, backend="HTP", soc_details="chipset:QCS6490") > 28


def test_an_old_opset_and_an_open_batch_survive():
    source = parse(
        "g (float[N,3,8,8] x) => (float[N,4,6,6] y) { c = Conv(x, w)  y = Softmax<axis=3>(c) }",
        opset=11,
        w=normal(4, 3, 3, 3) / 4,
    )
    model = quantize(source, [normal(1, 3, 8, 8), normal(5, 3, 8, 8)], act_precision=16)
    assert model.input_tensors[0].shape[0] == "N"
    assert accuracy(source, model, [{"x": normal(2, 3, 8, 8)}], backend="HTP") > 35


@pytest.mark.parametrize("bits", [8, 16])
def test_a_huge_mask_constant_does_not_flatten_the_softmax(bits):
    source = parse(
        "g (float[4,8] x, float[4,8] m) => (float[4,8] y)"
        "{ off = Sub(one, m)  bias = Mul(off, huge)  masked = Add(x, bias)  y = Softmax(masked) }",
        one=np.float32(1),
        huge=np.float32(-3.4e38),
    )
    mask = np.tile(np.float32([1, 1, 1, 1, 1, 0, 0, 0]), (4, 1))
    data = [{"x": normal(4, 8, seed=seed), "m": mask} for seed in range(4)]
    found = quantize(source, data, act_precision=bits)(data[0], backend="HTP")["y"]
    np.testing.assert_allclose(found, on_cpu(source, data[0])["y"], atol={8: 0.03, 16: 2e-3}[bits])


@pytest.mark.parametrize("chipset", ["SM8650", "QCS6490"])
def test_scores_survive_a_concat_with_boxes(chipset):
    source, data = detector(), images()
    model = quantize(source, data)
    assert list(model.quantization_report["widened"]) == ["Concat_joined"]
    found = model(data[0], backend="HTP", soc_details=f"chipset:{chipset}")["y"]
    np.testing.assert_allclose(found[0, 256:], on_cpu(source, data[0])["y"][0, 256:], atol=0.03)


def test_a_concat_of_like_ranges_stays_narrow():
    assert quantize(detector(size=2), images()).quantization_report["widened"] == {}


def test_a_concat_that_16_bits_cannot_save_is_named_also_from_the_cache():
    for _ in range(2):
        with pytest.warns(qairt.AccuracyWarning, match="Concat 'Concat_joined'.*'scores'"):
            quantize(detector(size=1e6), images())


def test_source_names_keep_their_meaning():
    source, x = two_layers(), images()[0]
    expected = qairt.convert(source)(x, debug=True)
    found = quantize(source, images())(x, debug=True, backend="HTP")
    assert {"r", "y"} <= found.data.keys()
    for name, value in found:
        assert sqnr_db(expected[name], value) > 30, name


def test_a_model_without_float32_is_refused():
    source = parse("g (double[4] x) => (double[4] y) { y = Neg(x) }")
    with pytest.raises(qairt.QairtError, match="no float32 tensor"):
        quantize(source, np.ones(4))


def test_a_quantized_model_is_not_quantized_again(tmp_path):
    quantize(two_layers(), images()).save(tmp_path / "once.onnx")
    with pytest.raises(ValueError, match="already quantized"):
        quantize(tmp_path / "once.onnx", images())


def test_onnx_runtimes_layer_norm_in_an_old_opset_is_quantized():
    source = parse(
        "old (float[4,16] x) => (float[4,16] y) { m = MatMul(x, w)  y = LayerNormalization(m, g) }",
        opset=12,
        w=normal(16, 16),
        g=1 + normal(16) / 4,
    )
    samples = [{"x": normal(4, 16, seed=seed)} for seed in range(4)]
    model = quantize(source, samples)
    assert not model.quantization_report["float_nodes"]
    assert accuracy(source, model, samples, backend="HTP") > 25
