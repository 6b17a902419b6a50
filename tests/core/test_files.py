import json
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt.api.converter.converter_config import OutputTensorConfig
from tests.support.graphs import conv, normal, parse, quantized_conv, two_heads
from tests.support.processes import STOCK, run_python, workers_of
from tests.support.rigs import only_on_linux


def narrow_integers():
    return parse(
        "ints (int8[1,4] x, float[2] unused) => (int8[1,4] y, int64[2] n)"
        "{ y = Abs(x) n = Shape(x) }"
    )


def odd_names():
    """QNN spells every one of these pairs alike."""
    return parse(
        'odd (float[1,4] "in.1", float[1,4] "in/1", float[1,4] in_1)'
        '=> (float[1,4] "7", float[1,4] "_7")'
        '{ "a.b" = Sub("in.1", "in/1")  "a/b" = Mul("in/1", in_1)'
        '  "7" = Sub("a.b", "a/b")  "_7" = Mul("a.b", "a/b") }'
    )


CASES = {
    "odd": (odd_names, {n: normal(1, 4, seed=i) for i, n in enumerate(["in.1", "in/1", "in_1"])}),
    "float": (two_heads, {"b": normal(1, 4), "a": normal(1, 4, seed=2)}),
    "quantized": (quantized_conv, {"x": normal(1, 3, 8, 8)}),
    "repaired": (narrow_integers, {"x": np.int8([[1, -2, 3, -4]]), "unused": normal(2)}),
}


def assert_same(result, expected):
    assert [(n, a.dtype) for n, a in result] == [(n, a.dtype) for n, a in expected]
    for name, array in expected:
        assert_array_equal(result[name], array)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["compiled.bin", "compiled.onnx", "model.dlc", "model.onnx"])
def test_a_saved_file_gives_the_same_tensors_and_results(tmp_path, case, name):
    make, inputs = CASES[case]
    model = qairt.convert(make())
    original = qairt.compile(model) if name.startswith("compiled") else model
    loaded = qairt.load(original.save(tmp_path / "saved" / name))
    shutil.rmtree(tmp_path / "saved")
    assert (type(loaded), loaded.quantized) == (type(original), original.quantized)
    assert (loaded.input_tensors, loaded.output_tensors) == (
        model.input_tensors,
        model.output_tensors,
    )
    assert_same(loaded(inputs, backend="HTP"), model(inputs, backend="HTP"))
    assert loaded(inputs).run.backend == ("CPU" if name == "model.onnx" else "HTP")


def test_layouts_and_optional_outputs_survive_in_onnx(tmp_path):
    config = [OutputTensorConfig(name="y", layout="NHWC", optional=True)]
    model = qairt.convert(conv(), output_tensor_config=config)
    assert qairt.load(model.save(tmp_path / "m.onnx")).output_tensors == model.output_tensors


def test_the_manifest_tells_an_app_how_to_feed_the_binary(tmp_path):
    qairt.compile(qairt.convert(quantized_conv())).save(tmp_path / "q.bin")
    manifest = json.loads((tmp_path / "q.bin.json").read_text())
    assert (manifest["format_version"], manifest["sdk_version"]) == (2, qairt.__sdk_version__)
    assert manifest["chip"] == {"chipset": "SM8650", "soc_model": 57, "dsp_arch": "v75"}
    (tensor,) = manifest["graphs"][0]["native"]["inputs"]
    assert (tensor["name"], tensor["dtype"], tensor["shape"]) == ("x", "uint8", [1, 3, 8, 8])
    assert tensor["quantization"] == {"scale": 1 / 32, "offset": -128, "dtype": "uint8"}


def test_a_binary_loads_without_its_manifest(tmp_path, x):
    compiled = qairt.compile(qairt.convert(quantized_conv()))
    compiled.save(tmp_path / "q.bin")
    (tmp_path / "q.bin.json").unlink()
    bare = qairt.load(tmp_path / "q.bin")
    assert (bare.input_tensors, bare.quantized) == (compiled.input_tensors, True)
    assert_same(bare(x), compiled(x))


def test_our_ep_context_models_run_in_stock_onnx_runtime(tmp_path):
    expected = {}
    for case, (make, inputs) in CASES.items():
        compiled = qairt.compile(qairt.convert(make()))
        compiled.save(tmp_path / f"{case}.onnx")
        np.savez(tmp_path / f"{case}.in.npz", **inputs)
        expected[case] = compiled(inputs)
    script = """
    for case in sys.argv[1:]:
        stock = session(f"{case}.onnx")
        outputs = stock.run(None, dict(np.load(f"{case}.in.npz")))
        np.savez(f"{case}.npz", **{t.name: a for t, a in zip(stock.get_outputs(), outputs)})
    """
    run_python(STOCK + script, *CASES, cwd=tmp_path)
    for case, result in expected.items():
        assert_same(qairt.ExecutionResult(dict(np.load(tmp_path / f"{case}.npz"))), result)


