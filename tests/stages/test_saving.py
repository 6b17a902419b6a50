"""Models in stages, as files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from tests.stages.models import around_det, detector, gated, gated_inputs
from tests.stages.test_running import IMAGE, X, outline, staged
from tests.support.graphs import on_cpu, parse, sqnr_db


@pytest.fixture
def saved(tmp_path):
    return staged(around_det()).save(tmp_path / "out" / "m.bin")


def test_a_binary_with_its_stages_loads_whole_elsewhere(saved, tmp_path, monkeypatch):
    compiled = staged(around_det())
    expected = compiled(X)["y"]
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "other cache"))
    loaded = qairt.load(shutil.move(saved.parent, tmp_path / "moved") / "m.bin")
    assert outline(loaded) == outline(compiled)
    assert_array_equal(loaded(X)["y"], expected)
    assert_array_equal(qairt.load(loaded.save(tmp_path / "again.bin"))(X)["y"], expected)


def test_an_app_can_run_the_files_by_their_wiring(saved, tmp_path):
    (graph,) = json.loads(saved.with_name("m.bin.json").read_text())["graphs"]
    bare, values = qairt.load(shutil.copy(saved, tmp_path / "bare.bin")), {"x": X}
    assert len(bare.graph_names) == 2
    for stage in graph["stages"]:
        inputs = {name: values[name] for name in stage["inputs"]}
        if stage["kind"] == "host":
            values |= on_cpu(saved.with_name(stage["file"]), inputs)
        else:
            values |= bare(inputs, graph_names=stage["graphs"][0]["native"]["name"]).data
    assert sqnr_db(on_cpu(around_det(), {"x": X})["y"], values["y"]) > 40


def test_a_missing_or_changed_stage_is_named(saved):
    qairt.load(saved)
    stage = saved.with_name("m.bin.stage1.onnx")
    stage.write_bytes(stage.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"Damaged file: .*m\.bin\.stage1\.onnx"):
        qairt.load(saved)
    stage.unlink()
    with pytest.raises(ValueError, match=r"m\.bin\.stage1\.onnx does not exist"):
        qairt.load(saved)


def test_a_binary_holds_the_samples_shapes_and_compiles_others(tmp_path, monkeypatch):
    model = qairt.convert(gated(), samples=[gated_inputs(2), gated_inputs(4)])
    path = staged(model).save(tmp_path / "m.bin")
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "other cache"))
    loaded = qairt.load(path)
    assert [g.spec.inputs[0].shape for g in loaded.stages[2].graphs] == [(2, 8), (4, 8)]
    for rows in (4, 3):
        result = loaded(gated_inputs(rows))
        assert sqnr_db(on_cpu(gated(), gated_inputs(rows))["y"], result["y"]) > 40
        assert result.run.cpu_nodes == ("Compress_rows",)
    with pytest.raises(qairt.QairtError, match=r"depend on the data.*Save it as \.bin"):
        loaded.save(tmp_path / "m.onnx")


def test_without_a_known_shape_there_is_no_binary_to_save(tmp_path):
    proto = parse(
        "g (float[6,8] x, bool[6] keep) => (float[n,8] y)"
        "{ rows = Compress<axis=0>(x, keep)  y = MatMul(rows, w) }",
        w=np.eye(8, dtype=np.float32),
    )
    compiled, inputs = staged(proto), gated_inputs(2)
    assert_allclose(compiled(inputs)["y"], inputs["x"][:2], atol=0.01)
    with pytest.raises(qairt.QairtError, match="`samples`"):
        compiled.save(tmp_path / "m.bin")


STOCK = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
options = ort.SessionOptions()
devices = [d for d in ort.get_ep_devices() if d.ep_name == "QNNExecutionProvider"]
settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": sys.argv[3]}
options.add_provider_for_devices(devices, settings)
session = ort.InferenceSession(sys.argv[1], options)
np.save(sys.argv[2], session.run(None, {"x": np.load(sys.argv[2])})[-1])
"""


