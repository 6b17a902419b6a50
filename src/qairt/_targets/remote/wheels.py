"""Qualcomm's libraries for another platform, taken from its wheel by pip, on request."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from qairt._core.digests import find_cache_folder
from qairt._core.errors import ArgumentError, QairtError, UnsupportedError, suggest
from qairt._targets.libraries import find_wheel
from qairt._targets.remote.transport import take_last_lines

PACKAGE = "onnxruntime-qnn"
MAX_RUNTIME_BYTES = 2 << 30
_TESTED_VERSIONS = "~=2.7.0"
_RUNTIMES = "runtimes"
_VERSION_FILE = "sdk-version"
_SUPPORT_FOLDER = "onnxruntime_qnn.libs"
_LIBRARY_NAME = re.compile(r"(?i)(lib)?(qnn|htp)\w+\.(so|dll|cat)")
_SUPPORT_NAME = re.compile(r"lib[\w+.-]+")


class _Build(NamedTuple):
    """A wheel's platform tag, and the folder in it that has the libraries."""

    tag: str
    folder: str = "onnxruntime_qnn"


BUILDS = {
    "linux-aarch64": _Build("manylinux_2_34_aarch64"),
    "linux-x86_64": _Build("manylinux_2_35_x86_64"),
    "windows-arm64": _Build("win_arm64"),
    "windows-arm64ec": _Build("win_amd64", "onnxruntime_qnn/libs/arm64ec"),
    "windows-x86_64": _Build("win_amd64", "onnxruntime_qnn/libs/amd64"),
}


class Unpacked(NamedTuple):
    """A wheel's libraries on this machine."""

    folder: Path
    sdk_version: str
    support: tuple[Path, ...]
    """The C++ runtime that the wheel carries for its libraries."""


def find_fetched(platform: str) -> Unpacked | None:
    folder = find_cache_folder() / _RUNTIMES / platform
    try:
        version = (folder / _VERSION_FILE).read_text(encoding="utf-8")
    except OSError:
        return None
    return Unpacked(folder, version, tuple(sorted(folder.glob("support/*"))))


def find_installed() -> Unpacked | None:
    if (wheel := find_wheel()) is None:
        return None
    support = sorted(wheel.folder.with_name(_SUPPORT_FOLDER).glob("*"))
    return Unpacked(wheel.folder, wheel.sdk_version, tuple(support))


def _find_pip() -> list[str]:
    if importlib.util.find_spec("pip") is not None:
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip3") or shutil.which("pip"):
        return [program]
    raise UnsupportedError(
        "Fetching a runtime needs pip, which this environment lacks. Install it with "
        "`python -m ensurepip` or `uv pip install pip`."
    )


def _download(requirement: str, tag: str, source: Path | None, folder: Path) -> Path:
    command = [*_find_pip(), "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--disable-pip-version-check", "--python-version=3.12", f"--platform={tag}"]
    if source is not None:
        command += ["--no-index", f"--find-links={source.absolute()}"]
    command += [f"--dest={folder}", requirement]
    pip = subprocess.run(command, capture_output=True, errors="replace", check=False)
    if pip.returncode != 0 or not (wheels := list(folder.glob("*.whl"))):
        raise QairtError(
            f"pip could not get {requirement} for {tag}: {take_last_lines(pip.stderr, 2)}\n"
            "Check the version and pip's network settings, or give --from a folder with the wheel."
        )
    return wheels[0]


def _unpack(wheel: zipfile.ZipFile, build: _Build, folder: Path) -> None:
    """Copy out the libraries, by plain file names only, so that none lands outside `folder`."""
    wanted = {}
    for member in wheel.infolist():
        path = PurePosixPath(member.filename)
        if str(path.parent) == build.folder and _LIBRARY_NAME.fullmatch(path.name):
            wanted[folder / path.name] = member
        elif str(path.parent) == _SUPPORT_FOLDER and _SUPPORT_NAME.fullmatch(path.name):
            wanted[folder / "support" / path.name] = member
    with wheel.open("onnxruntime_qnn/build_and_package_info.py") as info:
        version = re.search(rb"qnn_version = ['\"]([\d.]+)", info.read(4096))
    if not wanted or version is None:
        raise ValueError("it has no QNN libraries, or does not state their version")
    if sum(member.file_size for member in wanted.values()) > MAX_RUNTIME_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_RUNTIME_BYTES:,} bytes")
    (folder / "support").mkdir(parents=True)
    for target, member in wanted.items():
        with wheel.open(member) as packed, target.open("wb") as file:
            shutil.copyfileobj(packed, file)
    (folder / _VERSION_FILE).write_bytes(version[1])


def fetch(platform: str, version: str | None = None, source: Path | None = None) -> Unpacked:
    """Replace the platform's runtime. `version` is the wheel's; by default, the installed one's."""
    if platform in ("android", "qnx"):
        raise UnsupportedError(
            f"Qualcomm publishes no wheel for {platform}. Download the QAIRT SDK from Qualcomm, "
            "and set QAIRT_SDK_ROOT to its folder."
        )
    if platform not in BUILDS:
        raise ArgumentError(f"Unknown platform {platform!r}. {suggest(platform, BUILDS)}")
    if version is None and (own := find_wheel()) is not None:
        version = own.version
    if version is not None and not re.fullmatch(r"\d[\w.]*", version):
        raise ArgumentError(f"{version!r} is not a version of {PACKAGE}. Write it like 2.7.0.")
    requirement = PACKAGE + (f"=={version}" if version else _TESTED_VERSIONS)
    runtimes = find_cache_folder() / _RUNTIMES
    runtimes.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runtimes, prefix=".partial-") as name:
        work = Path(name)
        path = _download(requirement, BUILDS[platform].tag, source, work)
        try:
            with zipfile.ZipFile(path) as wheel:
                _unpack(wheel, BUILDS[platform], work / "new")
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise QairtError(f"Cannot use {path.name}: {error}. Try another --version.") from None
        if (runtimes / platform).exists():
            (runtimes / platform).rename(work / "old")
        (work / "new").rename(runtimes / platform)
    unpacked = find_fetched(platform)
    assert unpacked is not None
    return unpacked
