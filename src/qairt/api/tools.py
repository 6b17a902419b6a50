"""What the command line does besides converting, compiling and running.

Each function imports what it needs, so that a command starts quickly.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qairt._core.chips import get_chips, require_chip
from qairt._core.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from qairt._core.costs import Estimate
    from qairt._core.tensors import Array, TensorSpec
    from qairt._targets.remote.target import RemoteTarget
    from qairt.api.compiled_model import CompiledModel
    from qairt.api.configs.device import Device

__all__ = [
    "clean_device",
    "diagnose",
    "fetch_runtime",
    "list_chips",
    "list_devices",
    "net_run",
    "parse_device",
    "read_input",
    "read_text",
    "self_test",
]

_SHORT_TYPE_NAMES = {"linux": "linux_embedded", "windows": "wos"}


def list_chips(search: str = "") -> list[dict[str, Any]]:
    """Describe the known chips with `search` in a name or architecture. Raises if none has."""
    wanted = search.casefold()
    chips = [c for c in get_chips() if wanted in f"{c} {c.marketing_name or ''}".casefold()]
    return [
        {
            "chipset": chip.name,
            "soc_model": chip.soc_model,
            "dsp_arch": chip.arch and f"v{chip.arch}",
            "vtcm_mb": chip.vtcm_mb,
            "fp16": chip.fp16,
            "name": chip.marketing_name,
        }
        for chip in chips or [require_chip(wanted)]
    ]


def parse_device(text: str) -> "Device":
    """Make a device of an adb serial, `user@host` for Linux over ssh, or `TYPE[:IDENTIFIER]`."""
    from pydantic import ValidationError

    from qairt.api.configs._device_info import SSH_SCHEME
    from qairt.api.configs.device import Device, DevicePlatformType

    head, _, rest = text.strip().partition(":")
    platform = DevicePlatformType._missing_(_SHORT_TYPE_NAMES.get(head.lower(), head))
    if platform is not None:
        identifier = rest or None
    elif "@" in text or text.startswith(SSH_SCHEME):
        platform = DevicePlatformType.LINUX_EMBEDDED
        identifier = SSH_SCHEME + text.removeprefix(SSH_SCHEME)
    else:
        platform, identifier = DevicePlatformType.ANDROID, text
    try:
        return Device(type=platform, identifier=identifier)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ArgumentError(
            f"--device is not valid. {reason} Put the type first, as in android:SERIAL or "
            f"qnx:user@host; the types are {', '.join(DevicePlatformType)}."
        ) from None


def list_devices(server: str | None = None) -> list[dict[str, str | None]]:
    """Describe the devices that adb sees: here, or on the server at `HOST[:PORT]`."""
    from concurrent.futures import ThreadPoolExecutor

    from qairt._targets.remote.adb import find_server
    from qairt._targets.remote.adb_protocol import ListedDevice
    from qairt._targets.remote.address import System, split_host
    from qairt._targets.remote.device import RemoteDevice, Settings
    from qairt.api.configs._device_target import make_adb_address

    settings, address = Settings.from_environment(), make_adb_address(None)
    if server is not None:
        if (place := split_host(server)) is None:
            raise ArgumentError(f"--server is {server!r}. Write it as HOST or HOST:PORT.")
        address = dataclasses.replace(address, host=place[0], port=place[1])

    def describe(device: ListedDevice) -> dict[str, str | None]:
        own = dataclasses.replace(address, serial=device.serial)
        try:
            chipset = RemoteDevice(System.ANDROID, own, settings).survey.chip_name
        except DeviceError:
            chipset = None
        return device._asdict() | {"chipset": chipset}

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(describe, find_server(address).devices(settings.timeout)))


def clean_device(device: "Device") -> dict[str, Any]:
    """Remove all that was sent to a device, but for what other processes are using.

    Returns:
        The `device`'s name, the `folder`, and the bytes that were `freed` and `kept`.
    """
    return _require_remote(device).clean()


def fetch_runtime(
    platform: "str | Device", version: str | None = None, source: Path | None = None
) -> dict[str, Any]:
    """Download Qualcomm's libraries, to send to devices that have none.

    Args:
        platform: A name such as "linux-aarch64", or a device, which is asked for its own.
        version: Of onnxruntime-qnn; by default, the one installed here.
        source: A folder that holds the wheel, in place of pip's index.

    Returns:
        The `platform`, the `sdk_version` and the `folder` that the libraries are in.
    """
    from qairt._targets.remote import wheels

    if not isinstance(platform, str):
        platform = _require_remote(platform).device.survey.platform
    runtime = wheels.fetch(platform, version, source)
    return {"platform": platform, "sdk_version": runtime.sdk_version, "folder": runtime.folder}


def diagnose(device: "Device | None" = None) -> dict[str, dict[str, Any]]:
    """Give versions and libraries by section, and run a self-test on the CPU and on the NPU."""
    from qairt.api._doctor import examine_machine

    return examine_machine(device)


def self_test(
    device: "Device | None" = None,
    only: Sequence[str] = (),
    on_start: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Run small models on an NPU, and compare them with the CPU, the emulator and the estimates.

    Args:
        device: Where to run; by default, this machine.
        only: The names of the cases to run; by default, all.
        on_start: Is given each case's name as it starts.

    Returns:
        The report, with `passed` and `cases`. It holds no names, addresses, folders or passwords.

    Raises:
        QairtError: The device cannot be reached, or there is no such case.
    """
    from qairt.api._self_test.report import run_self_test

    return run_self_test(device, only, on_start)


def read_input(path: str | os.PathLike[str], tensor: "TensorSpec") -> "Array":
    """Read one input from a raw, .npy or image file. Raises if the file does not fit `tensor`."""
    from qairt._formats.input_files import read_input_file

    return read_input_file(Path(path), tensor)


def get_free_estimate(compiled: "CompiledModel") -> "Estimate | None":
    """Give the estimate that came with compiling, as it does for a chip with a timing model."""
    from qairt._compiler import simulation

    return simulation.get_free_estimate(compiled._artifact)


def is_torchscript(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file is TorchScript, which cannot be converted without its inputs' shapes."""
    from qairt._core.paths import require_readable
    from qairt._frontends.selection import identify_pytorch_file

    return identify_pytorch_file(require_readable(Path(path))) == "torchscript"


def net_run(arguments: Sequence[str], program: str = "qairt-net-run") -> None:
    """Do what qnn-net-run does with these arguments. `program` is its name in the help."""
    from qairt.api._net_run.flags import parse_flags

    flags = parse_flags(arguments, program)
    from qairt.api._net_run.job import run

    run(flags)


def _require_remote(device: "Device") -> "RemoteTarget":
    from qairt.api.configs._device_target import find_remote_target

    if (target := find_remote_target(device.info)) is None:
        raise ArgumentError(f"The {device.type} device is this machine. Name a remote device.")
    return target


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a text file in UTF-8, or in UTF-16 with a byte order mark. Raises for any other."""
    from qairt._formats import text

    return text.read_text(path)