@pytest.mark.parametrize("quantized", [False, True])
def test_an_ep_context_model_is_precompiled_for_stock_onnx_runtime(quantized, tmp_path):
    if quantized:
        calibration = qairt.CalibrationConfig(dataset=[IMAGE, -IMAGE], act_precision=16)
        model = qairt.convert(detector(), calibration_config=calibration)
        compiled, x, soc_model = staged(model, soc_details="chipset:QCS6490"), IMAGE, "35"
    else:
        compiled, x, soc_model = staged(around_det()), X, "57"
    path = compiled.save(tmp_path / "m.onnx")
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators.count("EPContext") == sum(stage.kind == "npu" for stage in compiled.stages)
    assert not {"Conv", "MatMul"} & set(operators)
    expected, loaded = list(compiled(x).data.values())[-1], qairt.load(path)
    assert outline(loaded) == outline(compiled)
    assert_array_equal(list(loaded(x).data.values())[-1], expected)
    np.save(io := tmp_path / "io.npy", x)
    subprocess.run([sys.executable, "-c", STOCK, path, io, soc_model], check=True)
    assert_allclose(np.load(io), expected, atol=1e-3)


def load_without_source(compiled, tmp_path, monkeypatch):
    path = compiled.save(tmp_path / "m.bin")
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "other cache"))
    return qairt.load(path)


@pytest.mark.parametrize("samples", [None, [gated_inputs(2)]])
def test_a_stage_with_open_shapes_is_verified_without_the_source(samples, tmp_path, monkeypatch):
    proto = parse(
        """g (float[6,8] x, bool[6] keep) => (float[n,8] y) { a = MatMul(x, w)
            r = Compress<axis=0>(a, keep)  b = MatMul(r, w)  m = Mul(b, b)  y = Div(m, b) }""",
        w=np.eye(8, dtype=np.float32),
    )
    compiled = staged(qairt.convert(proto, samples=samples))
    loaded, inputs = load_without_source(compiled, tmp_path, monkeypatch), gated_inputs(2)
    assert_allclose(loaded(inputs | {"x": np.full((6, 8), 2.0)})["y"], 2, rtol=0.01)
    with pytest.raises(qairt.AccuracyError, match=r"In the stage 'g_stage3.*'Mul_m'"):
        loaded(inputs | {"x": np.full((6, 8), 4000.0)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m = Mul(x, x)  q = Div(m, x)  y = Unique(q)", "Input 'x' spans 400"),
        (
            "a = Reshape(x, cube)  d = Det(a)  m = Mul(d, d)  y = Div(m, d)",
            r"In the stage 'g_stage\d': Input 'd' spans 400",
        ),
    ],
)
def test_each_stage_has_limits_of_its_own(body, message, tmp_path, monkeypatch):
    proto = parse(f"g (float[8] x) => (float[n] y) {{ {body} }}", cube=np.int64([8, 1, 1]))
    loaded = load_without_source(staged(proto), tmp_path, monkeypatch)
    assert_allclose(loaded(np.full(8, 2.0))["y"], 2, rtol=0.01)
    for verify in ("auto", "off"):
        with pytest.raises(qairt.AccuracyError, match=message):
            loaded(np.full(8, 400.0), verify=verify)


def test_the_hosts_large_numbers_set_no_limit(tmp_path, monkeypatch):
    proto = parse("g (float[3,3] x) => (float y) { a = Relu(x)  y = Det(a) }")
    loaded = load_without_source(staged(proto), tmp_path, monkeypatch)
    assert loaded(np.eye(3) * 100)["y"] == pytest.approx(1e6, rel=0.01)


def test_saving_over_a_binary_removes_its_stages(saved):
    staged(parse("g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }")).save(saved)
    assert sorted(path.name for path in saved.parent.iterdir()) == ["m.bin", "m.bin.json"]
