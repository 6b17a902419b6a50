"""Options of the HTP backend, the Hexagon NPU."""

from qairt.api.common.backends.htp.config import (
    HtpConfigHelper,
    HtpContextConfig,
    HtpDeviceConfig,
    HtpDeviceCoreConfig,
    HtpGraphConfig,
    HtpGroupContextConfig,
    HtpMemoryConfig,
)

__all__ = [
    "HtpConfigHelper",
    "HtpContextConfig",
    "HtpDeviceConfig",
    "HtpDeviceCoreConfig",
    "HtpGraphConfig",
    "HtpGroupContextConfig",
    "HtpMemoryConfig",
    "list_options",
]


def list_options() -> dict[str, list[str]]:
    """List the fields of each config class, by the name of the class."""
    return HtpConfigHelper.list_options()
