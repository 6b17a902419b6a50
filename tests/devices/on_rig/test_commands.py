"""The commands that take --device."""

import json

import pytest
from typer.main import get_command

import qairt
from qairt._cli.main import make_app
from qairt.api._placement import find_target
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


def test_the_self_test_compares_with_the_emulator_and_names_nobody(rig, command, tmp_path):
    file = tmp_path / "report.json"
    printed = command("doctor", "--self-test", "--only=guard", "--report", file)
    assert "To emulator" in printed
    [case] = json.loads(file.read_text())["cases"]
    assert (case["status"], case["emulator_db"]) == ("passed", "inf")
    for private in ("127.0.0.1", "rig@", str(rig.folder), "/data/local"):
        assert private not in file.read_text()


def test_a_full_device_evicts_the_model_that_is_not_loaded(rig, compile_for_device, x, monkeypatch):
    monkeypatch.setenv("QAIRT_DEVICE_MAX_GB", "1e-9")
    store = find_target(rig.with_python).device.store()
    first, second, third = (
        compile_for_device(qairt.convert(graphs.conv(seed=n))) for n in (5, 6, 7)
    )
    with first, third:
        first(x, device=rig.with_python, verify="off")
        before = store.measure_usage().sizes.keys()
        with second:
            second(x, device=rig.with_python, verify="off")
        [unloaded] = store.measure_usage().sizes.keys() - before
        third(x, device=rig.with_python, verify="off")
        after = store.measure_usage().sizes.keys()
    assert (before <= after, unloaded in after, len(after - before)) == (True, False, 1)
