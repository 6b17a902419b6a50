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
# Windows and the device trees of laptops name the processor as it is sold.
_PROCESSOR_CHIPSETS = {
    r"(?i)\bX2[EP]\d{5}|X2 Elite": "SC8480XP",
    r"(?i)\bX1(?:[EP]-?\d\d|-?26)": "SC8380XP",
    r"8cx Gen 3|Microsoft SQ3": "SC8280XP",
}
# Qualcomm's kernels give a code name, to which a part without a modem adds a P.
_CODE_NAMES = {
    "anorak": "SXR2230P",
    "cape": "SM8475",
    "cliffs": "SM8635",
    "diwali": "SM7450",
    "kalama": "SM8550",
    "lahaina": "SM8350",
    "parrot": "SM6450",
    "pineapple": "SM8650",
    "shima": "SM7350",
    "sun": "SM8750",
    "ukee": "SM7475",
    "waipio": "SM8450",
    "yupik": "SM7325",
}
# Android's ro.board.platform is a family: `lahaina` is also a QCS5430, with half the VTCM, and
# `sun` also an SM8735, which is two architectures older. These have one NPU.
_UNIFORM_FAMILIES = ("kalama",)


def recognize_chip(names: Sequence[str]) -> Chip | None:
    """The first known chip in texts such as "SM8650" or "qcom,qcs9075-iq qcom,sa8775p"."""
    for name in (name[:1024] for name in names):
        sold_as = (
            part for pattern, part in _PROCESSOR_CHIPSETS.items() if re.search(pattern, name)
        )
        parts = (word for word in re.findall(r"[A-Za-z0-9]+", name) if word[0].isalpha())
        for word in (name, *sold_as, *parts):
            if chip := find_chip(word):
                return chip
    words = [word for name in names for word in re.split(r"[\s\0]+", name[:1024])]
    return next(filter(None, map(_find_by_code_name, words)), None)


def _find_by_code_name(word: str) -> Chip | None:
    """Find the chip of a word such as KALAMA, in sysfs, or qcom,kalama, in a device tree."""
    if not (word.isupper() or word.startswith("qcom,") or word in _UNIFORM_FAMILIES):
        return None
    code_name = word.removeprefix("qcom,").lower()
    return find_chip(_CODE_NAMES.get(code_name) or _CODE_NAMES.get(code_name.removesuffix("p"), ""))


def name_chip(names: Sequence[str]) -> str | None:
    """Give a chip's name in our table, or else what its system calls it."""
    if chip := recognize_chip(names):
        return chip.name
    # Many phones call their machine just that.
    telling = (text for name in names if (text := name.strip()) not in ("", "Snapdragon"))
    return next((text.replace("\0", " ").strip()[:100] for text in telling), None)


def read_own_names() -> list[str]:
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
    return recognize_chip(read_own_names()) if is_arm() else None


def is_snapdragon() -> bool:
    """Tell whether this machine is a Snapdragon, even one that the chip table lacks."""
    return any(re.search(r"(?i)qcom,|snapdragon|qualcomm", name) for name in read_own_names())