@pytest.mark.parametrize(("outputs", "debug"), [("float[4] x", False), ("float[4] y", True)])
def test_stock_onnx_runtime_runs_a_binary_with_results_of_its_own(tmp_path, outputs, debug):
    """The binary also gives a copy of an input that is an output, and with `debug` its layers."""
    source = parse(
        f"g (float[4] x) => (float[4] z, {outputs}) {{ t = Neg(x) y = Abs(t) z = Neg(y) }}"
    )
    config = qairt.CompileConfig(backend="HTP", debug=debug)
    qairt.compile(qairt.convert(source), config=config).save(tmp_path / "m.onnx")
    script = """
    z, second, *_ = session("m.onnx").run(None, {"x": np.float32([1, 2, 3, 4])})
    np.testing.assert_allclose([-z, second], [[1, 2, 3, 4]] * 2, 1e-3)
    """
    run_python(STOCK + script, cwd=tmp_path)


def test_what_stock_onnx_runtime_writes_loads_and_runs(tmp_path, x):
    onnx.save(conv(), tmp_path / "conv.onnx")
    onnx.save(quantized_conv(), tmp_path / "qconv.onnx")
    np.save(tmp_path / "x.npy", x)
    script = """
    for name, embed in (("conv", "0"), ("qconv", "1")):
        stock = session(f"{name}.onnx", {"ep.context_enable": "1", "ep.context_embed_mode": embed})
        np.save(f"{name}.npy", stock.run(None, {"x": np.load("x.npy")})[0])
    ir = qnn.get_qnn_htp_path().replace("QnnHtp", "QnnIr")
    session("conv.onnx", dump_qnn_ir_dlc="1", dump_qnn_ir_dlc_dir=".", qnn_ir_backend_path=ir)
    """
    run_python(STOCK + script, cwd=tmp_path)
    (binary,), (dlc,) = tmp_path.glob("*.bin"), tmp_path.glob("*.dlc")
    for path in (binary, dlc, tmp_path / "conv_ctx.onnx"):
        result = qairt.load(path)(x)
        assert_array_equal(result["y"], np.load(tmp_path / "conv.npy"))
        assert (result.run.chipset, result.run.cpu_nodes) == ("SM8650", ())
    offloaded = qairt.load(tmp_path / "qconv_ctx.onnx")(x)
    assert_array_equal(offloaded["y"], np.load(tmp_path / "qconv.npy"))
    assert len(offloaded.run.cpu_nodes) == 2
    layers = qairt.load(dlc)(x, debug=True)
    assert len(layers.data) > 1
    assert_allclose(layers["y"], np.load(tmp_path / "conv.npy"), atol=0.02)


def test_a_dlc_compiles_for_another_chip(model, tmp_path, x):
    dlc = qairt.load(model.save(tmp_path))
    compiled = qairt.compile(dlc, config=qairt.CompileConfig(backend="HTP", soc_details="SM8550"))
    assert (compiled.graph_names, compiled(x).run.chipset) == (["conv"], "SM8550")
    with pytest.raises(qairt.QairtError, match=r"needs (lib)?QnnCpu"):
        dlc(x, backend="CPU")


def test_a_binary_for_a_newer_chip_is_refused(model, x):
    newer = qairt.compile(model, config=qairt.CompileConfig(backend="HTP", soc_details="SM8750"))
    with pytest.raises(qairt.QairtError, match=r"SM8750 \(v79\).*older SM8550 \(v73\)"):
        newer(x, soc_details="chipset:SM8550")


def test_a_binary_from_a_newer_sdk_is_refused(compiled, x, monkeypatch):
    monkeypatch.setattr("qairt._targets.libraries.read_sdk_version", lambda _: "2.40.0")
    with pytest.raises(
        qairt.QairtError, match=rf"SDK {qairt.__sdk_version__}, but .* 2\.40\.0.*sdk_root"
    ):
        compiled(x)


@only_on_linux
def test_sdk_root_compiles_with_that_sdks_libraries(model, x, tmp_path):
    import onnxruntime_qnn

    folder = tmp_path / "lib" / "x86_64-linux-clang"
    folder.mkdir(parents=True)
    (folder.parent / "onnxruntime_qnn.libs").symlink_to(f"{onnxruntime_qnn.LIB_DIR_FULL_PATH}.libs")
    for name in ("libQnnHtp.so", "libQnnSystem.so", "libHtpPrepare.so"):
        shutil.copy(f"{onnxruntime_qnn.LIB_DIR_FULL_PATH}/{name}", folder)
    compiled = qairt.compile(model, config=qairt.CompileConfig(backend="HTP", sdk_root=tmp_path))
    mapped = {region.path for worker in workers_of() for region in worker.memory_maps()}
    assert str(folder / "libQnnHtp.so") in mapped
    assert compiled(x).run.verified.status == "passed"


def test_wrong_suffixes_are_explained(model, compiled, tmp_path):
    with pytest.raises(ValueError, match=r"Expected \.dlc or \.onnx.*qairt\.compile"):
        model.save(tmp_path / "m.bin")
    with pytest.raises(ValueError, match=r"Expected \.bin or \.onnx"):
        compiled.save(tmp_path / "m.dlc")
    with pytest.raises(ValueError, match="already compiled"):
        qairt.convert(compiled.save(tmp_path / "m.onnx"))
    (tmp_path / "m.pt").touch()
    with pytest.raises(ValueError, match=r"\(0 bytes\) is not a whole \.pt2 or TorchScript"):
        qairt.load(tmp_path / "m.pt")


def test_a_name_cannot_lead_out_of_the_folder(model, tmp_path):
    model.name = "../up"
    assert qairt.compile(model).save(tmp_path) == tmp_path / ".._up.bin"
