"""From a device's description to the target that runs on it."""

import os
import platform

from qairt._core.errors import ArgumentError
from qairt._protocol.platforms import detect_platform
from qairt._targets.remote.address import (
    ADB_SERVER_PORT,
    THIS_MACHINE,
    AdbAddress,
    SshAddress,
    System,
    split_host,
)
from qairt._targets.remote.device import RemoteDevice, Settings, detect_system
from qairt._targets.remote.target import RemoteTarget, get_remote_target
from qairt.api.configs._device_info import (
    DeviceCredentials,
    DeviceInfo,
    DevicePlatformType,
    RemoteDeviceIdentifier,
)

_SYSTEMS = {
    DevicePlatformType.ANDROID: System.ANDROID,
    DevicePlatformType.LINUX_EMBEDDED: System.LINUX,
    DevicePlatformType.QNX: System.QNX,
    DevicePlatformType.WOS: System.WINDOWS,
    DevicePlatformType.X86_64_LINUX: System.LINUX,
    DevicePlatformType.X86_64_WINDOWS_MSVC: System.WINDOWS,
}
_HOST_TYPES = {
    "linux-x86_64": DevicePlatformType.X86_64_LINUX,
    "windows-arm64": DevicePlatformType.WOS,
    "windows-arm64ec": DevicePlatformType.WOS,
    "windows-x86_64": DevicePlatformType.X86_64_WINDOWS_MSVC,
}


def _find_adb_server() -> tuple[str, int]:
    """Find the host and port at which the `adb` program would seek its server."""
    if named := os.environ.get("ADB_SERVER_SOCKET"):
        kind, _, rest = named.partition(":")
        place = split_host(rest if ":" in rest else f"{THIS_MACHINE}:{rest}")
        if kind != "tcp" or place is None or place[1] is None:
            raise ArgumentError(
                f"ADB_SERVER_SOCKET is {named!r}. Give tcp:HOST:PORT or tcp:PORT, or unset it."
            )
        return place[0], place[1]
    port = os.environ.get("ANDROID_ADB_SERVER_PORT") or str(ADB_SERVER_PORT)
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ArgumentError(f"ANDROID_ADB_SERVER_PORT is {port!r}. Give a port, or unset it.")
    host = os.environ.get("ANDROID_ADB_SERVER_ADDRESS") or THIS_MACHINE
    if (place := split_host(host)) is None or place[1] is not None:
        raise ArgumentError(f"ANDROID_ADB_SERVER_ADDRESS is {host!r}. Give a host, or unset it.")
    return place[0], int(port)


def make_adb_address(identifier: RemoteDeviceIdentifier | None) -> AdbAddress:
    """Complete an identifier from adb's own variables."""
    parts, (host, port) = identifier or RemoteDeviceIdentifier(), _find_adb_server()
    serial = parts.serial_id or os.environ.get("ANDROID_SERIAL") or None
    return AdbAddress(serial, parts.hostname, parts.port, port, host)


def make_ssh_address(info: DeviceInfo) -> SshAddress:
    assert info.identifier is not None
    login = info.credentials or DeviceCredentials()
    password = login.password
    if password is None and login.key_file is None:
        password = os.environ.get("QAIRT_SSH_PASSWORD") or None
    return SshAddress(
        str(info.identifier.hostname),
        info.identifier.port,
        login.username,
        password,
        login.key_file,
        login.check_host_key,
    )


def find_remote_target(info: DeviceInfo) -> RemoteTarget | None:
    """Give None for this machine. Equal devices share one target, and so one connection."""
    if info.transport == "adb":
        return get_remote_target(_SYSTEMS[info.platform_type], make_adb_address(info.identifier))
    if info.transport == "ssh":
        return get_remote_target(_SYSTEMS[info.platform_type], make_ssh_address(info))
    if _HOST_TYPES.get(detect_platform()) is not info.platform_type:
        raise ArgumentError(
            f"A {info.platform_type.name} device without an identifier is this machine, which is "
            f"{platform.system()} on {platform.machine()}. Give identifier='user@hostname', or "
            "leave `device` out."
        )
    return None


def open_remote(info: DeviceInfo) -> RemoteDevice:
    """Give what can be asked about the device's chip and log, be it this machine."""
    target = find_remote_target(info)
    return target.device if target else RemoteDevice(detect_system(), None, Settings())
