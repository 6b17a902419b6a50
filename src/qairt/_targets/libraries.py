"""Finds QNN's libraries on this machine, without loading them."""

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from qairt._core.backends import BackendSpec
from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._protocol.platforms import list_sdk_folders, name_library


class Wheel(NamedTuple):
    """Qualcomm's `onnxruntime-qnn` package."""

    folder: Path
    version: str
    sdk_version: str


@functools.cache
def find_wheel() -> Wheel | None:
    if importlib.util.find_spec("onnxruntime_qnn") is None:
        return None
    import onnxruntime_qnn
    from onnxruntime_qnn import build_and_package_info as info

    return Wheel(Path(onnxruntime_qnn.LIB_DIR_FULL_PATH), info.__version__, info.qnn_version)


def require_wheel() -> Wheel:
    wheel = find_wheel()
    if wheel is None:
        raise UnsupportedError(
            "The HTP compiler and emulator come from Qualcomm's package onnxruntime-qnn, which is "
            "not installed. It exists for Linux and Windows (`pip install onnxruntime-qnn`), not "
            "for macOS. backend='CPU' works without it."
        )
    return wheel


def find_backend_library(backend: BackendSpec, sdk_root: Path | None = None) -> Path:
    """Find a library in `sdk_root`; else by `QAIRT_<BACKEND>_LIBRARY`, the wheel or the SDK."""
    name, variable = name_library(backend.library_stem), f"QAIRT_{backend}_LIBRARY"
    if sdk_root is not None:
        folders = list_sdk_folders(sdk_root)
    elif named := os.environ.get(variable):
        return require_library(named, variable)
    else:
        wheel, root = find_wheel(), os.environ.get("QAIRT_SDK_ROOT")
        folders = ([wheel.folder] if wheel else []) + (list_sdk_folders(Path(root)) if root else [])
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    if backend.in_wheel and sdk_root is None:
        require_wheel()
    raise UnsupportedError(
        f"Backend {backend} needs {name}, which was sought in "
        f"{', '.join(map(str, folders)) or 'no folder'}. It comes with Qualcomm's QAIRT SDK: set "
        f"{'sdk_root' if sdk_root else 'QAIRT_SDK_ROOT'} to the SDK's folder, or {variable} to "
        "the library."
    )


def require_library(path: str, given_as: str) -> Path:
    if not Path(path).is_file():
        raise ArgumentError(f"{given_as} is {path!r}, which is not a file. Correct or unset it.")
    return Path(path).absolute()


def find_system_library(backend: Path | None = None) -> Path:
    """Find the System library: beside the backend's, to be of one SDK, or else the wheel's."""
    if backend is not None and (beside := backend.with_name(name_library("System"))).is_file():
        return beside
    return require_wheel().folder / name_library("System")


def read_sdk_version(library: Path) -> str | None:
    """Read which SDK a library is from, if the wheel or an SDK's `sdk.yaml` tells."""
    wheel = find_wheel()
    if wheel is not None and library.parent == wheel.folder:
        return wheel.sdk_version
    try:
        description = (library.parents[2] / "sdk.yaml").read_text(encoding="utf-8")
    except (OSError, IndexError, ValueError):
        return None
    found = re.search(r"^version:\s*['\"]?(\d+\.\d+\.\d+)", description, re.MULTILINE)
    return found[1] if found else None
