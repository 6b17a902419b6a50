"""What a device is: its processor, its chip, its Python and the QNN libraries that it has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from qairt._core.chips import Chip
from qairt._core.errors import DeviceError
from qairt._targets.chip_names import name_chip, recognize_chip
from qairt._targets.remote.address import System
from qairt._targets.remote.transport import Transport

MIN_PYTHON = (3, 10)
_MAX_PYTHONS = 8

_PYTHON_PROBE = f"""\
import sys
assert sys.version_info >= {MIN_PYTHON} and sys.maxsize > 2**32
import ctypes, glob, importlib.util, json, mmap, os, sysconfig
print("version=%d.%d" % sys.version_info[:2])
print("build=" + sysconfig.get_platform())
if importlib.util.find_spec("onnxruntime"):
    print("package=onnxruntime")
path = os.environ.get("PATH" if os.name == "nt" else "LD_LIBRARY_PATH", "")
folders = path.split(os.pathsep) + ["/usr/local/lib", "/usr/lib", "/usr/lib64"]
folders += glob.glob("/usr/lib/*-linux-gnu")
if importlib.util.find_spec("onnxruntime_qnn"):
    folders.insert(0, __import__("onnxruntime_qnn").LIB_DIR_FULL_PATH)
for folder in filter(os.path.isabs, folders):
    for file in glob.glob(os.path.join(glob.escape(folder), "*Qnn*")):
        print("library=" + file.replace(os.sep, "/"))
"""


@dataclass(frozen=True)
class Python:
    """A device's Python that can run the worker."""

    program: str
    version: str
    build: str
    """As sysconfig names it, such as "win-amd64"."""
    has_onnxruntime: bool
    libraries: dict[str, list[str]] = field(default_factory=dict)
    """The names of the QNN libraries in each folder where it would find some."""


@dataclass(frozen=True)
class Survey:
    """What was found out about a device."""

    system: System
    machine: str
    release: tuple[int, ...] | None = None
    """Of glibc, or of QNX."""
    chip: Chip | None = None
    chip_name: str | None = None
    """The chip's name in our table, or else what the device calls it."""
    python: Python | None = None

    @property
    def emulated(self) -> bool:
        """On x86, Qualcomm's HTP library is its emulator."""
        return self.machine.lower() in ("x86_64", "amd64")

    @property
    def platform(self) -> str:
        """Which build of the libraries the device runs."""
        if self.system in (System.ANDROID, System.QNX):
            return self.system.lower()
        if self.emulated:
            return f"{self.system.lower()}-x86_64"
        if self.system is System.LINUX:
            return "linux-aarch64"
        is_x64 = self.python is not None and self.python.build == "win-amd64"
        return "windows-arm64ec" if is_x64 else "windows-arm64"


def _find_python(transport: Transport, programs: Sequence[str]) -> Python | None:
    for program in programs[:_MAX_PYTHONS]:
        probe = transport.run(transport.shell.launch([program, "-c", _PYTHON_PROBE], "/", {}))
        if versions := probe.values("version"):
            libraries: dict[str, list[str]] = {}
            for path in probe.values("library"):
                folder, _, name = path.rpartition("/")
                libraries.setdefault(folder, []).append(name)
            has_onnxruntime = "onnxruntime" in probe.values("package")
            build = "".join(probe.values("build"))
            return Python(program, versions[0], build, has_onnxruntime, libraries)
    return None


def survey(transport: Transport, system: System, python: str | None) -> Survey:
    """Ask a device what it is. `python` is the program that the user named, if any."""
    reply = transport.run(transport.shell.survey())
    machine = "".join(reply.values("machine")[:1])
    if system is System.LINUX and machine not in ("aarch64", "arm64", "x86_64"):
        raise DeviceError(
            f"{transport.label} has the processor {machine!r}, but Qualcomm's libraries are for "
            "aarch64 and x86_64. Check the device's type, or boot a 64-bit system."
        )
    found = None
    if system in (System.LINUX, System.WINDOWS):
        found = _find_python(transport, [python] if python else reply.values("python"))
        if python and found is None:
            raise DeviceError(
                f"QAIRT_DEVICE_PYTHON is {python!r}, which {transport.label} cannot run as a "
                "64-bit Python 3.10 or newer with ctypes. Correct the path, or unset the variable."
            )
    names = [name for name in reply.values("chip") if name]
    stated = "".join(reply.values("qnx" if system is System.QNX else "glibc"))
    release = re.search(r"(\d{1,3})\.(\d{1,2})", stated, re.ASCII)
    return Survey(
        system,
        machine,
        release=(int(release[1]), int(release[2])) if release else None,
        chip=recognize_chip(names),
        chip_name=name_chip(names),
        python=found,
    )
