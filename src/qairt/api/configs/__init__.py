"""Types shared by conversion, compilation and execution."""

import importlib
from typing import Any

# Each is imported when first used: a call without a device never loads that module.
_MODULES = {
    **dict.fromkeys(("BackendType", "DspArchitecture", "ExecutionResult", "PerfProfile"), "common"),
    **dict.fromkeys(
        ("Device", "DeviceInfo", "DevicePlatformType", "RemoteDeviceIdentifier"), "device"
    ),
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
