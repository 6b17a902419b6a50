"""`append_execution_provider`, with each option's effect seen on Qualcomm's emulator."""

import csv
import json
import zipfile

import numpy as np
import onnxruntime
import pytest

import qairt
from qairt._compiler.lower.toolchain import describe
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._protocol.options import FileFormat
from qairt.providers import append_execution_provider
from tests.support import graphs

QNN, WEBGPU, CPU = "QNNExecutionProvider", "WebGpuExecutionProvider", "CPUExecutionProvider"


def test_a_stock_session_runs_on_htp(stock_session):
    outcome = stock_session(("QNN", {"soc_model": 57, "htp_performance_mode": "burst"}))
    assert list(outcome.placement) == [QNN]
    assert 55 < outcome.sqnr < 80, "the error of float16, which the CPU does not make"
    assert outcome.warnings == []


def test_no_options_means_htp(stock_session):
    assert list(stock_session((QNN, None)).placement) == [QNN]


def test_fp32_is_asked_for_in_vain(stock_session):
    outcome = stock_session(("QNN", {"soc_model": 57, "enable_htp_fp16_precision": 0}))
    assert outcome.sqnr < 80
    assert "is ignored" in outcome.warnings[0]


def test_bf16_is_coarser_than_fp16(stock_session):
    assert 35 < stock_session(("QNN", {"soc_model": 88, "htp_bf16_enable": True})).sqnr < 55


@pytest.mark.parametrize("order", [(QNN, WEBGPU), (WEBGPU, QNN)])
def test_the_provider_appended_first_gets_the_nodes(stock_session, lavapipe, order):
    outcome = stock_session(*[(name, None) for name in order])
    assert outcome.providers == [*order, CPU]
    assert list(outcome.placement) == [order[0]]


def test_a_built_in_provider_keeps_its_place_before_a_plugin(stock_session):
    outcome = stock_session(("Azure", None), ("QNN", {"soc_model": 57}))
    assert outcome.providers == ["AzureExecutionProvider", QNN, CPU]


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({"backend_type": "saver"}, '"Conv2d"'),
        (
            {"qnn_saver_path": "libQnnSaver.so", "qnn_context_priority": "normal_high"},
            ".priority=(Qnn_Priority_t)150",
        ),
    ],
)
def test_the_saver_records_the_calls(stock_session, tmp_path, options, recorded):
    outcome = stock_session(("QNN", options))
    assert recorded in (tmp_path / "saver_output/saver_output.c").read_text()
    assert outcome.sqnr < 10
    assert "Results will be incorrect" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"backend_type": "ir"}, "*.dlc"),
        ({"soc_model": 57, "dump_qnn_ir_dlc": True, "dump_qnn_ir_dlc_dir": "out"}, "out/*.dlc"),
    ],
)
def test_the_ir_backend_writes_a_dlc_and_cannot_run(stock_session, tmp_path, options, pattern):
    outcome = stock_session(("QNN", options))
    (dlc,) = tmp_path.glob(pattern)
    assert zipfile.is_zipfile(dlc)
    assert "execute error" in outcome.run_error
    assert "Results will be incorrect" in outcome.warnings[0]


def test_graphs_traces_and_the_profile_are_written(stock_session, tmp_path):
    options = {
        "soc_model": 57,
        "dump_json_qnn_graph": True,
        "json_qnn_graph_dir": "lowered",
        "dump_qnn_ep_input_graph": True,
        "dump_qnn_ep_input_graph_dir": "given",
        "enable_framework_op_trace": True,
        "framework_op_trace_dir": "trace",
        "profiling_level": "detailed",
        "profiling_file_path": "profile.csv",
    }
    assert stock_session(("QNN", options)).sqnr > 55
    (lowered,) = tmp_path.glob("lowered/*_0.json")
    nodes = json.loads(lowered.read_text())["graph"]["nodes"]
    assert "Conv2d" in {node["type"] for node in nodes.values()}
    assert any("Conv_c" in path.read_text() for path in tmp_path.glob("given/*.json"))
    assert "Relu_y" in (tmp_path / "trace/qnn_op_trace.json").read_text()
    with (tmp_path / "profile.csv").open() as profile:
        assert any(row["Message"] == "NODE" for row in csv.DictReader(profile))


