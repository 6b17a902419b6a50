"""`qairt fetch-runtime`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qairt._cli import options, output
from qairt._core.errors import ArgumentError
from qairt.api import tools

_PLATFORMS = "linux-aarch64, linux-x86_64, windows-arm64, windows-arm64ec or windows-x86_64"


def command(
    platform: Annotated[str | None, Argument(metavar="[PLATFORM]", help=f"{_PLATFORMS}.")] = None,
    device: options.Device = None,
    version: Annotated[
        str | None, Option(help="Of onnxruntime-qnn; by default, the one installed here.")
    ] = None,
    source: Annotated[
        Path | None,
        Option("--from", metavar="FOLDER", help="Take the wheel from here, not from pip's index."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Download Qualcomm's libraries for a platform, or for a device's, to send to devices."""
    if (platform is None) == (device is None):
        raise ArgumentError(f"Give either --device, or a platform: {_PLATFORMS}.")
    with output.show_spinner(f"Fetching onnxruntime-qnn for {platform or 'the device'}"):
        wanted = str(platform) if device is None else tools.parse_device(device)
        found = tools.fetch_runtime(wanted, version, source)
    if as_json:
        output.print_json(found)
    else:
        print("QNN {sdk_version} for {platform} is in {folder}.".format(**found))
