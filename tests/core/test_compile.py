import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt import CompileConfig
from qairt._compiler.lower import settings
from qairt.api.common.backends.htp.config import (
    HtpContextConfig,
    HtpDeviceConfig,
    HtpGraphConfig,
)
from tests.support.graphs import conv, normal, on_cpu, parse, quantized_conv, sqnr_db, two_heads


def htp(**fields):
    return CompileConfig(backend="HTP", **fields)


def around_det():
    return parse(
        "mixed (float[2,9,9] x) => (float[2] y) { r = Relu(x)  d = Det(r)  y = Sigmoid(d) }"
    )


def test_a_chip_computes_in_fp16_and_says_where(compiled, x):
    result, expected = compiled(x), on_cpu(conv(), {"x": x})["y"]
    assert 55 < sqnr_db(expected, result["y"]) < 90
    run = result.run
    assert (run.backend, run.chipset, run.emulated, run.device) == ("HTP", "SM8650", True, None)
    assert (run.cpu_nodes, run.inferences, dict(run.unapplied)) == ((), 1, {})
    assert run.latency.median > 0


@pytest.mark.parametrize(
    ("fields", "chipset"),
    [
        ({"soc_details": "chipset:Snapdragon 8 Gen 2"}, "SM8550"),
        ({"soc_details": "dsp_arch:v73;soc_model:43;cores:1"}, "SM8550"),
        ({"device_custom_configs": [HtpDeviceConfig(dsp_arch="v73")]}, "SM8550"),
    ],
)
def test_the_chip_reaches_the_binary(model, tmp_path, fields, chipset):
    path = qairt.compile(model, config=htp(**fields)).save(tmp_path)
    path.with_suffix(".bin.json").unlink()
    bare = qairt.load(path)
    assert (path.name, bare.chipset, bare.graph_names) == ("conv.bin", chipset, ["conv"])


def test_graph_settings_are_read_back_from_the_binary(model, tmp_path):
    graph = HtpGraphConfig(name="conv", optimization_type=3, hvx_threads=2, vtcm_size_in_mb=2)
    path = qairt.compile(model, config=htp(graph_custom_configs=[graph])).save(tmp_path)
    path.with_suffix(".bin.json").unlink()
    (stored,) = qairt.load(path)._artifact.manifest.graphs
    assert stored.settings == {"vtcm_mb": 2, "optimization_level": 3, "hvx_threads": 2}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"soc_details": "soc_model:9999"}, "No known chip has soc_model 9999"),
        ({"soc_details": "chipset:SM8560"}, "Did you mean"),
        ({"soc_details": "soc_model:57;dsp_arch:v68"}, "has dsp_arch v75, not v68"),
        ({"soc_details": "soc_model:43|50"}, "describes 2 chips"),
        ({"soc_details": "dsp_arch:v66"}, "Cannot compile for dsp_arch v66"),
        ({"soc_details": "chipset:SM8650;cores:2"}, "2 NPU cores"),
        ({"soc_details": "chipset:SM7325"}, "This chip has no floating point: quantize"),
        ({"graph_custom_configs": [{"name": "conv", "vtcm_size_in_mb": 64}]}, "64 MB.*has 8 MB"),
        ({"graph_custom_configs": [{"name": "cnv"}]}, "Did you mean 'conv'"),
        ({"context_custom_configs": [{"extended_udma": True}]}, "'extended_udma'"),
        ({"repairs": ["magic"]}, "no repair named 'magic'"),
        ({"set_output_tensors": ["C"]}, "Did you mean 'c'"),
        ({"sdk_root": "."}, r"needs libQnnHtp\.so, which was sought in"),
    ],
)
def test_what_cannot_be_compiled_is_explained(model, fields, message):
    with pytest.raises(qairt.QairtError, match=message):
        qairt.compile(model, config=htp(**fields))


