"""What holds for a device over either transport, by the worker and by qnn-net-run."""

import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import qairt
from qairt._core.backends import HTP
from qairt.api._placement import find_target
from tests.devices.rig.device import CHIPSET
from tests.stages.models import gated, gated_inputs
from tests.support import graphs, real_models

SECOND_PROCESS = """
import logging, sys, numpy, qairt
logging.getLogger("qairt.device").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("qairt.device").setLevel("INFO")
device = qairt.Device.model_validate_json(sys.argv[2])
print(qairt.load(sys.argv[1])(numpy.ones((1, 3, 8, 8), "float32"), device=device).run.device)
"""


def test_resnet18_gives_the_local_result_by_both_routes(rig, compile_for_device):
    photograph = real_models.photograph("chelsea")
    with compile_for_device(qairt.convert(real_models.resnet18())) as compiled:
        local = compiled(photograph, verify="off")["logits"]
        assert 281 <= local.argmax() <= 285  # the cats
        for device in (rig.with_python, rig.without_python):
            result = compiled(photograph, device=device, verify="off")
            assert_array_equal(result["logits"], local)
            run = result.run
            assert (run.device, run.chipset, run.emulated) == (rig.label, CHIPSET, True)


def test_a_model_is_compiled_for_the_devices_chip_and_verified(device):
    x = graphs.normal(2, 3, 8, 8)
    with qairt.convert(graphs.conv("N")) as model:
        result = model(x, backend="HTP", device=device)
        assert_array_equal(result["y"], model(x, backend="HTP", soc_details=CHIPSET)["y"])
    assert (result.run.chipset, result.run.verified.status) == (CHIPSET, "passed")


def test_a_binary_for_a_newer_chip_is_refused_before_it_is_sent(
    device, compile_for_device, x, sent
):
    compiled = compile_for_device(qairt.convert(graphs.conv()), chipset="SM8750")
    with pytest.raises(qairt.QairtError, match=f"SM8750.*{CHIPSET}"):
        compiled(x, device=device)
    assert sent() == []


