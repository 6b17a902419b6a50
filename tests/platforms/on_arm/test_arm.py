"""Arm Linux under qemu, with Qualcomm's real libraries, as far as they go without an NPU."""

import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import onnx
import pytest
from numpy.testing import assert_allclose

import qairt
from qairt._core.backends import HTP
from qairt._core.errors import UnsupportedError
from qairt._targets.chip_names import recognize_chip
from qairt._targets.remote import wheels
from qairt.api import tools
from qairt.api._placement import find_target
from tests.devices.rig.device import Rig
from tests.support.graphs import conv, normal, on_cpu, quantized_conv

ARM = Path(os.environ["QAIRT_TEST_ARM"])
PYTHON = ARM / "root" / "usr" / "bin" / "python3"
SOC = Path("/sys/devices/soc0")
X = normal(1, 3, 8, 8)
NO_DRIVER = r"driver library libcdsprpc\.so is not installed\. Install the board's FastRPC"


def become(machine, soc_id):
    """Give the board what its kernel would say of its chip."""
    shutil.rmtree(SOC, ignore_errors=True)
    if soc_id is not None:
        SOC.mkdir()
        (SOC / "machine").write_text(f"{machine}\n")
        (SOC / "soc_id").write_text(f"{soc_id}\n")


def on_board(*arguments, cwd=None, **variables):
    env = os.environ | {"PYTHONPATH": str(ARM / "packages")} | variables
    return subprocess.run([PYTHON, *arguments], cwd=cwd, env=env, capture_output=True, text=True)


