"""adb, and Android by qnn-net-run."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import qairt
from qairt._core.errors import DeviceError
from qairt._targets.remote import wheels
from qairt.api._placement import find_target
from qairt.api.configs.common import ContextExecuteConfig
from tests.devices.rig.device import CHIPSET, OLDER_WHEEL, SERIAL, older_wheel_folder
from tests.support import graphs

pytestmark = pytest.mark.usefixtures("unmet")


@pytest.mark.parametrize("identifier", [None, SERIAL, f"{SERIAL}@localhost:15037"])
def test_each_form_of_identifier_reaches_the_device(identifier):
    assert qairt.Device(type="ANDROID", identifier=identifier).get_chipset() == CHIPSET


def test_with_two_devices_one_must_be_named(rig, monkeypatch):
    rig.adb("connect", "localhost:15555")
    try:
        with pytest.raises(DeviceError, match=f"several devices: .*'{SERIAL}'"):
            qairt.Device(type="ANDROID").get_chipset()
        monkeypatch.setenv("ANDROID_SERIAL", SERIAL)
        assert qairt.Device(type="ANDROID").get_chipset() == CHIPSET
    finally:
        rig.adb("disconnect", "localhost:15555")


def test_qairt_devices_lists_what_adb_sees():
    listing = subprocess.check_output(
        [Path(sys.executable).with_name("qairt"), "devices", "--json"]
    )
    [device] = json.loads(listing)
    assert (device["serial"], device["state"], device["chipset"]) == (SERIAL, "device", CHIPSET)


def test_an_adbd_without_shell_v2_runs_commands_and_the_worker(rig, conv, x, monkeypatch):
    monkeypatch.setattr("qairt._targets.remote.adb.AdbServer.list_features", lambda *_: ["cmd"])
    transport = find_target(rig.with_python).device.transport
    assert transport.run(r"printf 'a\r\n\0~'; echo oh >&2; exit 7") == (7, b"a\r\n\0~", "oh")
    assert_array_equal(conv(x, device=rig.with_python)["y"], conv(x)["y"])
    rig.kill(rig.workers())
    with pytest.raises(qairt.QairtError, match="was killed by SIGKILL"):
        conv(x, device=rig.with_python)


def test_linux_without_python_is_driven_by_net_run(rig):
    for minor in ("", *(f".{number}" for number in range(10, 15))):
        rig.stand_in(f"python3{minor}", "exit 1")
    assert find_target(rig.with_python).describe()["route"] == "qnn-net-run"


def test_net_run_takes_all_inputs_and_options_in_one_invocation(rig, conv, caplog):
    inputs = [graphs.normal(1, 3, 8, 8, seed=seed) for seed in range(3)]
    options = {"num_inferences": 5, "keep_num_outputs": 4, "verify": "off"}
    result = conv(
        inputs,
        device=rig.without_python,
        perf_profile="burst",
        context_execute_custom_config=ContextExecuteConfig(context_priority="high"),
        **options,
    )
    assert_array_equal(result["y"], conv(inputs, **options)["y"])
    assert result.run.inferences == 5
    [invocation] = rig.take_invocations()
    libraries = invocation.partition("--backend=")[2].partition("/libQnnHtp.so")[0]
    for expected in ("--perf_profile=burst", '"context_priority": "high"', '"dsp_arch": "v73"'):
        assert expected in invocation
    assert f"ADSP_LIBRARY_PATH={libraries}" in invocation
    [stub] = rig.scratch.rglob(f"{Path(libraries).name}/libQnnHtpV73Stub.so")
    assert stub.with_name("libQnnHtpV73Skel.so").exists()
    assert not list(stub.parents[1].glob("tmp/*"))


def test_net_run_maps_in_one_invocation(rig, conv):
    inputs = [graphs.normal(1, 3, 8, 8, seed=seed) for seed in range(4)]
    results = conv.map(inputs, device=rig.without_python, verify="off")
    assert_array_equal([result["y"] for result in results], conv(inputs)["y"])
    assert len(rig.take_invocations()) == 1


def test_without_the_viewer_times_are_flagged_and_profiles_refused(
    rig, conv, x, tmp_path, monkeypatch
):
    next(rig.make_sdk(tmp_path).rglob("qnn-profile-viewer")).unlink()
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path))
    call = {"device": rig.without_python, "verify": "off"}
    with pytest.warns(UserWarning, match="Latencies include the start of qnn-net-run"):
        result = conv(x, duration=0.2, keep_num_outputs=1, **call)
    assert len(result["y"]) == 1 <= result.run.inferences
    with pytest.raises(qairt.QairtError, match="qnn-profile-viewer"):
        conv(x, profiling_level="basic", **call)


def test_a_missing_sdk_file_is_named_before_anything_is_sent(
    rig, conv, x, sent, tmp_path, monkeypatch
):
    next(rig.make_sdk(tmp_path).rglob("*Skel.so")).unlink()
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path))
    with pytest.raises(qairt.QairtError, match=r"needs libQnnHtpV73Skel\.so, which the SDK at"):
        conv(x, device=rig.without_python)
    monkeypatch.delenv("QAIRT_SDK_ROOT")
    with pytest.raises(qairt.QairtError, match="QAIRT_SDK_ROOT is not set"):
        conv(x, device=rig.without_python)
    assert sent() == []


def test_a_binary_from_a_newer_sdk_is_refused(rig, conv, x, sent, tmp_path, monkeypatch):
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(rig.make_sdk(tmp_path, version="2.28.0")))
    with pytest.raises(qairt.QairtError, match=r"2\.28\.0") as caught:
        conv(x, device=rig.without_python)
    assert qairt.__sdk_version__ in str(caught.value)
    assert "sdk_root" in str(caught.value)
    assert sent() == []


def test_a_device_on_an_older_sdk_runs_what_that_sdk_compiles(
    rig, compile_for_device, x, cache_dir, tmp_path, monkeypatch
):
    older = wheels.fetch("linux-x86_64", OLDER_WHEEL, older_wheel_folder())
    model = qairt.convert(graphs.conv())
    with pytest.raises(qairt.QairtError, match=f"has {older.sdk_version}, which cannot load"):
        compile_for_device(model)(x, device=rig.with_python)
    with monkeypatch.context() as unchecked:
        unchecked.setattr("qairt._backends.sdk.require_compatible", lambda *_: None)
        with pytest.raises(qairt.QairtError, match="Error 5000 means"):
            compile_for_device(model)(x, device=rig.with_python)

    libraries = tmp_path / "older" / "lib"
    shutil.copytree(older.folder, libraries / "x86_64-linux-clang", copy_function=os.link)
    (libraries / "onnxruntime_qnn.libs").symlink_to(older.folder / "support")
    with compile_for_device(model, sdk_root=libraries.parent) as compiled:
        assert compiled(x, device=rig.with_python).run.verified.status == "passed"


@pytest.mark.filterwarnings("ignore:Latencies include")
@pytest.mark.parametrize("backend", ["CPU", "GPU"])
def test_a_phones_cpu_and_gpu_get_a_dlc_and_qnns_library(rig, x, fake_tool, backend):
    tool = fake_tool(
        'mkdir -p output/Result_0; echo "$*" >output/Result_0/y.raw; truncate -s 576 output/*/y.raw'
    )
    library = f"libQnn{backend.title()}.so"
    (tool.parents[2] / "lib" / "aarch64-android" / library).write_text("in place of it")
    with qairt.convert(graphs.conv()) as model:
        result = model(x, backend=backend, device=rig.without_python, verify="off")
    flags = rf"--backend=.*/{library} --model=.*/libQnnModelDlc.so --dlc_path=.*/model.dlc "
    assert re.match(flags, result["y"].tobytes().decode())
    assert result.run.backend == backend