def test_other_wrong_arguments(model):
    with pytest.raises(qairt.QairtError, match="not compiled ahead of time"):
        qairt.compile(model, backend="CPU")
    with pytest.raises(ValueError, match="config is for HTP"):
        qairt.compile(model, backend="AIC", config=htp())
    with pytest.raises(ValueError, match=r"but got str. Make one with qairt\.convert"):
        qairt.compile("model.onnx")
    with pytest.raises(ValueError, match="Several models are named 'conv'"):
        qairt.compile([model, model])
    with pytest.raises(ValueError, match=r"'x' \[N, 3, 8, 8\].*define_symbol=\[\('N', 1\)\]"):
        qairt.compile(qairt.convert(conv("N")))


def test_a_node_off_the_npu_is_an_error_that_names_it():
    with pytest.raises(
        qairt.QairtError, match=r"(?s)1 node .*Det 'Det_d': \w+.*allow_cpu_fallback"
    ):
        qairt.compile(qairt.convert(around_det()))


def test_a_refused_node_is_kept_from_the_provider(monkeypatch, cache_dir):
    def refuse_tanh(model, context, names):
        for node in model.graph:
            if node.op_type == "Tanh":
                context.refuse(node, "Its lowering is wrong")

    monkeypatch.setattr("qairt._compiler.lower.lowering.repair", refuse_tanh)
    proto = parse("g (float[1,8] x) => (float[1,8] y) { r = Neg(x)  t = Tanh(r)  y = Abs(t) }")
    with pytest.raises(qairt.QairtError, match=r"1 node .*\n.*'Tanh_t': Its lowering is wrong"):
        qairt.compile(qairt.convert(proto))
    result = qairt.convert(proto)(normal(1, 8), backend="HTP", allow_cpu_fallback=True)
    assert result.run.cpu_nodes == ("Tanh_t",)
    assert_allclose(result["y"], np.abs(np.tanh(normal(1, 8))), atol=2e-3)


def test_a_quantized_model_compiles_for_a_chip_without_floats(x):
    model = qairt.convert(quantized_conv())
    compiled = qairt.compile(model, config=htp(soc_details="chipset:SM7325"))
    assert model.quantized
    assert compiled.quantized
    (tensor,) = compiled.input_tensors
    assert (tensor.dtype, tensor.quantization.scale, tensor.quantization.offset) == (
        "float32",
        1 / 32,
        -128,
    )
    assert_allclose(compiled(x)["y"], on_cpu(quantized_conv(), {"x": x})["y"], atol=0.13)


def test_several_models_share_one_binary(model, x, tmp_path):
    both = qairt.load(qairt.compile([model, qairt.convert(two_heads())]).save(tmp_path / "b.bin"))
    pair = {"a": np.ones((1, 4)), "b": np.full((1, 4), 3.0)}
    result = both({"conv": x, "heads": [pair, pair]})
    assert both.graph_names == ["conv", "heads"]
    assert_array_equal(result["conv"]["y"], model(x, backend="HTP")["y"])
    assert [outputs["total"][0, 0] for outputs in result["heads"]] == pytest.approx(
        [7, 7], abs=0.01
    )
    assert result.run.inferences == 3
    assert list(both(pair, graph_names="heads").data) == ["total", "gap"]
    assert list(both(pair, graph_names=["heads"]).data) == ["heads"]
    assert list(both({"conv": x}).data) == ["conv"]
    with pytest.raises(
        ValueError, match="graphs 'conv', 'heads', so its inputs are a dict by graph"
    ):
        both({"x": x})
    with pytest.raises(ValueError, match="Did you mean 'heads'"):
        both(pair, graph_names="head")


def test_a_call_picks_the_graph_of_its_shape(tmp_path):
    config = htp(graph_custom_configs=[HtpGraphConfig(name="conv", optimization_type=1)])
    shapes = [{"x": (1, 3, 8, 8)}, {"x": (2, 3, 8, 8)}]
    path = qairt.compile(qairt.convert(conv("N")), config=config, shapes=shapes).save(tmp_path)
    loaded, inputs = qairt.load(path), [normal(2, 3, 8, 8), normal(1, 3, 8, 8)]
    for x, y in zip(inputs, loaded(inputs)["y"], strict=True):
        assert sqnr_db(on_cpu(conv("N"), {"x": x})["y"], y) > 55
    graphs = json.loads(path.with_suffix(".bin.json").read_text())["graphs"]
    assert [graph["settings"]["optimization_level"] for graph in graphs] == [1, 1]
    with pytest.raises(ValueError, match=r"no graph for 'x' \[3, 3, 8, 8\]. It was compiled for"):
        loaded(normal(3, 3, 8, 8))


