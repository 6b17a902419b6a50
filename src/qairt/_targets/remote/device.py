"""One device: its connection, what it is, its folder and its log."""

import math
import os
import sys
from pathlib import Path
from typing import NamedTuple, Self

from qairt._core.errors import ArgumentError, DeviceError, ExecutionError
from qairt._protocol.scratch import find_scratch_parent
from qairt._targets.remote import failures
from qairt._targets.remote.address import AdbAddress, SshAddress, System
from qairt._targets.remote.logs import LogQuery, read_log
from qairt._targets.remote.pins import Pins
from qairt._targets.remote.posix import PosixShell
from qairt._targets.remote.powershell import PowerShell
from qairt._targets.remote.shell import Shell
from qairt._targets.remote.store import InPlaceStore, Store
from qairt._targets.remote.survey import Survey, survey
from qairt._targets.remote.transport import Transport, to_printable

DEFAULT_TIMEOUT = 15.0
DEFAULT_MAX_GB = 5.0
_PARENT_FOLDERS = {
    System.ANDROID: "/data/local/tmp",
    System.LINUX: '${HOME:+"$HOME/.cache"} /data/local/tmp /var/tmp /tmp',
    # QNX's /tmp is shared memory, which has no folders.
    System.QNX: '${HOME:+"$HOME/.cache"} /data/local/tmp /var/tmp',
}


def _read_number(variable: str, default: float, expected: str) -> float:
    text = os.environ.get(variable)
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not 0 < number <= 86400:
        raise ArgumentError(f"{variable} is {text!r}. Give {expected}.")
    return number


class Settings(NamedTuple):
    """What the environment says about all devices."""

    folder: str | None = None
    python: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    sdk_root: str | None = None
    max_gb: float = DEFAULT_MAX_GB

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            os.environ.get("QAIRT_DEVICE_DIR") or None,
            os.environ.get("QAIRT_DEVICE_PYTHON") or None,
            _read_number("QAIRT_DEVICE_TIMEOUT", DEFAULT_TIMEOUT, "seconds, such as 30"),
            os.environ.get("QAIRT_SDK_ROOT") or None,
            _read_number("QAIRT_DEVICE_MAX_GB", DEFAULT_MAX_GB, "gigabytes, such as 20"),
        )


def detect_system() -> System:
    return System.WINDOWS if sys.platform == "win32" else System.LINUX


def _make_transport(
    address: AdbAddress | SshAddress | None, shell: Shell, timeout: float
) -> Transport:
    # paramiko is slow to import.
    if isinstance(address, SshAddress):
        from qairt._targets.remote.ssh import SshTransport

        return SshTransport(address, shell, timeout)
    if isinstance(address, AdbAddress):
        from qairt._targets.remote.adb import AdbTransport

        return AdbTransport(address, shell, timeout)
    from qairt._targets.remote.local import LocalTransport

    return LocalTransport("this machine", shell, timeout)


class RemoteDevice:
    """A device with its transport and its survey. Without an address, it is this machine."""

    def __init__(
        self, system: System, address: AdbAddress | SshAddress | None, settings: Settings
    ) -> None:
        self.system, self.is_local, self._settings = system, address is None, settings
        self.sdk_root = Path(settings.sdk_root).expanduser() if settings.sdk_root else None
        shell = PowerShell() if system is System.WINDOWS else PosixShell(_PARENT_FOLDERS[system])
        self.transport = _make_transport(address, shell, settings.timeout)
        self._survey: Survey | None = None
        self._pins = Pins(self.transport)

    @property
    def label(self) -> str:
        return self.transport.label

    # Before Python 3.12, cached_property would make all devices wait for a hung one.
    @property
    def survey(self) -> Survey:
        if self._survey is None:
            python = None if self.is_local else self._settings.python
            self._survey = survey(self.transport, self.system, python)
        return self._survey

    def store(self) -> Store:
        """Claim the folder anew: a reboot or `qairt devices clean` may have removed it."""
        limit = int(self._settings.max_gb * 1e9)
        if self.is_local:
            return InPlaceStore(self.transport, find_scratch_parent(), self._pins, limit)
        return Store(self.transport, self._settings.folder, self._pins, limit)

    def read_chipset(self) -> str:
        if self.survey.chip_name is None:
            raise DeviceError(
                f"No chipset is named by {self.label}: not in ro.soc.model, /sys/devices/soc0, the "
                "device tree or the processor's name. Name the chip with soc_details."
            )
        return self.survey.chip_name

    def log(self, query: LogQuery) -> bytes:
        return read_log(self.transport, self.system, query)

    def explain(self, error: ExecutionError, output: str = "") -> ExecutionError:
        """Add a known failure's meaning, and what the device's log says about it."""
        if self.transport.lost or self.is_local:
            return error
        try:
            log = to_printable(self.log(failures.RELEVANT_LINES)).splitlines()
        except DeviceError:
            log = []
        chip = self.survey.chip
        found = failures.diagnose(f"{error}\n{output}", error.code, chip.arch if chip else None)
        lines = [str(error), *filter(None, [found.explanation])]
        if log:
            lines += [f"The log of {self.label} ends with:", *(f"  {line[:300]}" for line in log)]
        explained = type(error)("\n".join(lines))
        explained.code = found.code
        return explained
