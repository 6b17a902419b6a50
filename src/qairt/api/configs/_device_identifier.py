"""Which transport an identifier stands for, and what its parts are."""

from qairt._core.errors import ArgumentError
from qairt._targets.remote.address import (
    bracket_host,
    is_ip_address,
    split_adb_target,
    split_host,
    split_login_identifier,
)
from qairt.api.configs._device_types import (
    DeviceCredentials,
    DeviceInfo,
    DevicePlatformType,
    RemoteDeviceIdentifier,
)

SSH_SCHEME = "ssh://"

_Identifier = str | RemoteDeviceIdentifier | None


def _holds_password(text: str) -> bool:
    """Whether it is like `name:secret@host`, and not a serial such as `10.0.0.7:5555@host`."""
    login = text.rpartition("@")[0]
    return ":" in login and not is_ip_address(login.rpartition(":")[0])


def _uses_ssh(platform: DevicePlatformType, identifier: _Identifier, has_login: bool) -> bool:
    text = identifier if isinstance(identifier, str) else ""
    if platform is DevicePlatformType.LINUX_EMBEDDED:
        return has_login or text.startswith(SSH_SCHEME) or _holds_password(text)
    if platform is not DevicePlatformType.ANDROID:
        return True
    if has_login or text.startswith(SSH_SCHEME) or _holds_password(text):
        raise ArgumentError(
            "An Android device is reached over adb, which takes no login. Write its identifier as "
            "serial[@host][:port], or as RemoteDeviceIdentifier(serial_id=..., hostname=...)."
        )
    return False


def _add_login(
    credentials: DeviceCredentials | None, username: str, password: str | None
) -> DeviceCredentials:
    known = credentials or DeviceCredentials()
    for name, written in (("username", username), ("password", password)):
        if written and getattr(known, name) not in (None, written):
            raise ArgumentError(f"identifier and credentials differ in the {name}. Give it once.")
    return known.model_copy(update={"username": username, "password": password or known.password})


def _split_ssh(
    identifier: str | RemoteDeviceIdentifier, credentials: DeviceCredentials | None
) -> tuple[RemoteDeviceIdentifier, DeviceCredentials | None]:
    if isinstance(identifier, RemoteDeviceIdentifier):
        if identifier.serial_id or not split_host(bracket_host(identifier.hostname or "")):
            raise ArgumentError("A device reached over ssh has a valid hostname, and no serial_id.")
        return identifier, credentials
    text = identifier.strip().removeprefix(SSH_SCHEME)
    if "@" not in text and (place := split_host(text)):
        return RemoteDeviceIdentifier(hostname=place[0], port=place[1]), credentials
    username, password, hostname, port = split_login_identifier(text)
    parts = RemoteDeviceIdentifier(hostname=hostname, port=port)
    return parts, _add_login(credentials, username, password)


def describe(
    platform: DevicePlatformType, identifier: _Identifier, credentials: DeviceCredentials | None
) -> DeviceInfo:
    if not _uses_ssh(platform, identifier, has_login=credentials is not None):
        if isinstance(identifier, str):
            serial, hostname, port = split_adb_target(identifier)
            identifier = RemoteDeviceIdentifier(serial_id=serial, hostname=hostname, port=port)
        return DeviceInfo(platform_type=platform, transport="adb", identifier=identifier)
    if identifier is not None:
        parts, login = _split_ssh(identifier, credentials)
        return DeviceInfo(
            platform_type=platform, transport="ssh", identifier=parts, credentials=login
        )
    if credentials is not None:
        raise ArgumentError("These credentials are for no host. Give identifier='user@hostname'.")
    return DeviceInfo(platform_type=platform, transport="local")


def remove_password(identifier: str) -> str:
    """Take the password out of a login identifier."""
    scheme = SSH_SCHEME if identifier.startswith(SSH_SCHEME) else ""
    login, at, server = identifier.removeprefix(scheme).rpartition("@")
    return f"{scheme}{login.partition(':')[0]}{at}{server}"
