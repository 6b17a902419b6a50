"""From the `device`, `devices` and `executor` arguments to the targets that they name."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qairt._backends.options import RunOptions
from qairt._core.errors import ArgumentError, cite
from qairt._targets.interface import Target
from qairt._targets.local import LOCAL

if TYPE_CHECKING:
    from qairt.api.configs.device import Device


def find_target(device: "Device | None", default: Target = LOCAL) -> Target:
    if device is None:
        return default
    from qairt.api.configs._device_target import find_remote_target
    from qairt.api.configs.device import Device

    if not isinstance(device, Device):
        raise ArgumentError(
            f"device is a {type(device).__name__}. Expected qairt.Device(type=..., identifier=...)."
        )
    return find_remote_target(device.info) or LOCAL


def place_stream(
    options: RunOptions,
    device: "Device | None",
    devices: "Sequence[Device] | None",
    executor: Any,
    default: Target = LOCAL,
) -> tuple[RunOptions, list[Target]]:
    """Give the targets that share a stream of inputs, and the options for running on them."""
    places = {"device": device, "devices": devices, "executor": executor}
    if len(given := [name for name, place in places.items() if place is not None]) > 1:
        raise ArgumentError(f"{cite(given)} each say where to run. Give one of them.")
    if executor is not None:
        from qairt._targets.executor import ExecutorTarget

        cluster = ExecutorTarget(executor)
        # Twice as many, so that a worker's next task is already waiting.
        return replace(options, streams=options.streams or 2 * cluster.capacity), [cluster]
    if devices is None:
        return options, [find_target(device, default)]
    if not isinstance(devices, Collection) or isinstance(devices, str):
        raise ArgumentError(
            f"devices is a {type(devices).__name__}. Expected a list of qairt.Device."
        )
    if not devices:
        raise ArgumentError("devices is empty. Name at least one, or leave it out.")
    return options, list(dict.fromkeys(map(find_target, devices)))