def test_shared_weights_shrink_the_binary_and_the_emulator_says_it_cannot_load_it(tmp_path):
    proto = parse(
        "fc (float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }", w=normal(512, 512)
    )
    model, shapes = qairt.convert(proto), [{"x": (1, 512)}, {"x": (2, 512)}]
    sharing = htp(context_custom_configs=[HtpContextConfig(weight_sharing_enabled=True)])
    compiled = qairt.compile(model, config=sharing, shapes=shapes)
    shared = compiled.save(tmp_path / "shared.bin")
    apart = qairt.compile(model, shapes=shapes).save(tmp_path / "apart.bin")
    assert shared.stat().st_size < 0.7 * apart.stat().st_size
    x = normal(2, 512)
    with pytest.raises(qairt.QairtError, match="emulator cannot load a binary with shared weights"):
        qairt.load(shared)(x)
    with pytest.warns(qairt.QairtWarning, match="emulator cannot load"):
        assert_array_equal(compiled(x)["y"], qairt.load(apart)(x)["y"])


def test_unused_inputs_and_constant_outputs_keep_their_places(backend):
    proto = parse(
        "g (float[2] unused, float[1,3] x) => (int64[2] size, float[1,3] y, float[1,3] same)"
        "{ size = Shape(x)  y = Neg(x)  same = Identity(y) }"
    )
    result = qairt.convert(proto)([np.zeros(2), np.float32([[1, 2, 4]])], backend=backend)
    assert list(result.data) == ["size", "y", "same"]
    assert_array_equal(result["size"], [1, 3])
    assert_allclose(result["y"], [[-1, -2, -4]], atol=0.01)
    assert_array_equal(result["same"], result["y"])
    assert not np.shares_memory(result["same"], result["y"])


def test_graphs_with_equal_tensor_names_keep_their_own_weights(x):
    protos = [conv(name=f"seed{seed}", seed=seed) for seed in (1, 2)]
    result = qairt.compile(list(map(qairt.convert, protos)))(x, graph_names=["seed1", "seed2"])
    for proto in protos:
        assert sqnr_db(on_cpu(proto, {"x": x})["y"], result[proto.graph.name]["y"]) > 55


def for_chip(chip, **graph):
    graphs = [HtpGraphConfig(**graph)] if graph else None
    return qairt.CompileConfig(backend="HTP", soc_details=chip, graph_custom_configs=graphs)


@pytest.mark.parametrize("chip", ["QCM6490", "QCS6490", "SM7325"])
def test_a_chip_with_little_vtcm_gets_a_binary_that_fits(chip, x, tmp_path):
    compiled = qairt.compile(qairt.convert(quantized_conv()), config=for_chip(chip))
    assert compiled(x).run.verified.status == "passed"
    compiled.save(tmp_path / "m.bin")
    (graph,) = json.loads((tmp_path / "m.bin.json").read_text())["graphs"]
    assert graph["settings"]["vtcm_mb"] == 2


def test_no_floating_point_is_said_also_of_a_dlc_and_where_the_table_is_silent(model, tmp_path):
    dlc = qairt.load(model.save(tmp_path / "m.dlc"))
    for floats, chip in ((model, "SM7635"), (dlc, "SM7325")):
        with pytest.raises(qairt.QairtError, match="This chip has no floating point: quantize"):
            qairt.compile(floats, config=for_chip(chip))