@pytest.mark.parametrize(("soc_model", "vtcm_mb", "mode"), [(43, 2, 1), (69, 8, 3)])
def test_chip_vtcm_and_finalization_mode_reach_the_binary(
    stock_session, tmp_path, soc_model, vtcm_mb, mode
):
    options = {
        "soc_model": soc_model,
        "vtcm_mb": vtcm_mb,
        "htp_graph_finalization_optimization_mode": mode,
    }
    stock_session(("QNN", options), entries={"ep.context_enable": "1"})
    (binary,) = tmp_path.glob("*.bin")
    described = describe(binary, FileFormat.BINARY)
    assert described.soc_model == soc_model
    settings = described.graphs[0].settings
    assert (settings["vtcm_mb"], settings["optimization_level"]) == (vtcm_mb, mode)


@pytest.mark.parametrize(
    ("offload", "on_cpu"), [(None, ["DequantizeLinear", "QuantizeLinear"]), (False, [])]
)
def test_io_quantization_is_offloaded_unless_told_otherwise(stock_session, offload, on_cpu):
    model = graphs.parse(
        """g (float[1,3,8,8] x) => (float[1,3,8,8] y) {
            a = QuantizeLinear(x, wide, middle)  b = DequantizeLinear(a, wide, middle)
            c = Sigmoid(b)
            d = QuantizeLinear(c, unit, zero)  y = DequantizeLinear(d, unit, zero)
        }""",
        wide=np.float32(1 / 32),
        middle=np.uint8(128),
        unit=np.float32(1 / 256),
        zero=np.uint8(0),
    )
    options = {"soc_model": 57, "offload_graph_io_quantization": offload}
    outcome = stock_session(("QNN", options), model=model)
    assert sorted(outcome.placement.get(CPU, [])) == on_cpu
    assert "Sigmoid" in outcome.placement[QNN]
    assert outcome.sqnr > 35


@pytest.mark.parametrize(
    ("options", "messages"),
    [
        ({"backend_type": "cpu"}, ["libQnnCpu.so", "onnxruntime_qnn", "QAIRT SDK"]),
        ({"backend_path": "lib/libQnnHtp.so"}, ["cannot find the library /", "lib/libQnnHtp.so"]),
        ({"backend_path": "./x.npy"}, ["does not start", "x.npy"]),
        ({"backend_type": "gpu"}, ["only on Adreno", "WebGPU"]),
        ({"soc_model": 57, "device_id": 3}, ["does not start", "device_id=3"]),
        ({"op_packages": "Op:missing.so:Get"}, ["does not start", "missing.so"]),
        ({"enable_htp_shared_memory_allocator": 1}, ["libcdsprpc.so"]),
    ],
)
def test_a_backend_that_cannot_start_is_an_error_and_not_the_cpu(stock_session, options, messages):
    outcome = stock_session(("QNN", options))
    assert outcome.refusal.startswith("UnsupportedError")
    assert all(message in outcome.refusal for message in messages), outcome.refusal
    assert not outcome.appended


def test_webgpu_without_a_driver_says_what_to_install(stock_session, no_gpu):
    assert "lavapipe" in stock_session(("WebGPU", None)).refusal


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("OpenVINO", "onnxruntime-openvino"),
        ("XNNPACK", "--use_xnnpack"),
        ("WebNN", "only in browsers"),
        ("JS", "only in browsers"),
        ("VitisAI", "Ryzen AI"),
        ("CoreML", "macOS"),
    ],
)
def test_an_absent_provider_says_where_to_get_it(name, remedy):
    options = onnxruntime.SessionOptions()
    with pytest.raises(UnsupportedError, match=f"The {name} provider is not in .*{remedy}"):
        append_execution_provider(options, name)
    assert not options.has_providers()


def test_session_options_must_be_onnx_runtimes():
    with pytest.raises(ArgumentError, match=r"a dict\. Expected an onnxruntime\.SessionOptions"):
        qairt.providers.append_execution_provider({}, "QNN")
