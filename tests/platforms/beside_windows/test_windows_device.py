"""A Linux host with Windows as its device, by sshd, cmd.exe and PowerShell, and in its cluster."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import qairt
from qairt._core.errors import WorkerLostError
from qairt._targets.remote.pins import Pins
from qairt._targets.remote.store import Store
from qairt.api import tools
from qairt.api._placement import find_target
from qairt.api.configs.device import DeviceCredentials
from tests.support.graphs import conv, normal, parse

RIG = Path(os.environ["QAIRT_TEST_WINE"])
DRIVE = RIG / "prefix" / "drive_c"
X = normal(1, 3, 8, 8)
LAPTOP = qairt.Device(
    type="X86_64_WINDOWS_MSVC",
    identifier="root@127.0.0.1:12223",
    credentials=DeviceCredentials(key_file=RIG / "user_key", check_host_key=False),
)
FOLDER = "C:/José's $(模型) & co"
# Dask waits to see Windows' clock stand still between ticks, which Wine's never does.
DASK_WORKER = """
import runpy, time
for name in ("time", "monotonic"):
    setattr(time, name, lambda clock=getattr(time, name): int(clock() * 64) / 64)
runpy.run_module("distributed.cli.dask_worker", run_name="__main__")
"""

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("QAIRT_DEVICE_DIR", FOLDER)
    monkeypatch.setenv("QAIRT_DEVICE_TIMEOUT", "120")


def test_the_worker_runs_both_engines_keeps_state_and_is_replaced():
    model = qairt.convert(conv())
    for backend in ("CPU", "HTP"):
        result = model(X, backend=backend, device=LAPTOP)
        assert (result.run.device, result.run.emulated) == (LAPTOP.identifier, backend == "HTP")
        assert_allclose(result["y"], model(X, backend=backend)["y"], atol=1e-5)

    text = "g (int32[9000] x, int32[9000] sum) => (int32[9000] next) { next = Add(x, sum) }"
    # A stream in text mode would change these bytes.
    x = np.resize(np.int32([0x0A, 0x0D0A, 0x1A]), 9000)
    adder = qairt.convert(parse(text))
    steps = list(adder.map([{"x": x}] * 3, state={"next": "sum"}, backend="HTP", device=LAPTOP))
    assert np.array_equal(steps[-1]["next"], 3 * x)

    find_target(LAPTOP).device.transport.run(
        "Get-Process python|Where-Object {$_.Parent.Name -eq 'pwsh'}|Stop-Process"
    )
    with pytest.raises(WorkerLostError):
        model(X, backend="HTP", device=LAPTOP)
    assert model(X, backend="HTP", device=LAPTOP).run.device == LAPTOP.identifier


def test_libraries_that_are_sent_run_the_self_test(tmp_path, monkeypatch):
    """The SDK here is Qualcomm's Windows wheel, laid out as one."""
    libraries = DRIVE / "python/Lib/site-packages/onnxruntime_qnn/libs/amd64"
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "x86_64-windows-msvc").symlink_to(libraries)
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path))
    report = tools.self_test(LAPTOP, only=["w8a16"])
    assert (report["passed"], report["cases"][0]["emulator_db"]) == (True, np.inf), report
    assert report["device"]["libraries"] == "QNN of unknown version from the SDK at <hidden>"
    assert [
        word for word in ("José", "root", "127.0") if word in json.dumps(report, ensure_ascii=False)
    ] == []


def test_storage_is_bounded_and_spares_what_is_in_use():
    transport = find_target(LAPTOP).device.transport
    ours, theirs = (Store(transport, "C:/small", Pins(transport), 250_000) for _ in range(2))

    def send(store, name):
        return store.deploy({name: name.encode() * 100_000})[name]

    def stored():
        return "".join(sorted(path.name for path in DRIVE.glob("small/*/*/[a-z]")))

    in_use = send(theirs, "a")
    send(ours, "b")
    send(ours, "c")
    assert (stored(), in_use.endswith("/a")) == ("ac", True)
    assert [round(size, -5) for size in ours.clean()] == [100_000, 100_000]
    theirs.clean()
    assert list(DRIVE.glob("small/*")) == []


def test_a_dask_worker_on_windows_takes_tasks_from_linux():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        command = ["windows-python", "-c", DASK_WORKER, cluster.scheduler_address]
        command += ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        env = os.environ | {"QAIRT_CACHE_DIR": "C:/cache"}
        with Client(cluster) as client, subprocess.Popen(command, env=env, **pipes) as worker:
            try:
                client.wait_for_workers(1, timeout=180)
                compiled = qairt.compile(qairt.convert(conv()))
                [result] = compiled.map([X], executor=client)
            finally:
                worker.kill()
    assert_allclose(result["y"], compiled(X)["y"], atol=1e-5)
    assert list(DRIVE.glob("cache/entries/sent-*/model.bin"))