def run_on_board(script, cwd=None, **variables):
    done = on_board(
        "-c", f"import numpy as np, qairt\n{textwrap.dedent(script)}", cwd=cwd, **variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """What an x86 machine has made for a QCS6490."""
    folder = tmp_path_factory.mktemp("saved")
    onnx.save(conv(), folder / "conv.onnx")
    model = qairt.convert(quantized_conv())
    model.save(folder / "q.dlc")
    config = qairt.CompileConfig(backend="HTP", soc_details="chipset:QCS6490")
    qairt.compile(model, config=config).save(folder / "q.bin")
    for manifest in folder.glob("*.json"):
        manifest.unlink()
    return folder


@pytest.fixture
def board(monkeypatch):
    """The rig as a device with a bare Arm Python, to which `fetch-runtime`'s libraries are sent."""
    rig = Rig()
    rig.stand_in("uname", "case $1 in -m) echo aarch64;; *) echo Linux;; esac")
    rig.stand_in("getprop", ":")
    rig.stand_in("python3", f'exec {PYTHON} "$@"')
    monkeypatch.setattr("qairt._targets.remote.target._targets", {})
    if wheels.find_fetched("linux-aarch64") is None:
        tools.fetch_runtime(rig.with_python, source=ARM / "wheels")
    return rig


def test_the_installed_package_runs_on_the_cpu_and_reads_binaries_and_dlcs(saved):
    become("QCS6490", 498)
    script = """
        import json
        from qairt._compiler.lower.toolchain import describe
        from qairt._protocol.options import FileFormat
        y = qairt.convert("conv.onnx")(np.ones((1, 3, 8, 8)))["y"]
        files = [qairt.load(name).describe() for name in ("q.bin", "q.dlc")]
        print(json.dumps([y.tolist(), files, describe("q.dlc", FileFormat.DLC).elements]))
    """.replace('describe("q.dlc"', f'describe("{saved}/q.dlc"')
    y, files, elements = json.loads(run_on_board(script, saved, QAIRT_CACHE_DIR=str(saved / "c")))
    assert_allclose(y, on_cpu(conv(), {"x": X * 0 + 1})["y"], atol=1e-5)
    # Arm's System library has filled the binding's structs, and called back with others by value.
    here = [qairt.load(saved / name).describe() for name in ("q.bin", "q.dlc")]
    assert (files, elements > 0) == (json.loads(json.dumps(here)), True)


@pytest.mark.parametrize(
    ("machine", "soc_id", "npu", "advice"),
    [
        ("QCS6490", 498, "QCS6490 (v68)", "libcdsprpc.so is not installed"),
        ("A newer name", 575, "QCM6490 (v68)", "libcdsprpc.so is not installed"),
        (None, None, "unknown (no chip is named)", "this Arm machine is no Snapdragon"),
    ],
)
def test_doctor_on_the_board_names_what_is_missing(machine, soc_id, npu, advice):
    become(machine, soc_id)
    done = on_board("-m", "qairt", "doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["machine"]["NPU"]) == (1, npu)
    assert report["self_test"]["CPU"].startswith("passed")
    assert advice in report["self_test"]["HTP"]


def test_a_binary_on_the_board_stops_at_the_driver_and_no_other_chip_is_compiled_for(saved):
    become("QCS6490", 498)
    script = """
        config = qairt.CompileConfig(backend="HTP", soc_details="chipset:SM8650")
        for action in (
            lambda: qairt.load("q.bin").initialize(),
            lambda: qairt.compile(qairt.convert("conv.onnx"), config=config),
        ):
            try:
                action()
            except qairt.QairtError as error:
                print(error)
    """
    loading, compiling = run_on_board(script, saved).splitlines()
    assert "libcdsprpc.so is not installed" in loading
    assert "for SM8650 (v75) on this QCS6490 (v68)" in compiling


def test_the_worker_on_a_board_gets_its_libraries_and_stops_at_the_driver(board, saved):
    become("QCS6490", 498)
    with pytest.raises(UnsupportedError, match=NO_DRIVER) as caught:
        qairt.load(saved / "q.bin")(X, device=board.with_python)
    assert "skeleton" not in str(caught.value)
    sent = {path.name for path in (board.folder / "home").rglob("libQnn*")}
    assert sent == {f"libQnn{stem}.so" for stem in ("Htp", "System", "HtpV68Stub", "HtpV68Skel")}


@pytest.mark.parametrize(
    ("name", "advice"),
    [("libcdsprpc.so.1", "make a link of that name"), ("libcdsprpc.so", "no /dev/fastrpc-cdsp")],
)
def test_half_a_driver_is_told_from_none(board, saved, name, advice):
    """Another library takes the driver's place, so that something of its name can be loaded."""
    become("QCS6490", 498)
    shutil.copy(ARM / "root/lib/aarch64-linux-gnu/libutil.so.1", board.folder / "bin" / name)
    folders = f'LD_LIBRARY_PATH="$LD_LIBRARY_PATH:{board.folder}/bin"'
    board.stand_in("python3", f'{folders} exec {PYTHON} "$@"')
    with pytest.raises(UnsupportedError, match=advice):
        qairt.load(saved / "q.bin")(X, device=board.with_python)


def test_a_chip_that_the_linux_build_lacks_is_explained(board, saved):
    become("SM8550", 519)
    with pytest.raises(UnsupportedError, match="does not support the chip under Linux"):
        qairt.load(saved / "q.bin")(X, device=board.with_python)


def test_the_cpu_of_a_board_runs_through_its_onnxruntime(board):
    become(None, None)
    board.stand_in("python3", f'PYTHONPATH={ARM}/packages exec {PYTHON} "$@"')
    result = qairt.convert(conv())(X, device=board.with_python)
    assert_allclose(result["y"], on_cpu(conv(), {"x": X})["y"], atol=1e-5)
    with pytest.raises(UnsupportedError, match="no Snapdragon"):
        qairt.convert(conv())(X, backend="HTP", device=board.with_python)


def test_a_chip_that_only_qnn_knows_is_compiled_for(board):
    become("Unheard of", 731)
    chip = find_target(board.with_python).find_facts(HTP).chip
    assert (chip.soc_model, chip.arch, chip.vtcm_mb) == (102, 73, 4)
    with pytest.raises(UnsupportedError, match=NO_DRIVER):
        qairt.convert(quantized_conv())(X, backend="HTP", device=board.with_python)


# The numbers are those of Qualcomm's kernels for the names.
SOC_IDS = {
    "LAHAINA": 415, "SHIMA": 450, "WAIPIO": 457, "YUPIK": 475, "DIWALI": 506, "KALAMA": 519,
    "CAPE": 530, "KALAMAP": 536, "PARROT": 537, "ANORAK": 549, "PINEAPPLE": 557, "UKEE": 591,
    "CLIFFS": 614, "SUN": 618, "X1E80100": 555, "QCS5430": 575, "QCM8550": 604, "SXR2250P": 649,
    "CQ8750S": 705, "CQ8725S": 706,
}  # fmt: skip


@pytest.mark.parametrize(("name", "soc_id"), SOC_IDS.items())
def test_our_names_agree_with_qualcomms_library(name, soc_id):
    become(name, soc_id)
    script = f"""if True:
        import os, sys
        package = sys.modules["worker"] = type(sys)("worker")
        package.__path__ = ["{ARM}/packages/qairt"]
        from worker._worker.qnn.backend import probe_npu
        print("found", *probe_npu("{ARM}/packages/onnxruntime_qnn/libQnnHtp.so")[:2], flush=True)
        os._exit(0)
    """
    chip = recognize_chip([name])
    assert f"found {chip.soc_model} {chip.arch}\n" in on_board("-c", script).stdout
