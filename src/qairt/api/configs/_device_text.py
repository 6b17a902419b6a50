"""The `--device` flag: `TYPE`, `TYPE:IDENTIFIER`, an adb serial, or `user@host`."""

from pydantic import ValidationError

from qairt._core.errors import ArgumentError
from qairt.api.configs._device_identifier import SSH_SCHEME
from qairt.api.configs.device import Device, DevicePlatformType

_SHORT_NAMES = {
    "linux": DevicePlatformType.LINUX_EMBEDDED,
    "windows": DevicePlatformType.WOS,
}


def parse_device_text(text: str) -> Device:
    """Parse --device. Without a type, a login is Linux over ssh, and the rest an Android serial."""
    head, _, rest = text.strip().partition(":")
    platform = _SHORT_NAMES.get(head.lower()) or DevicePlatformType._missing_(head)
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
