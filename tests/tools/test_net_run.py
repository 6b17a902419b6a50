import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_qnn
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import qairt
from qairt._cli import net_run
from qairt._core.errors import QairtError, QairtWarning
from qairt._formats.result_tree import name_files
from qairt._targets.remote.net_run_profile import parse_profile
from qairt.api._net_run import flags as net_run_flags
from qairt.api._net_run import job as net_run_job
from tests.support.graphs import conv, normal, on_cpu, parse, sqnr_db

X = [normal(1, 3, 8, 8, seed=seed) for seed in range(3)]
Y = [on_cpu(conv(), {"x": x})["y"] for x in X]
ON_CPU = "--backend CPU --model conv.onnx --input_list list.txt"
ON_HTP = "--backend libQnnHtp.so --retrieve_context conv.bin --input_list list.txt"
PROGRAM = [sys.executable, "-c", "from qairt._cli.net_run import main; main()"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net_run")
    onnx.save(conv(), folder / "conv.onnx")
    onnx.save(conv(name="other", seed=2), folder / "other.onnx")
    models = [qairt.convert(folder / f"{name}.onnx") for name in ("conv", "other")]
    for model in models:
        model.save(folder / f"{model.name}.dlc")
    qairt.compile(models[0]).save(folder / "conv.bin")
    qairt.compile(models).save(folder / "both.bin")
    for index, x in enumerate(X):
        x.tofile(folder / f"{index}.raw")
    (folder / "list.txt").write_text("%y\nx:=0.raw\nx:=1.raw\nx:=2.raw\n")
    return folder


@pytest.fixture(autouse=True)
def _folder(built, tmp_path, monkeypatch):
    for file in built.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    monkeypatch.chdir(tmp_path)


def run(flags):
    net_run._run(shlex.split(flags), "qairt-net-run")
    return yaml.safe_load(Path("output/execution_metadata.yaml").read_text())


def written(folder="output"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.raw"))


def assert_results(expected, folder="output"):
    assert len(list(Path(folder).glob("*Result*"))) == len(expected)
    for index, y in enumerate(expected):
        assert sqnr_db(y.ravel(), np.fromfile(f"{folder}/Result_{index}/y.raw", np.float32)) > 50


@pytest.mark.parametrize(
    "flags",
    [
        ON_HTP,
        "--backend=htp --model=libQnnModelDlc.so --dlc_path=conv.dlc --input_list=list.txt",
        "--backend QnnHtp.dll --model conv.onnx --input_list list.txt --asynchronous",
        "--backend libQnnCpu.so --model conv.onnx --input_list list.txt --synchronous",
    ],
)
def test_binaries_dlcs_and_onnx(flags):
    metadata = run(flags)
    assert_results(Y)
    assert (metadata["finished"], metadata["inferences_completed"]) == (True, 3)
    (graph,) = metadata["graphs"]
    on_npu = "Cpu" not in flags
    assert (graph["backend"], graph["emulated"]) == ("HTP" if on_npu else "CPU", on_npu)
    assert graph["output_tensors"] == {
        "y": {"file": "y.raw", "datatype": "float32", "dimensions": [1, 4, 6, 6]}
    }


def test_the_library_at_a_path_is_the_one_that_is_loaded():
    Path("conv.bin.json").unlink()
    library = Path(onnxruntime_qnn.LIB_DIR_FULL_PATH, "libQnnHtp.so")
    run(ON_HTP.replace("libQnnHtp.so", shlex.quote(str(library))))
    assert_results(Y)
    Path("libQnnHtp.so").write_text("not a library")
    with pytest.raises(QairtError, match=r"libQnnHtp\.so"):
        run(ON_HTP)


@pytest.mark.parametrize("model", ["--retrieve_context both.bin", "--dlc_path conv.dlc,other.dlc"])
def test_a_folder_for_each_graph(model):
    run(f"--backend HTP {model} --input_list __,list.txt")
    assert_results([on_cpu(conv(seed=2), {"x": x})["y"] for x in X], "output/other")
    assert not Path("output/conv").exists()
    assert run(f"--backend HTP {model} --input_list list.txt,list.txt")["inferences_completed"] == 6
    assert_results(Y, "output/conv")


def test_native_files_hold_the_quantized_values():
    calibration = qairt.CalibrationConfig(dataset=X)
    compiled = qairt.compile(qairt.convert("conv.onnx", calibration_config=calibration))
    compiled.save("conv.bin")
    into, out = (
        tensors[0].quantization for tensors in (compiled.input_tensors, compiled.output_tensors)
    )
    run(f"{ON_HTP} --keep_num_outputs 1")
    real = np.fromfile("output/Result_0/y.raw", np.float32)
    (np.rint(X[0] / into.scale) - into.offset).astype(np.uint8).tofile("q.raw")
    Path("list.txt").write_text("q.raw")
    with pytest.raises(QairtError, match=r"192 bytes.*768.*--use_native_input_files"):
        run(ON_HTP)
    for flags in (
        "--use_native_input_files --use_native_output_files",
        "--native_input_tensor_names conv:x --output_data_type native_only",
    ):
        run(f"{ON_HTP} {flags}")
        stored = np.fromfile("output/Result_0/y_native.raw", np.uint8)
        np.testing.assert_allclose((stored.astype(int) + out.offset) * out.scale, real, atol=1e-5)
        Path("output/Result_0/y_native.raw").unlink()


@pytest.mark.parametrize("base", [ON_CPU, ON_HTP])
def test_each_line_of_a_batch_gets_its_own_result(base):
    assert run(f"{base} --batch_multiplier 2 --num_inferences 3")["inferences_completed"] == 3
    assert_results([*Y, *Y[:2]])


def test_an_output_without_the_batch_is_not_cut_between_lines():
    text = "g (float[2,4] x) => (float[2,4] y, float[4,2] t) { y = Neg(x)  t = Transpose(x) }"
    onnx.save(parse(text), "g.onnx")
    x = normal(2, 4)
    for index, row in enumerate(x):
        row.tofile(f"{index}.raw")
    Path("rows.txt").write_text("0.raw\n1.raw\n")
    with pytest.warns(QairtWarning, match=r"'t' \[4, 2\] does not begin with the batch of 2"):
        run("--backend CPU --model g.onnx --input_list rows.txt")
    assert_results(-x)
    assert Path("output/Result_1/t.raw").read_bytes() == x.T.tobytes()


@pytest.mark.parametrize(
    ("library", "remedy"),
    [("libQnnSaver.so", "backend_type=saver"), ("./patched.so", "QAIRT_<BACKEND>_LIBRARY")],
)
def test_a_library_that_is_no_backend_has_a_remedy(library, remedy):
    with pytest.raises(QairtError, match=remedy):
        run(f"--backend {library} --dlc_path conv.dlc --input_list list.txt")


def test_counts_and_kept_results():
    assert run(f"{ON_CPU} --num_inferences 7 --keep_num_outputs 4")["inferences_completed"] == 7
    assert_results([*Y, Y[0]])
    assert run(f"{ON_CPU} --duration 0.1 --keep_num_outputs 0")["inferences_completed"] >= 1


def test_fps_waits_between_inferences(monkeypatch):
    waits = []
    monkeypatch.setattr(
        net_run_job, "time", type("Clock", (), {"monotonic": float, "sleep": waits.append})
    )
    run(f"{ON_CPU} --fps 4")
    assert waits == [0, 0.25, 0.25]


@pytest.mark.parametrize(
    ("flag", "rounds"),
    [("", 1), ("--max_input_cache_tensor_sets 2", 3), ("--max_input_cache_size_mb 0.001", 3)],
)
def test_the_input_cache(monkeypatch, flag, rounds):
    reads, read = [], net_run_job.read_input_list
    monkeypatch.setattr(net_run_job, "read_input_list", lambda *a: reads.append(a) or read(*a))
    run(f"{ON_CPU} --num_inferences 7 {flag}")
    assert len(reads) == rounds


@pytest.mark.parametrize(
    "flag",
    [
        "--debug",
        "--set_output_tensors c",
        "--set_output_tensors conv:c",
        "--set_output_tensors names.txt",
    ],
)
def test_intermediate_tensors(flag):
    Path("names.txt").write_text("conv:c\r\n", "utf-16")
    run(f"{ON_CPU} {flag} --keep_num_outputs 1")
    assert written() == ["Result_0/c.raw", "Result_0/y.raw"]


def test_a_config_file_reaches_the_backend():
    def configure(**htp):
        Path("htp.json").write_text(json.dumps(htp))

    extensions = {
        "shared_library_path": "libQnnHtpNetRunExtensions.so",
        "config_file_path": "htp.json",
    }
    Path("config.json").write_text(json.dumps({"backend_extensions": extensions}))
    flags = "--backend HTP --dlc_path conv.dlc --input_list list.txt --config_file config.json"
    configure(devices=[{"soc_id": 69, "cores": [{"perf_profile": "burst"}], "new_key": 1}])
    with pytest.warns(QairtWarning, match="'new_key' is unknown"):
        metadata = run(f"{flags} --perf_profile balanced")
    assert metadata["graphs"][0]["chipset"] == "SM8750"
    configure(graphs=[{"graph_names": ["conv"], "vtcm_mb": 64}])
    with pytest.raises(QairtError, match="64"):
        run(flags)


def test_flags_become_execution_options():
    flags = net_run_flags.parse_flags(
        shlex.split(
            f"{ON_HTP} --timeout 2500 --shared_buffer --use_mmap --log_level verbose "
            "--device_options 'device_id:1;core_id:2' --platform_options a:b "
            "--op_packages p.so:P:HTP"
        ),
        "qairt-net-run",
    )
    config = qairt.ExecutionConfig(**net_run_flags.make_execution_fields(flags, "HTP"))
    (device,) = config.device_custom_configs
    assert (config.timeout, config.use_mmap, config.platform_options) == (0.0025, True, "a:b")
    assert (device.device_id, device.cores[0].core_id) == (1, 2)
    assert config.memory_custom_config.mem_type == "shared_buffer"
    assert config.op_packages[0].interface_provider == "P"


def test_profiles():
    run("--backend HTP --model conv.onnx --input_list list.txt --profiling_level detailed")
    log = parse_profile(Path("output/qnn-profiling-data_0.log").read_bytes())
    assert len(log.inferences) == 3
    assert log.loading.seconds > 0
    assert any("Conv_c" in (event.node or "") for event in log.inferences[2].events)
    (graph,) = json.loads(Path("output/profile.json").read_text())["graphs"]
    assert ["Conv_c", "Relu_y"] in [node["nodes"] for node in graph["nodes"]]


def test_tensor_names_stay_inside_the_output_folder():
    model = parse("g (float[1,3,8,8] x) => (float[] a, float[] b) { a = Relu(x) b = Neg(x) }")
    for node, output, name in zip(
        model.graph.node, model.graph.output, ["../../up", "/up"], strict=True
    ):
        node.output[0] = output.name = name
    onnx.save(model, "conv.onnx")
    tensors = run(f"{ON_CPU} --keep_num_outputs 1")["graphs"][0]["output_tensors"]
    assert written() == ["Result_0/_up.raw", "Result_0/_up_2.raw"]
    assert Path("output/Result_0", tensors["/up"]["file"]).read_bytes() == (-X[0]).tobytes()


@given(st.lists(st.text("aA_/.2\\", max_size=4) | st.text(), unique=True))
def test_file_names_are_plain_and_distinct(names):
    words = name_files(names, "Output")
    assert len({word.lower() for word in words.values()}) == len(names)
    assert all(word.isidentifier() for word in words.values())


def test_a_bad_line_keeps_the_results_before_it():
    Path("2.raw").write_bytes(b"1234")
    with pytest.raises(QairtError, match="line 4"):
        run(ON_CPU)
    assert_results(Y[:2])
    metadata = yaml.safe_load(Path("output/execution_metadata.yaml").read_text())
    assert (metadata["finished"], metadata["inferences_completed"]) == (False, 2)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without telling it")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_finished_results(number):
    flags = f"{ON_CPU} --duration 500 --fps 50 --profiling_level client"
    with subprocess.Popen(
        [*PROGRAM, *flags.split()],
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("output/Result_2").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert_results([Y[index % 3] for index in range(max(len(written()), 3))])
    assert yaml.safe_load(Path("output/execution_metadata.yaml").read_text())["finished"] is False
    assert parse_profile(Path("output/qnn-profiling-data_0.log").read_bytes()).inferences


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{ON_CPU} --ouput_dir=x", "Did you mean '--output_dir'"),
        (f"{ON_CPU} other.txt", "belongs to no flag"),
        (f"{ON_CPU} --binary_updates u.yaml", "--binary_updates is not supported"),
        (f"{ON_CPU} --direct_mode", "--direct_mode is not supported"),
        (f"{ON_CPU} --num_inferences 0", "not a whole number of at least 1"),
        (f"{ON_CPU} --debug --set_output_tensors c", "exclude each other"),
        (f"{ON_CPU} --perf_profile brust", "burst"),
        (f"{ON_CPU} --native_input_tensor_names z", "'z', which is not an input"),
        (f"{ON_CPU} --device_options core_id:1", "is for HTP"),
        (f"{ON_CPU} --input_list absent.txt", "Cannot read absent.txt"),
        (f"{ON_CPU} --model libconv.so", "is a model library"),
        (f"{ON_CPU} --backend lib/libQnnHtp.so", "does not exist"),
        (f"{ON_CPU} --backend libQnnHpt.so", "Did you mean 'libQnnHtp.so'"),
        (f"{ON_CPU} --output_dir list.txt/output", "Cannot write to"),
        (f"{ON_HTP} --debug", "compile"),
        (f"{ON_HTP} --backend CPU", "compiled for HTP"),
        (f"{ON_HTP} --retrieve_context both.bin", "the graphs are 'conv', 'other'"),
        ("--backend CPU --input_list list.txt", "no model to run"),
        ("--model conv.onnx", "--backend is required"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_and_writes_nothing(flags, message):
    with pytest.raises((QairtError, ValidationError), match=message):
        run(flags)
    assert not Path("output").exists()


@pytest.mark.parametrize("program", [PROGRAM, [sys.executable, "-m", "qairt", "net-run"]])
def test_both_programs(program):
    def call(flags):
        return subprocess.run([*program, *flags.split()], capture_output=True, text=True)

    assert "--retrieve_context" in call("--help").stdout
    assert call(ON_CPU).stdout == "conv: 3 inferences on CPU; 3 results in output\n"
    refused = call(f"{ON_CPU} --direct_mode")
    assert refused.returncode != 0
    assert "--direct_mode is not supported" in refused.stderr
    assert "Traceback" not in refused.stderr
