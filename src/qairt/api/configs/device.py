"""Devices to run on, and descriptions of their chips."""

import logging
from typing import Any, Self

from pydantic import model_validator

from qairt._core.errors import QairtError
from qairt._targets.remote.address import split_adb_target, split_login_identifier
from qairt.api._base import AISWBaseModel
from qairt.api.configs._device_info import (
    DeviceCredentials,
    DeviceInfo,
    DeviceInterface,
    DevicePlatformType,
    RemoteDeviceIdentifier,
    describe,
    hide_inputs,
    remove_password,
)
from qairt.api.configs._soc import (
    SocDetails,
    get_soc_details,
    populate_soc_details_from_factory,
    soc_details_from_str,
)

__all__ = [
    "Device",
    "DeviceCredentials",
    "DeviceInfo",
    "DeviceInterface",
    "DevicePlatformType",
    "RemoteDeviceIdentifier",
    "SocDetails",
    "get_soc_details",
    "log_device_output",
    "populate_soc_details_from_factory",
    "soc_details_from_str",
    "split_adb_target",
    "split_login_identifier",
]


class Device(AISWBaseModel):
    """Where to run a model. Nothing connects until the device is used.

    Android and embedded Linux are named `serial[@host][:port]` and reached over adb. The others
    are named `username[:password]@hostname[:port]` and reached over ssh, as embedded Linux is
    when it has a password, `credentials`, or `ssh://` before its name.
    """

    type: DevicePlatformType
    identifier: str | RemoteDeviceIdentifier | None = None
    credentials: DeviceCredentials | None = None

    @model_validator(mode="after")
    def _move_password(self) -> Self:
        info = self.info
        if info.transport == "ssh" and isinstance(self.identifier, str):
            identifier = remove_password(self.identifier.strip())
            self.__dict__.update(identifier=identifier, credentials=info.credentials)
            if info.credentials is not None:
                self.__pydantic_fields_set__.add("credentials")
        return self

    # Not inherited: it wraps only the validators that are defined before it.
    _hide_inputs = model_validator(mode="wrap")(hide_inputs)

    @property
    def info(self) -> DeviceInfo:
        """The identifier in parts, with the transport that it stands for."""
        return describe(self.type, self.identifier, self.credentials)

    def get_chipset(self) -> str:
        """Ask the device for its chipset, such as "SM8650"."""
        from qairt.api.configs._device_target import open_remote

        return open_remote(self.info).read_chipset()

    def get_log(self, **kwargs: Any) -> bytes:
        """Read the device's log: logcat, the journal or dmesg, slog2info, or the event log.

        Args:
            date_range: {"start": ..., "end": ...}, as datetimes or ISO text; either may be absent.
            log_filter: a regular expression; by default, lines that mention qnn or genie.
            max_lines: keep only the last lines, after filtering.
            use_device_time_hint: on Android, have logcat leave out what precedes the start.
        """
        from qairt._targets.remote.logs import LogQuery
        from qairt.api.configs._device_target import open_remote

        query = LogQuery.from_keywords(kwargs)
        return open_remote(self.info).log(query)


def log_device_output(
    device: Device | DeviceInterface | None, logger: logging.Logger, **device_log_kwargs: Any
) -> None:
    """Write the device's log to `logger` at DEBUG level. The keywords are `Device.get_log`'s.

    This is meant for error handlers, so a device that cannot be reached gives a logged warning.
    """
    if device is None:
        return
    try:
        log = device.get_log(**device_log_kwargs)
    except QairtError as error:
        if isinstance(error, ValueError):
            raise
        logger.warning("The device's log could not be read: %s", error)
        return
    text = log.decode(errors="replace") if isinstance(log, bytes) else log or ""
    for line in text.splitlines():
        logger.debug("%s", line)
