"""`qairt fetch-runtime`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qairt._cli import options


def command(
    platform: Annotated[
        str | None,
        Argument(
            metavar="[PLATFORM]",
            help="linux-aarch64, linux-x86_64, windows-arm64, windows-arm64ec or windows-x86_64.",
        ),
    ] = None,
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
    from qairt._cli.devices import named_target
    from qairt._cli.output import print_json, working
    from qairt._core.errors import ArgumentError
    from qairt._targets.remote import wheels

    if (platform is None) == (device is None):
        raise ArgumentError(f"Give either --device, or a platform: {', '.join(wheels.BUILDS)}.")
    platform = platform or named_target(str(device)).device.survey.platform
    with working(f"Fetching {wheels.PACKAGE} for {platform}"):
        runtime = wheels.fetch(platform, version, source)
    if as_json:
        print_json(
            {"platform": platform, "sdk_version": runtime.sdk_version, "folder": runtime.folder}
        )
    else:
        print(f"QNN {runtime.sdk_version} for {platform} is in {runtime.folder}.")
