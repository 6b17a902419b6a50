import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import qairt
from qairt._cli.main import COMMANDS, main
from tests.support.graphs import conv, normal, on_cpu, parse, quantized_conv, two_heads
from tests.support.processes import run_python


@pytest.fixture
def qairt_(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with some models; gives what it printed."""
    monkeypatch.chdir(tmp_path)
    for name, proto in {"conv": conv("N"), "heads": two_heads(), "qconv": quantized_conv()}.items():
        onnx.save(proto, f"{name}.onnx")

    def run(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return (
            printed.err if status else json.loads(printed.out) if "--json" in line else printed.out
        )

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(qairt_, command):
    assert f"  {command} " in qairt_("--help")
    assert "--help" in qairt_(f"{command} --help")


def test_importing_and_help_load_no_heavy_or_native_package():
    script = """
import sys, qairt
from qairt._cli.main import main
try:
    main(["--help"])
finally:
    assert not {"numpy", "pydantic", "onnx", "onnxruntime", "rich", "ctypes"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    run_python("""
        import sys
        [getattr(qairt, name) for name in qairt.__all__]
        assert not {"onnx", "onnxruntime", "paramiko"} & set(sys.modules)
        assert "libQnn" not in open("/proc/self/maps").read()
    """)


def test_compile_inspect_and_run(qairt_):
    made = qairt_("compile conv.onnx --dim N=1 --chip sm8550 -O 1 --vtcm 2 --json")
    assert (made["file"], made["chipset"], made["graphs"]) == ("conv.bin", "SM8550", ["conv"])
    described = qairt_("inspect conv.bin --json")
    (graph,) = described["graphs"]
    assert (described["dsp_arch"], graph["inputs"][0]["shape"]) == ("v73", [1, 3, 8, 8])
    assert (graph["settings"]["vtcm_mb"], graph["settings"]["optimization_level"]) == (2, 1)
    np.save("x.npy", x := normal(1, 3, 8, 8))
    assert "HTP SM8550 (emulated), 1 inference" in qairt_("run conv.bin -i x.npy -o out.npz")
    assert_allclose(np.load("out.npz")["y"], on_cpu(conv(), {"x": x})["y"], atol=0.02)


def test_inspect_shows_every_format(qairt_):
    qairt_("compile qconv.onnx -o ctx.onnx")
    assert "uint8, scale 0.03125, offset -128" in qairt_("inspect qconv.onnx")
    assert "[N, 3, 8, 8]" in qairt_("inspect conv.onnx")
    assert qairt_("inspect ctx.onnx --json")["format"] == "EPContext model"


def test_run_takes_named_files_archives_and_several_inferences(qairt_):
    a, b = normal(1, 4), normal(1, 4, seed=1)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", a=b, b=a)
    report = qairt_("run heads.onnx -i a=a.npy -i b.npy -i both.npz -o out.npz --json")
    assert (report["run"]["backend"], report["run"]["inferences"]) == ("CPU", 2)
    saved = np.load("out.npz")
    assert_allclose([saved["0/gap"], saved["1/gap"]], [b - a, a - b])


def test_run_makes_random_inputs_and_a_chip_means_htp(qairt_):
    report = qairt_("run conv.onnx --chip SM8650 --json")
    assert (report["random_inputs"], report["run"]["verified"]["status"]) == (True, "passed")
    assert report["outputs"][0]["shape"] == [1, 4, 6, 6]


def test_names_from_a_model_stay_text(qairt_):
    proto = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    proto.graph.node[0].output[0] = proto.graph.output[0].name = "[bold]y\x1b[2J"
    onnx.save(proto, "odd.onnx")
    for command in ("run", "inspect"):
        assert "[bold]y\\x1b[2J" in qairt_(f"{command} odd.onnx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile conv.onnx", "open dimensions: 'x' [N, 3, 8, 8]"),
        ("compile conv.onnx --dim N=one", "define_symbol: Input should be a valid integer"),
        ("compile heads.onnx -o heads.onnx", "would overwrite the model"),
        ("run conv.onnx --dim N", "--dim takes NAME=VALUE"),
        ("run conv.onx", "There is no file 'conv.onx'"),
        ("run conv.onnx -b npu", "Unknown backend 'npu'"),
        ("run conv.onnx -o out.txt", "must end in .npz"),
        ("run heads.onnx -i c=conv.onnx", "'c', which is no input"),
        ("chips SM9999", "Unknown chipset"),
    ],
)
def test_errors_are_messages_without_a_traceback(qairt_, line, message):
    printed = qairt_(line, status=1)
    assert printed.startswith("error: ")
    assert message in printed


