"""What Qualcomm's files are called on each platform, and where its SDK keeps them.

A platform is a key of `SDK_TARGETS`. Where a function is given none, it is this machine's.
"""

import os
import platform as host
import sys
from pathlib import Path

SDK_TARGETS = {
    "android": ("aarch64-android",),
    "qnx": ("aarch64-qnx800", "aarch64-qnx710", "aarch64-qnx"),
    "linux-aarch64": (
        "aarch64-oe-linux-gcc11.2",
        "aarch64-ubuntu-gcc9.4",
        "aarch64-oe-linux-gcc9.3",
        "aarch64-oe-linux-gcc8.2",
    ),
    "linux-x86_64": ("x86_64-linux-clang",),
    "windows-arm64": ("aarch64-windows-msvc", "arm64x-windows-msvc"),
    "windows-arm64ec": ("arm64x-windows-msvc",),
    "windows-x86_64": ("x86_64-windows-msvc",),
}
_GLIBC_OF_GCC_11 = (2, 34)


def is_arm() -> bool:
    # Windows tells an x64 process on a Snapdragon that its machine is AMD64.
    processor = os.environ.get("PROCESSOR_IDENTIFIER", "") if sys.platform == "win32" else ""
    return processor.startswith("ARM") or host.machine().lower() in ("aarch64", "arm64")


def count_usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def detect_platform() -> str:
    if sys.platform != "win32":
        return f"{sys.platform}-{'aarch64' if is_arm() else 'x86_64'}"
    if not is_arm():
        return "windows-x86_64"
    return "windows-arm64ec" if "AMD64" in sys.version else "windows-arm64"


def _is_windows(platform: str | None) -> bool:
    return (platform or detect_platform()).startswith("windows")


def name_library(stem: str, platform: str | None = None) -> str:
    return f"Qnn{stem}.dll" if _is_windows(platform) else f"libQnn{stem}.so"


def name_tool(tool: str, platform: str | None = None) -> str:
    return f"{tool}.exe" if _is_windows(platform) else tool


def name_extension_library(stem: str, platform: str | None = None) -> str:
    """The name of the library that reads a backend's JSON."""
    return name_library(f"{stem}NetRunExtensions", platform)


def list_sdk_targets(platform: str, release: tuple[int, ...] | None) -> list[str]:
    """The SDK's names for the builds that this release of glibc or QNX can run, best first."""
    if platform == "qnx" and release is not None:
        # No program of one major release runs on another. The build for 7 has no number.
        major, minor = release
        numbered = [f"aarch64-qnx{major}{older}0" for older in range(minor, -1, -1)]
        return [*numbered, "aarch64-qnx"] if major == 7 else numbered
    is_old = release is not None and release < _GLIBC_OF_GCC_11
    return [t for t in SDK_TARGETS.get(platform, ()) if not (is_old and t.endswith("gcc11.2"))]


def list_sdk_folders(root: Path) -> list[Path]:
    """Where an SDK may have libraries for this machine."""
    name, version = host.libc_ver() if sys.platform == "linux" else ("", "")
    glibc = tuple(map(int, version.split(".")[:2])) if name == "glibc" else None
    return [root / "lib" / target for target in list_sdk_targets(detect_platform(), glibc)]
