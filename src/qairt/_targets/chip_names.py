"""From what a system calls its processor to a chip, for a device and for this machine."""

import contextlib
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from qairt._core.chips import Chip, find_chip
from qairt._protocol.platforms import is_arm

_LINUX_SOURCES = (Path("/sys/devices/soc0/machine"), Path("/proc/device-tree/compatible"))
# Windows names the processor as it is sold.
_PROCESSOR_CHIPSETS = {r"\bX2[EP]": "SC8480XP", r"\bX1[EP2]": "SC8380XP", r"8cx Gen 3": "SC8280XP"}


def recognize_chip(names: Sequence[str]) -> Chip | None:
    """The first known chip in texts such as "SM8650" or "qcom,qcs9075-iq qcom,sa8775p"."""
    for name in (name[:1024] for name in names):
        sold_as = (
            part for pattern, part in _PROCESSOR_CHIPSETS.items() if re.search(pattern, name)
        )
        for word in (name, *sold_as, *re.findall(r"[A-Za-z0-9]+", name)):
            if chip := find_chip(word):
                return chip
    return None


def _read_own_names() -> list[str]:
    names = []
    if sys.platform == "win32":
        import winreg

        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            names.append(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    for source in _LINUX_SOURCES:
        with contextlib.suppress(OSError):
            names.append(source.read_text(errors="replace"))
    return names


@functools.cache
def detect_chip() -> Chip | None:
    """The Snapdragon that this runs on, if it is one and says which."""
    return recognize_chip(_read_own_names()) if is_arm() else None


def is_snapdragon() -> bool:
    """Tell whether this machine is a Snapdragon, even one that the chip table lacks."""
    return any(re.search(r"(?i)qcom,|snapdragon|qualcomm", name) for name in _read_own_names())
