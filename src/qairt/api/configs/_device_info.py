"""The parts of a device's description, and how an identifier is split into them."""

import os
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from qairt._core.errors import ArgumentError
from qairt._targets.remote.address import (
    bracket_host,
    is_ip_address,
    split_adb_target,
    split_host,
    split_login_identifier,
)
from qairt.api._base import AISWBaseModel, ConfigEnum

SSH_SCHEME = "ssh://"


class DevicePlatformType(ConfigEnum):
    """A device's operating system and processor."""

    ANDROID = "android"
    LINUX_EMBEDDED = "linux_embedded"
    QNX = "qnx"
    WOS = "wos"
    X86_64_LINUX = "x86_64_linux"
    X86_64_WINDOWS_MSVC = "x86_64_windows_msvc"


def hide_inputs(cls: Any, fields: Any, validate: ModelWrapValidatorHandler[Any]) -> Any:
    """Validate, dropping an error's inputs: `errors()` shows them even if the message does not."""
    try:
        return validate(fields)
    except ValidationError as error:
        title, problems = error.title, error.errors(include_input=False)
    details = [
        InitErrorDetails(type=entry["type"], loc=entry["loc"], input=None, ctx=entry.get("ctx", {}))
        for entry in problems
    ]
    raise ValidationError.from_exception_data(title, details, hide_input=True)


def _to_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class RemoteDeviceIdentifier(AISWBaseModel):
    """An identifier in parts. `hostname` and `port` are the adb server's, or the ssh server's."""

    serial_id: Annotated[str, Field(min_length=1)] | None = None
    hostname: Annotated[str, Field(min_length=1)] | None = None
    port: Annotated[int, Field(gt=0, lt=65536)] | None = None


class DeviceCredentials(AISWBaseModel):
    """How to log in over ssh. `password` also unlocks a key, and is left out of dumps and reprs."""

    username: str | None = None
    password: str | None = Field(default=None, repr=False, exclude=True)
    key_file: Annotated[str | None, BeforeValidator(_to_text)] = None
    check_host_key: bool = True

    _hide_inputs = model_validator(mode="wrap")(hide_inputs)


class DeviceInfo(AISWBaseModel):
    """A device's description, taken apart. Reading it does not connect."""

    platform_type: DevicePlatformType
    transport: Literal["local", "adb", "ssh"]
    identifier: RemoteDeviceIdentifier | None = None
    credentials: DeviceCredentials | None = None


@runtime_checkable
class DeviceInterface(Protocol):
    """Anything that has a device's log, as `Device` does."""

    def get_log(self, **kwargs: Any) -> bytes | str | None: ...


_Identifier = str | RemoteDeviceIdentifier | None


def _holds_password(text: str) -> bool:
    """Whether it is like `name:secret@host`, and not a serial such as `10.0.0.7:5555@host`."""
    login = text.rpartition("@")[0]
    return ":" in login and not is_ip_address(login.rpartition(":")[0])


def _uses_ssh(platform: DevicePlatformType, identifier: _Identifier, has_login: bool) -> bool:
    text = identifier if isinstance(identifier, str) else ""
    asks_for_ssh = has_login or text.startswith(SSH_SCHEME) or _holds_password(text)
    if platform is not DevicePlatformType.ANDROID:
        return asks_for_ssh or platform is not DevicePlatformType.LINUX_EMBEDDED
    if asks_for_ssh:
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
