"""What is saved was checked, and a loaded binary is verified or keeps to its limits."""

import json
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt._cli import main, net_run
from tests.accuracy.models import CONV, SQUARE, full, pixels, quantize_conv
from tests.numerics import cases
from tests.numerics.cases import case
from tests.support.graphs import parse


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Loads a file as another machine would, with an empty cache."""

    def load(path):
        monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "another cache"))
        return qairt.load(path)

    return load


def read_graph(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())["graphs"][0]


@pytest.mark.parametrize("verify", ["auto", "off"])
@pytest.mark.parametrize("name", ["m.bin", "m.onnx"])
def test_a_binary_without_its_source_keeps_to_its_limits(elsewhere, name, verify):
    loaded = elsewhere(qairt.compile(qairt.convert(SQUARE)).save(name))
    result = loaded(full(250), verify=verify)
    assert_allclose(result["y"], 250, rtol=0.01)
    assert result.run.verified.status == "skipped"
    for value in (400, -400):
        with pytest.raises(qairt.AccuracyError, match=r"Input 'x'.*400.*limits of -25\d to 25\d"):
            loaded(full(value), verify=verify)


def test_samples_widen_the_limits(elsewhere):
    compiled = qairt.compile(qairt.convert(SQUARE, samples=[full(400)]))
    assert_allclose(elsewhere(compiled.save("m.bin"))(full(400))["y"], 400, rtol=0.01)


LIMITS = {
    "inputs that meet in a product": (
        case("p = Mul(x, z) y = Div(p, z)", {"x": full(1), "z": full(1)}),
        {"x": (-256, 256), "z": (-256, 256)},
    ),
    "harmless saturation": (case("q = Mul(x, x) y = Tanh(q)", full(1)), {"x": None}),
    "one side only": (case("e = Exp(x) y = Add(e, x)", full(1)), {"x": (-65504, 11.09)}),
    "a large divisor": (
        case("a = Abs(x) s = Add(a, one) y = Div(x, s)", full(1), one=1.0),
        {"x": (-16384, 16384)},
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_limits_are_where_saturation_changes_the_result(name):
    (model, _), expected = LIMITS[name]
    graph = read_graph(qairt.compile(qairt.convert(model)).save("m.bin"))
    found = {binding["source"]["name"]: binding["safe_range"] for binding in graph["inputs"]}
    assert found == {n: ends and pytest.approx(ends, rel=0.15) for n, ends in expected.items()}


def test_a_mask_that_is_an_input_is_within_its_limits(elsewhere):
    model, inputs = cases.FED_MASK
    floats = qairt.compile(qairt.convert(model)).save("floats.bin")
    calibration = qairt.CalibrationConfig(dataset=[inputs])
    integers = qairt.compile(qairt.convert(model, calibration_config=calibration)).save("int.bin")
    for path in (floats, integers):
        assert_allclose(elsewhere(path)(inputs)["y"].sum(-1), 1, atol=0.05)


def test_a_quantized_binary_without_its_source_keeps_to_its_calibration(elsewhere):
    loaded = elsewhere(qairt.compile(quantize_conv()).save("m.bin"))
    assert loaded(pixels()).run.verified == ("skipped", "the source ONNX model is not at hand")
    with pytest.raises(qairt.AccuracyError, match="Input 'x' spans.*calibrated for 0 to"):
        loaded(255 * pixels())


def test_the_source_is_found_in_the_cache():
    loaded = qairt.load(qairt.compile(quantize_conv()).save("m.bin"))
    assert loaded(pixels()).run.verified.status == "passed"


def test_the_source_is_found_beside_the_binary_by_its_digest(elsewhere):
    onnx.save(CONV, "conv.onnx")
    path = qairt.compile(quantize_conv("conv.onnx")).save("m.bin")
    shutil.move("conv.onnx", "renamed.onnx")
    assert elsewhere(path)(pixels()).run.verified.status == "passed"


def test_another_model_under_the_sources_name_is_not_taken_for_it(elsewhere):
    onnx.save(SQUARE, "m.onnx")
    path = qairt.compile(qairt.convert("m.onnx")).save("m.bin")
    data = path.with_suffix(".onnx").read_bytes()
    path.with_suffix(".onnx").write_bytes(data.replace(b"Div", b"Add"))
    assert elsewhere(path)(full(2)).run.verified.status == "skipped"


def test_a_found_source_is_converted_as_it_was(elsewhere):
    text = "g (float[N,M] x, float[1] k) => (float[N,M] y) { y = Mul(x, k) }"
    onnx.save(parse(text), "m.onnx")
    model = qairt.convert("m.onnx", define_symbol=[("N", 2)], constant_inputs={"k": [3.0]})
    path = qairt.compile(model, shapes=[{"x": (2, 4)}, {"x": (2, 8)}]).save("m.bin")
    result = elsewhere(path)(full(5, (2, 8)))
    assert_allclose(result["y"], 15, rtol=0.01)
    assert result.run.verified.status == "passed"


def test_the_manifest_says_whether_the_binary_was_verified():
    compiled = qairt.compile(qairt.convert(SQUARE))
    assert read_graph(compiled.save("a.bin"))["verified"]["status"] == "skipped"
    compiled(full(2))
    assert read_graph(compiled.save("b.bin"))["verified"]["status"] == "passed"
    for model in (qairt.convert(SQUARE, samples=[full(400)]), quantize_conv()):
        verdict = read_graph(qairt.compile(model).save("c.bin"))["verified"]
        assert verdict["status"] == "passed"
        assert "on the emulator" in verdict["reason"]
    assert read_graph(qairt.load("c.bin").save("d.bin"))["verified"] == verdict


def test_a_binary_that_gets_a_sample_wrong_is_not_saved(tmp_path):
    model = qairt.convert(SQUARE, samples=[full(2), full(3), full(400), full(4)])
    compiled = qairt.compile(model, config=qairt.CompileConfig(backend="HTP", repairs=False))
    with pytest.raises(qairt.AccuracyError, match="was not saved.*'Mul_q'.*verify=False"):
        compiled.save("m.bin")
    assert not list((tmp_path / "work").iterdir())
    assert read_graph(compiled.save("m.bin", verify=False))["verified"]["status"] == "skipped"


def test_a_saved_binary_has_the_models_tensors_and_no_path(tmp_path):
    onnx.save(SQUARE, "private name.onnx")
    model = qairt.convert(tmp_path / "work" / "private name.onnx", samples=[full(2)])
    model.name = "m"
    path = qairt.compile(model).save("m.bin")
    text = (manifest := path.with_name("m.bin.json")).read_text()
    assert not any(part in text for part in ("private", tmp_path.name))
    manifest.unlink()
    bare = qairt.load(path)
    assert [t.name for t in (*bare.input_tensors, *bare.output_tensors)] == ["x", "y"]


def test_a_model_outlives_the_cache(cache_dir):
    model = qairt.convert(CONV)
    compiled = qairt.compile(model)
    uses = (
        lambda: qairt.load(compiled.save("m.bin")),
        lambda: qairt.load(compiled.save("m.onnx")),
        lambda: qairt.load(model.save("m.dlc")),
        lambda: qairt.compile(model),
        lambda: compiled,
    )
    results = []
    for use in uses:
        shutil.rmtree(cache_dir)
        results.append(use()(pixels())["y"])
    assert_array_equal(results, [results[-1]] * len(uses))


@pytest.fixture
def run(capsys, monkeypatch):
    def run_line(line, status=0):
        monkeypatch.setattr("sys.argv", line.split())
        with pytest.raises(SystemExit) as ended:
            (net_run if line.startswith("qairt-net-run") else main).main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return " ".join((printed.err if status else printed.out).split())

    onnx.save(SQUARE, "m.onnx")
    for value in (2, 400):
        full(value).tofile(f"{value}.raw")
    return run_line


def test_compile_and_inspect_say_whether_it_was_verified(run):
    assert "verified skipped: it had no samples" in run("qairt compile m.onnx")
    assert "Input 'x' is limited to -25" in run("qairt inspect m.bin")
    assert "verified passed: on 1 sample" in run("qairt compile m.onnx -i 400.raw")
    assert "Verification passed" in run("qairt inspect m.bin")
    (graph,) = json.loads(run("qairt inspect m.bin --json"))["graphs"]
    assert graph["verified"]["status"] == "passed"
    assert graph["limits"]["x"][1] > 400
    assert "was not saved" in run("qairt compile m.onnx -i 400.raw --repairs none -o n.bin", 1)


def test_the_commands_fail_and_write_no_wrong_output(run, tmp_path):
    run("qairt compile m.onnx")
    assert "item 1 of the inputs" in run("qairt run m.bin -i 2.raw -i 400.raw -o y.npz", 1)
    assert not (tmp_path / "work/y.npz").exists()
    assert "'Mul_q'" in run("qairt bench m.bin -i 400.raw -n 3", 1)

    (tmp_path / "work/list.txt").write_text("2.raw\n400.raw\n2.raw\n")
    line = "qairt-net-run --backend HTP --retrieve_context m.bin --input_list list.txt"
    assert "'Mul_q'" in run(line, 1)
    (written,) = (tmp_path / "work/output").glob("Result_*/*")
    assert_allclose(np.fromfile(written, np.float32), 2, rtol=0.01)
