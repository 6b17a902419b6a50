"""Which of Qualcomm's files are chosen for platforms that no rig has."""

import zipfile
from pathlib import Path

import pytest

from qairt._cli.main import main
from qairt._core.backends import BACKENDS, HTP
from qairt._core.chips import require_chip
from qairt._core.errors import ArgumentError, DeviceError, QairtError, UnsupportedError
from qairt._protocol.options import FileFormat
from qairt._targets.interface import Program
from qairt._targets.remote import wheels
from qairt._targets.remote.address import System
from qairt._targets.remote.runtime import choose_worker_runtime, find_sdk_runtime, list_libraries
from qairt._targets.remote.survey import Python, Survey

BOARD_FILES = ["libQnnHtp.so", "libQnnSystem.so", "libQnnHtpV73Stub.so", "libQnnHtpV73Skel.so"]
LAPTOP_FILES = ["QnnHtp.dll", "QnnSystem.dll", "QnnHtpV73Stub.dll", "libQnnHtpV73Skel.so"]


def device(system=System.LINUX, build="", libraries=None, chipset="QCS9075"):
    python = Python("python3", "3.10", build, False, libraries or {})
    return Survey(system, "aarch64", chip=chipset and require_chip(chipset), python=python)


def program(kind="binary", backend="HTP", chip=None):
    return Program(FileFormat[kind.upper()], Path("model"), BACKENDS[backend], (), chip)


