"""The commands that take --device."""

import json

import pytest
from typer.main import get_command

from qairt._cli.main import make_app
from tests.devices.rig.device import CHIPSET, LOGIN, SERIAL
from tests.support import graphs


@pytest.fixture
def command(rig, capsys, monkeypatch):
    """Runs a command on the rig's device, which has Python unless it is of another type."""
    if rig.kind == "ssh":
        monkeypatch.setenv("QAIRT_SSH_PASSWORD", rig.password)

    def run(name, *arguments, python=True):
        devices = {"adb": (SERIAL, f"linux:{SERIAL}"), "ssh": (f"qnx:{LOGIN}", LOGIN)}
        words = [*map(str, arguments), "--device", devices[rig.kind][python]]
        assert not get_command(make_app(name)).main(words, standalone_mode=False)
        return capsys.readouterr().out

    return run


@pytest.fixture
def model(tmp_path):
    (tmp_path / "conv.onnx").write_bytes(graphs.conv().SerializeToString())
    return tmp_path / "conv.onnx"


def test_compare(rig, command, model):
    report = json.loads(command("compare", model, "--json"))
    assert (report["ok"], report["device"], report["chipset"]) == (True, rig.label, CHIPSET)


@pytest.mark.parametrize("python", [True, False], ids=["worker", "net-run"])
def test_bench_and_profile(rig, command, model, python):
    figures = json.loads(command("bench", model, "--runs", 3, "--json", python=python))
    run = figures["run"]
    assert (run["device"], run["backend"], run["inferences"]) == (rig.label, "HTP", 3)
    assert figures["steady_seconds"]["mean"] > 0
    table = command("profile", model, "--runs", 2, python=python)
    for expected in (rig.label, f"{CHIPSET} (emulated)", "Conv_c"):
        assert expected in table


def test_run_doctor_and_clean(rig, command, conv, tmp_path, monkeypatch):
    parent = rig.scratch / "cleaned"
    monkeypatch.setenv("QAIRT_DEVICE_DIR", rig.on_device(parent))
    monkeypatch.setenv("QAIRT_DEVICE_PYTHON", rig.full_python)
    conv.save(tmp_path / "conv.bin")
    assert json.loads(command("run", tmp_path / "conv.bin", "--json"))["run"]["device"] == rig.label
    assert CHIPSET in command("doctor")
    [folder] = parent.glob("qairt-device-*")
    assert folder.name in command("devices", "clean")
    assert not folder.exists()