def test_a_convolution_rejected_after_its_layout_changed_is_named_and_can_fall_back(x):
    partly = parse(
        "g (float[1,3,8,8] x) => (float[1,4,6,6] y) { c = Conv(x, w)"
        "  q = QuantizeLinear(c, s, z)  d = DequantizeLinear(q, s, z)  a = MatMul(d, d)"
        "  r = QuantizeLinear(a, s, z)  y = DequantizeLinear(r, s, z) }",
        w=normal(4, 3, 3, 3),
        s=np.float32(0.25),
        z=np.uint8(128),
    )
    x = x / 4
    model = qairt.convert(partly)
    with pytest.raises(qairt.QairtError, match="Conv 'Conv_c': .* has no floating point"):
        qairt.compile(model, config=for_chip("SM7325"))
    result = model(x, backend="HTP", soc_details="SM7325", allow_cpu_fallback=True)
    assert "Conv_c" in result.run.cpu_nodes
    assert sqnr_db(on_cpu(partly, {"x": x})["y"], result["y"]) > 30


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (for_chip("SM8650", name="conv", hvx_threads=64), "gives it 4 on SM8650"),
        (for_chip("SM8650", name="conv", fp16_relaxed_precision=False), "in fp16 either way"),
    ],
)
def test_a_setting_that_the_compiler_ignores_warns(model, config, message):
    with pytest.warns(qairt.QairtWarning, match=message):
        qairt.compile(model, config=config)


def test_an_architecture_that_the_compiler_knows_better_warns():
    with pytest.warns(qairt.QairtWarning, match=r"knows the chip as AIC100 \(v68\)"):
        qairt.compile(
            qairt.convert(quantized_conv()), config=for_chip("chipset:AIC100;dsp_arch:v73")
        )


def test_a_call_that_compiles_lists_what_the_compiler_ignored(model, x):
    graphs = [HtpGraphConfig(name="conv", hvx_threads=64)]
    with pytest.warns(qairt.QairtWarning, match="hvx_threads was not applied"):
        result = model(x, backend="HTP", graph_custom_configs=graphs)
    assert list(result.run.unapplied) == ["hvx_threads"]


def test_a_copied_config_follows_its_new_chip(model):
    config = for_chip("SM8650").model_copy(update={"soc_details": "SM8550"})
    assert qairt.compile(model, config=config).chipset == "SM8550"


def test_an_input_can_be_an_output_too(tmp_path):
    graph = parse("g (float[1,4] x) => (float[1,4] y, float[1,4] x) { y = Relu(x) }")
    x = np.array([[-1, 0, 1, 2]], np.float32)
    saved = qairt.compile(qairt.convert(graph)).save(tmp_path / "m.onnx")
    np.testing.assert_allclose(qairt.load(saved)(x)["x"], x, atol=1e-3)
    onnx.checker.check_model(saved)
    halves = qairt.convert(graph, input_tensor_config=[{"name": "x", "datatype": "float16"}])
    assert list(halves(x).data) == ["y", "x"]


@pytest.mark.parametrize("soc_model", sorted(settings.SOC_MODELS_WITH_2_MB)[::5])
def test_the_compiler_agrees_on_which_chips_have_2_mb(soc_model, monkeypatch, cache_dir):
    monkeypatch.setattr(settings, "SOC_MODELS_WITH_2_MB", ())
    config = for_chip(f"soc_model:{soc_model}", name="qconv", vtcm_size_in_mb=0)
    compiled = qairt.compile(qairt.convert(quantized_conv()), config=config)
    assert compiled._artifact.manifest.graphs[0].settings["vtcm_mb"] == 2


@pytest.mark.parametrize("chip", ["QRB5165", "QCM2290"])
def test_a_chip_in_which_the_compiler_finds_no_htp_is_refused(chip):
    with pytest.raises(qairt.QairtError, match="no HTP"):
        qairt.compile(qairt.convert(quantized_conv()), config=for_chip(chip))


def test_the_inputs_that_decide_a_rejected_node_are_named():
    graph = parse("g (float[2,4] x, int64[1] axes) => (float[A,B] y) { y = ReduceSum(x, axes) }")
    with pytest.raises(qairt.QairtError, match="constant_inputs can fix them: 'axes'"):
        qairt.compile(qairt.convert(graph))


def test_models_with_different_vtcm_take_turns_on_the_emulator(model, x):
    plain = qairt.compile(model)
    small = qairt.compile(model, config=for_chip("SM8650", name="conv", vtcm_size_in_mb=2))
    first, *others = (compiled(x)["y"] for compiled in (plain, small, plain, small))
    assert_array_equal(others, [first] * 3)