def make_sdk(root, *files):
    for file in (root / "lib" / file for file in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (root / "sdk.yaml").write_text("version: 2.40.0\n")
    return root


def make_wheel(folder, tag, members, version="2.7.0"):
    folder.mkdir(exist_ok=True)
    name = f"onnxruntime_qnn-{version}"
    with zipfile.ZipFile(folder / f"{name}-cp312-cp312-{tag}.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: onnxruntime-qnn\nVersion: {version}\n"
        wheel.writestr(f"{name}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("onnxruntime_qnn/build_and_package_info.py", "qnn_version = '2.51.0'")
        for member in members:
            wheel.writestr(f"onnxruntime_qnn/{member}", member)
    return folder


@pytest.fixture(autouse=True)
def _no_index(cache_dir, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def test_the_devices_chip_decides_the_libraries():
    assert list_libraries(program(chip=require_chip("SM8450")), device()) == BOARD_FILES
    assert list_libraries(program(), device(System.WINDOWS)) == LAPTOP_FILES
    assert set(list_libraries(program("dlc"), device())) == {*BOARD_FILES, "libQnnHtpPrepare.so"}
    assert list_libraries(program("dlc", "GPU"), device()) == ["libQnnGpu.so", "libQnnSystem.so"]
    with pytest.raises(UnsupportedError, match="Pass soc_details"):
        list_libraries(program(), device(chipset=None))


def test_the_sdk_wins_then_a_fetched_runtime_then_the_devices_own(tmp_path, capsys):
    sdk = make_sdk(tmp_path / "sdk", "aarch64-oe-linux-gcc11.2/libQnnHtp.so")
    board = device(libraries={"/usr/lib": BOARD_FILES})
    with pytest.raises(UnsupportedError, match="Run `qairt fetch-runtime linux-aarch64`"):
        choose_worker_runtime(None, device(), HTP, "the board")
    assert choose_worker_runtime(None, board, HTP, "the board").on_device == "/usr/lib"

    source = make_wheel(tmp_path / "wheels", "manylinux_2_34_aarch64", BOARD_FILES)
    with pytest.raises(SystemExit, match="0"):
        main(["fetch-runtime", "linux-aarch64", "--version", "2.7.0", "--from", str(source)])
    assert capsys.readouterr().out.startswith("QNN 2.51.0 for linux-aarch64 is in ")
    fetched = choose_worker_runtime(None, board, HTP, "the board")
    assert (fetched.sdk_version, list(fetched.find_files(BOARD_FILES, ""))) == (
        "2.51.0",
        BOARD_FILES,
    )

    from_sdk = choose_worker_runtime(sdk, board, HTP, "the board")
    assert from_sdk.sdk_version == "2.40.0"
    # What it lacks is not made up from another release.
    with pytest.raises(UnsupportedError, match=r"needs libQnnSystem\.so and libQnnHtpV73Stub"):
        from_sdk.find_files(BOARD_FILES, "Backend HTP")


def test_the_sdks_build_suits_the_system(tmp_path):
    new, old = "aarch64-oe-linux-gcc11.2", "aarch64-ubuntu-gcc9.4"
    sdk = make_sdk(tmp_path, f"{new}/x", f"{old}/x", "../lib-safe/aarch64-qnx800/x")
    assert find_sdk_runtime(sdk, "linux-aarch64", (2, 35)).find("x").parent.name == new
    assert find_sdk_runtime(sdk, "linux-aarch64", (2, 31)).find("x").parent.name == old
    assert find_sdk_runtime(sdk, "qnx").find("x").parents[1].name == "lib-safe"
    assert find_sdk_runtime(sdk, "android") is None
    with pytest.raises(DeviceError, match="has no lib folder"):
        find_sdk_runtime(sdk / "lib", "android")


@pytest.mark.parametrize(
    ("release", "build"), [((7, 1), "qnx"), ((8, 0), "qnx800"), ((9, 0), None)]
)
def test_each_release_of_qnx_has_its_own_build(tmp_path, release, build):
    sdk = make_sdk(tmp_path, "aarch64-qnx/x", "aarch64-qnx800/x")
    runtime = find_sdk_runtime(sdk, "qnx", release)
    assert (runtime and runtime.find("x").parent.name) == (build and f"aarch64-{build}")


def test_lpai_gets_its_own_versions_skeleton_signed_if_there_is_one(tmp_path):
    folders = ("lpai-v5/unsigned", "lpai-v6/unsigned", "lpai-v6/signed")
    sdk = make_sdk(tmp_path, "aarch64-android/x", *(f"{f}/libQnnLpaiSkel.so" for f in folders))

    def find_for(chipset):
        lpai = program(backend="LPAI", chip=require_chip(chipset))
        skeleton = find_sdk_runtime(sdk, "android").narrow_to(lpai).find("libQnnLpaiSkel.so")
        return skeleton.parent.relative_to(sdk / "lib").as_posix()

    assert (find_for("SM8750"), find_for("SM8850")) == ("lpai-v5/unsigned", "lpai-v6/signed")
    with pytest.raises(UnsupportedError, match="LPAI version of SA8797"):
        find_for("SA8797")


def test_x64_python_on_a_snapdragon_gets_its_own_build_and_nothing_else(tmp_path, cache_dir):
    wanted = [*LAPTOP_FILES, "libqnnhtpv73.cat"]
    others = ["libs/amd64/QnnIr.dll", "libs/arm64ec/../../../../QnnOut.dll", "libs/arm64ec/a.py"]
    source = make_wheel(tmp_path, "win_amd64", [*(f"libs/arm64ec/{n}" for n in wanted), *others])
    laptop = device(System.WINDOWS, build="win-amd64")
    wheels.fetch(laptop.platform, "2.7.0", source)
    assert list(choose_worker_runtime(None, laptop, HTP, "").find_files(LAPTOP_FILES, "")) == wanted
    assert {path.name for path in tmp_path.rglob("*Qnn*")} == set(LAPTOP_FILES)
    assert not list(cache_dir.rglob("*.py"))


def test_fetching_explains_what_cannot_be_had(tmp_path):
    with pytest.raises(UnsupportedError, match="no wheel for android"):
        wheels.fetch("android")
    with pytest.raises(ArgumentError, match="Did you mean 'linux-aarch64'"):
        wheels.fetch("linux-arch64")
    with pytest.raises(ArgumentError, match="not a version"):
        wheels.fetch("linux-aarch64", "2 --pre")
    with pytest.raises(QairtError, match=r"pip could not get onnxruntime-qnn==2\.7\.0"):
        wheels.fetch("linux-aarch64", "2.7.0", tmp_path)
    assert wheels.find_fetched("linux-aarch64") is None
