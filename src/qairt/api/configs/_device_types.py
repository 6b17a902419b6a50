"""The parts of a device's description."""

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

from qairt.api._base import AISWBaseModel, ConfigEnum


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