def test_an_unknown_command_gets_the_nearest(qairt_):
    assert "Did you mean 'compile'" in qairt_("compil", status=2)


def test_chips(qairt_):
    (chip,) = qairt_("chips sm8650 --json")
    assert (chip["soc_model"], chip["dsp_arch"], chip["fp16"]) == (57, "v75", True)
    assert "Snapdragon 8 Gen 3" in qairt_("chips")


def test_doctor_passes_and_can_fail(qairt_, monkeypatch):
    assert qairt_("doctor --json")["self_test"]["HTP"].startswith("passed")
    monkeypatch.setenv("QAIRT_HTP_LIBRARY", "absent.so")
    qairt_("doctor", status=1)


def test_a_terminal_shows_progress(qairt_):
    ours, theirs = pytest.importorskip("pty", exc_type=ImportError).openpty()
    command = [sys.executable, "-m", "qairt", "run", "heads.onnx"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        shown = b""
        while b"Reading heads.onnx" not in shown:
            shown += os.read(ours, 4096)
        assert b"Reading" not in process.communicate()[0]
    assert process.returncode == 0
    os.close(ours)
    os.close(theirs)


def test_run_picks_the_graph_that_fits_its_input(qairt_, x):
    shapes = [{"x": (batch, 3, 8, 8)} for batch in (1, 2)]
    qairt.compile(qairt.convert("conv.onnx"), shapes=shapes).save("both.bin")
    np.save("two.npy", np.concatenate([x, x]))
    assert qairt_("run both.bin -i two.npy --json")["outputs"][0]["shape"] == [2, 4, 6, 6]


def test_errors_name_the_flags_and_no_repeated_value_is_dropped(qairt_):
    assert "define_symbol is --dim" in qairt_("compile conv.onnx", status=1)
    assert "'N' both 1 and 2" in qairt_("compile conv.onnx --dim N=1 --dim N=2", status=1)


def test_names_survive_a_windows_code_page(qairt_, monkeypatch):
    onnx.save(conv(), "模型.onnx")
    monkeypatch.setattr(sys, "stdout", piped := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    qairt_("inspect 模型.onnx")
    piped.flush()
    assert rb"Graph \u6a21\u578b" in piped.buffer.getvalue()


def test_a_failure_on_random_inputs_says_that_they_were_random(qairt_):
    text = "g (float[1,3,H,W] x) => (float[1,4,A,B] y) { y = Conv(x, w) }"
    onnx.save(parse(text, w=normal(4, 3, 3, 3)), "open.onnx")
    assert "with 1 for each open dimension" in qairt_("run open.onnx", status=1)


def test_each_of_several_models_takes_the_flags_that_name_its_inputs(qairt_):
    onnx.save(parse("g (float[n] v, float k) => (float[n] y) { y = Mul(v, k) }"), "v.onnx")
    qairt_("compile conv.onnx v.onnx --shape x=2,3,8,8 --dim n=4 --constant k=3 -o both.bin")
    graphs = qairt.load("both.bin").graphs
    shapes = {name: [tensor.shape for tensor in graph.inputs] for name, graph in graphs.items()}
    assert shapes == {"conv": [(2, 3, 8, 8)], "v": [(4,)]}
    for flag in ("--dim", "--shape", "--constant"):
        assert f"{flag} names 'q', which no" in qairt_(f"compile conv.onnx v.onnx {flag} q=1", 1)


def write_app_config():
    core = {"core_id": 0, "perf_profile": "power_saver", "rpc_control_latency": 100}
    content = {
        "graphs": [{"graph_names": ["heads"], "vtcm_mb": 2, "O": 3}],
        "devices": [{"soc_model": 43, "dsp_arch": "v73", "cores": [core]}],
        "context": {"weight_sharing_enabled": False},
        "memory": {"mem_type": "shared_buffer"},
    }
    Path("htp.json").write_text(json.dumps(content))


def test_compile_takes_an_apps_backend_json_and_lists_what_is_for_running(qairt_):
    write_app_config()
    line = [sys.executable, "-m", "qairt", *"compile heads.onnx --config htp.json".split()]
    run = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "HTP of SM8550" in run.stdout
    assert "'memory' is not applied, since it is for running" in run.stderr
    assert "'perf_profile', 'rpc_control_latency' are not kept in a binary" in run.stderr


@pytest.mark.filterwarnings("ignore:.*not applied")
def test_bench_names_its_power_profile(qairt_):
    write_app_config()
    line = "bench heads.onnx -n 2"
    assert "Power profile: system_settings, the default" in qairt_(line)
    assert "Power profile: burst." in qairt_(f"{line} --perf-profile burst")
    assert qairt_(f"{line} -b HTP --config htp.json --json")["perf_profile"] == "power_saver"
