"""`qairt devices` and `qairt devices clean`."""

from typing import TYPE_CHECKING, Annotated

from typer import Context, Option, Typer

from qairt._cli import options

if TYPE_CHECKING:
    from qairt._targets.remote.target import RemoteTarget

app = Typer()


def named_target(device: str) -> "RemoteTarget":
    from qairt._core.errors import ArgumentError
    from qairt.api.configs._device_target import target_of
    from qairt.api.configs._device_text import device_from_text

    if (target := target_of(device_from_text(device))) is None:
        raise ArgumentError(f"--device {device} is this machine. Name a remote device.")
    return target


@app.callback(invoke_without_command=True)
def list_devices(
    context: Context,
    server: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="Another adb server than this machine's.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the devices that adb sees, with their chipsets."""
    if context.invoked_subcommand is not None:
        return
    from qairt._cli.output import print_json, print_table

    devices = _seen_by(server)
    if as_json:
        print_json(devices)
    elif devices:
        print_table(list(devices[0]), (list(device.values()) for device in devices))
    else:
        print("adb sees no device. Plug one in with USB debugging on, or run `adb connect`.")


def _seen_by(server_text: str | None) -> list[dict[str, str | None]]:
    import dataclasses
    from concurrent.futures import ThreadPoolExecutor

    from qairt._core.errors import ArgumentError, DeviceError
    from qairt._targets.remote.adb import server_of
    from qairt._targets.remote.adb_protocol import ListedDevice
    from qairt._targets.remote.address import System, split_host
    from qairt._targets.remote.device import RemoteDevice, Settings
    from qairt.api.configs._device_target import adb_address

    settings, address = Settings.from_environment(), adb_address(None)
    if server_text is not None:
        if (place := split_host(server_text)) is None:
            raise ArgumentError(f"--server is {server_text!r}. Write it as HOST or HOST:PORT.")
        address = dataclasses.replace(address, host=place[0], port=place[1])

    def described(device: ListedDevice) -> dict[str, str | None]:
        own = dataclasses.replace(address, serial=device.serial)
        try:
            chipset = RemoteDevice(System.ANDROID, own, settings).survey.chip_name
        except DeviceError:
            chipset = None
        return device._asdict() | {"chipset": chipset}

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(described, server_of(address).devices(settings.patience)))


@app.command()
def clean(device: options.Device = None) -> None:
    """Remove all that qairt has put on a device; by default, on adb's only one."""
    target = named_target(device or "android")
    print(f"Removed {target.clean()} from {target.device.label}.")
