"""What Qualcomm's libraries need of a Snapdragon: its FastRPC driver, and a path to skeletons."""

import ctypes
import os
import sys

from .._protocol.messages import EngineError

_CHIP_IDS = ("/sys/devices/soc0/soc_id", "/sys/devices/system/soc/soc0/id")
_LIBRARY = "libcdsprpc.so"
# Mainline Linux, and Qualcomm's own kernels.
_NODES = ("/dev/fastrpc-cdsp*", "/dev/adsprpc-smd*")
# What the library says as it starts on a chip that it was not built for.
_NO_BUILD = ("Unsupported SoC model", "Unsupported SnapdragonModel")


def announce_folder(library: str) -> None:
    """Put a library's folder on the path where the NPU's loader seeks its skeleton."""
    folder = os.path.dirname(library)  # noqa: PTH120 - pathlib is slow to import.
    variables = ["ADSP_LIBRARY_PATH"]
    if "DSP_LIBRARY_PATH" in os.environ:
        # FastRPC then reads it in place of the other.
        variables.append("DSP_LIBRARY_PATH")
    if sys.platform == "win32":
        variables.append("PATH")
    for variable in variables if folder else ():
        known = [entry for entry in os.environ.get(variable, "").split(";") if entry]
        os.environ[variable] = ";".join(dict.fromkeys([folder, *known]))


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _is_arm_linux() -> bool:
    return sys.platform == "linux" and os.uname().machine == "aarch64"


def require_snapdragon() -> None:
    if _is_arm_linux() and not any(map(os.path.exists, _CHIP_IDS)):
        raise EngineError(
            f"this Arm machine is no Snapdragon, or its kernel does not say so in {_CHIP_IDS[0]}, "
            "and Qualcomm's emulator exists only for x86. Use backend='CPU', or an x86 machine.",
            unavailable=True,
        )


def require_driver(complaint: str = "") -> None:
    """Raise if it is the system that keeps the HTP library from starting with this complaint.

    The library itself blames its skeleton for most of these.
    """
    require_snapdragon()
    if _is_arm_linux() and (obstacle := _find_obstacle(complaint)):
        raise EngineError(obstacle, unavailable=True)


def _find_obstacle(complaint: str) -> str | None:
    import glob

    if any(words in complaint for words in _NO_BUILD):
        return (
            "this build of Qualcomm's HTP library does not support the chip under Linux. Set "
            "QAIRT_SDK_ROOT to an SDK for this board, or use the libraries of its system image."
        )
    if not can_load(_LIBRARY):
        if can_load(f"{_LIBRARY}.1"):
            return (
                f"the NPU's driver is installed as {_LIBRARY}.1, but Qualcomm's libraries ask for "
                f"{_LIBRARY}. Install its development package, or make a link of that name."
            )
        return (
            f"the NPU's driver library {_LIBRARY} is not installed. Install the board's FastRPC "
            "package, whose source is github.com/qualcomm/fastrpc, and its DSP firmware."
        )
    nodes = sorted(node for pattern in _NODES for node in glob.glob(pattern))  # noqa: PTH207
    if not nodes:
        return (
            f"the NPU is not running: there is no {_NODES[0]}. Install the board's DSP firmware, "
            "and look for fastrpc and remoteproc in `dmesg`. Give a container that device."
        )
    if not any(os.access(node, os.R_OK) for node in nodes):
        return f"this user may not open {nodes[0]}. Join the group that owns it, and log in again."
    return None
