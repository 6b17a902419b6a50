"""`qairt devices` and `qairt devices clean`."""

from typing import Annotated

from typer import Context, Option

from qairt._cli import options
from qairt._cli.output import print_json, print_table
from qairt.api import tools


def command(
    context: Context,
    server: Annotated[
        str | None, Option(metavar="HOST[:PORT]", help="Another adb server than this machine's.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the devices that adb sees, with their chipsets."""
    if context.invoked_subcommand is not None:
        return
    devices = tools.list_devices(server)
    if as_json:
        print_json(devices)
    elif devices:
        print_table(list(devices[0]), (list(device.values()) for device in devices))
    else:
        print("adb sees no device. Plug one in with USB debugging on, or run `adb connect`.")


def clean(device: options.Device = None) -> None:
    """Remove what qairt has put on a device and is not using; by default, on adb's only one."""
    removed = tools.clean_device(tools.parse_device(device or "android"))
    print(f"Freed {removed['freed'] / 1e6:,.1f} MB in {removed['folder']} on {removed['device']}.")
    if removed["kept"]:
        print(f"Kept {removed['kept'] / 1e6:,.1f} MB that other processes are using.")


subcommands = [clean]