def test_awkward_names_stay_text(device, rig, compile_for_device, tmp_path):
    mark = rig.scratch / "mark"
    awkward = f'it\'s "a"; $(touch {rig.on_device(mark)})'
    proto = graphs.parse("g (float[4] a, float[4] b) => (float[4] c) { c = Sub(a, b) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = f"in {awkward}"
    proto.graph.output[0].name = proto.graph.node[0].output[0] = f"../../out {awkward}"
    path = tmp_path / "it's $(a); model.onnx"
    path.write_bytes(proto.SerializeToString())
    inputs = [np.full(4, 5, np.float32), np.full(4, 3, np.float32)]
    with compile_for_device(qairt.convert(path)) as compiled:
        result = compiled(inputs, device=device, verify="off")
    np.testing.assert_allclose(result[f"../../out {awkward}"], 2, rtol=1e-2)
    assert not mark.exists()


def test_graphs_batches_and_quantized_tensors(device, compile_for_device):
    samples = [graphs.normal(1, 3, 8, 8, seed=seed) for seed in range(2)]
    calibration = qairt.CalibrationConfig(dataset=samples)
    first = qairt.convert(graphs.conv(name="first"))
    second = qairt.convert(graphs.conv(name="second", seed=2), calibration_config=calibration)
    call = {"graph_names": "second", "batch_multiplier": 2, "use_native_output_data": True}
    with compile_for_device([first, second]) as compiled:
        remote = compiled(np.concatenate(samples), device=device, verify="off", **call)["y"]
        local = compiled(np.concatenate(samples), verify="off", **call)["y"]
    assert (remote.dtype, remote.shape) == (np.uint8, (2, 4, 6, 6))
    assert_array_equal(remote, local)


def test_profiles_name_source_nodes(device, x):
    with qairt.convert(graphs.conv()) as model:
        result = model(
            x,
            backend="HTP",
            device=device,
            profiling_level="detailed",
            num_inferences=2,
            verify="off",
        )
    [profile] = result.profiling_data.graphs
    assert (result.profiling_data.device, profile.latency.count) == (result.run.device, 2)
    assert {"Conv_c", "Relu_y"} & {event.node for event in profile.steady_events}


def test_a_second_process_sends_nothing(rig, compile_for_device, x, sent, tmp_path):
    with compile_for_device(qairt.convert(graphs.conv(seed=77))) as compiled:
        compiled(x, device=rig.with_python, verify="off")
        compiled.save(tmp_path / "renamed.bin")
    assert "model.bin" in sent()
    arguments = [tmp_path / "renamed.bin", rig.with_python.model_dump_json()]
    second = subprocess.run([sys.executable, "-c", SECOND_PROCESS, *arguments], capture_output=True)
    assert (second.stdout.decode(), second.stderr) == (f"{rig.label}\n", b"")


def test_one_resident_worker_runs_on_a_bare_python_3_10(rig, conv, x):
    conv(x, device=rig.with_python)
    before = {worker.pid: worker.exe() for worker in rig.workers()}
    conv(x, device=rig.with_python)
    assert {worker.pid for worker in rig.workers()} <= set(before)
    assert any(program.endswith("python3.10") for program in before.values())

    device = find_target(rig.with_python).device
    import_all = (
        "import glob, importlib, pkgutil, sys; sys.path += glob.glob('*/worker.pyz');"
        "import qairt_worker as w; names = pkgutil.walk_packages(w.__path__, 'qairt_worker.');"
        "print('modules=%d' % len([importlib.import_module(module.name) for module in names]))"
    )
    script = device.transport.shell.launch(["python3", "-Sc", import_all], device.store().root, {})
    assert int(*device.transport.check(script, "import").values("modules")) > 10


def test_a_device_uses_its_own_onnxruntime_and_libraries(rig, conv, x, sent, monkeypatch):
    monkeypatch.setenv("QAIRT_DEVICE_PYTHON", rig.full_python)
    with qairt.convert(graphs.conv()) as model:
        on_cpu = model(x, device=rig.with_python)
        assert_array_equal(on_cpu["y"], model(x)["y"])
    assert (on_cpu.run.backend, on_cpu.run.device) == ("CPU", rig.label)
    assert_array_equal(conv(x, device=rig.with_python)["y"], conv(x)["y"])
    assert not [name for name in sent() if name.startswith("lib")]
    assert find_target(rig.with_python).find_facts(HTP).sdk_version == qairt.__sdk_version__


def test_external_weights_and_mixed_models_run_on_a_device(rig, x, tmp_path, monkeypatch):
    monkeypatch.setenv("QAIRT_DEVICE_PYTHON", rig.full_python)
    text = "g (float[1,3,8,8] x) => (float[1,3] y) { a = Mul(x, w)  r = Relu(a)  y = Det(r) }"
    proto = graphs.parse(text, w=graphs.normal(1, 3, 8, 8, seed=3))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with qairt.convert(tmp_path / "m.onnx") as model:
        for options in ({}, {"backend": "HTP", "allow_cpu_fallback": True, "soc_details": CHIPSET}):
            remote = model(x, device=rig.with_python, verify="off", **options)
            assert_array_equal(remote["y"], model(x, verify="off", **options)["y"])
    assert remote.run.cpu_nodes == ("Det_y",)


def test_stages_run_on_every_route_with_the_hosts_part_here(device):
    config = qairt.CompileConfig(backend="HTP", soc_details=CHIPSET, allow_cpu_fallback=True)
    with qairt.compile(qairt.convert(gated()), config=config) as compiled:
        remote = compiled(gated_inputs(2), device=device)
        assert_array_equal(remote["y"], compiled(gated_inputs(2))["y"])
    assert (remote.run.cpu_nodes, remote.run.verified.status) == (("Compress_rows",), "passed")
    assert remote.run.device


def test_the_cpu_without_onnxruntime_needs_qnns_library(device, x):
    with pytest.raises(qairt.QairtError, match=r"Backend CPU on .* needs libQnnCpu\.so"):
        qairt.convert(graphs.conv())(x, device=device)


def test_native_logs_reach_logging(device, conv, x, caplog):
    with caplog.at_level(logging.DEBUG, "qairt"):
        conv(x, device=device, log_level="verbose", verify="off")
    assert [record for record in caplog.records if record.name == "qairt.execute"]


def test_chipset_and_log(rig):
    device, reader = rig.without_python, {"adb": "logcat", "ssh": "slog2info"}[rig.kind]
    rig.stand_in("date", "echo 2026-03-04T12:00:00+0000")
    rig.stand_in(reader, 'echo "03-04 09:00:00.0 qnn old"; echo "03-04 11:00:00.0 QNN $*"; echo x')
    assert device.get_chipset() == CHIPSET
    assert len(device.get_log().splitlines()) == 2
    log = device.get_log(date_range={"start": "2026-03-04 10:00"}, use_device_time_hint=True)
    flags = {"adb": "-d -v threadtime -t 03-04 10:00:00.000", "ssh": ""}[rig.kind]
    assert log.decode() == f"03-04 11:00:00.0 QNN {flags}\n"
