"""`qairt compare`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from qairt._cli import options, output

# Apart from 1, so that a script can tell findings from a comparison that could not run.
_GOES_WRONG = 3
_LAYERS_SHOWN = 12


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="The source, best in float.")],
    inputs: options.Dataset = None,
    compiled: Annotated[
        Path | None,
        Option(
            "--compiled",
            "--quantized",
            metavar="FILE",
            help="What to check against the model: a .bin, a .dlc or a quantized .onnx.",
        ),
    ] = None,
    chip: options.Chip = None,
    device: options.Device = None,
    cluster: options.Cluster = None,
    state: options.State = None,
    *,
    conversion: options.Conversion,
    files: Annotated[
        list[Path] | None,
        Option("--output", "-o", metavar="FILE", help="Save an .html page or .json; repeatable."),
    ] = None,
    show_all: Annotated[bool, Option("--all", help="List every layer, not the worst.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare HTP with float on the CPU, by output and by layer. Without --input, on random data.

    The exit status is 0 if nothing goes wrong, 3 if something does, and 1 if it cannot run.
    """
    import qairt
    from qairt._cli import loading
    from qairt._core.paths import require_ending
    from qairt._core.random_inputs import make_random_inputs

    for path in files or ():
        require_ending(path, "comparison")
    with output.show_spinner(f"Converting {model.name}"):
        opened = qairt.convert(model, **loading.make_conversion_fields(conversion))
    graph = loading.pick_graph(opened, None)
    if not inputs:
        print("No --input was given, so the data is random.", file=sys.stderr)
    with loading.open_cluster(cluster) as client:
        report = qairt.compare(
            opened,
            loading.make_dataset(inputs, graph) if inputs else make_random_inputs(graph),
            compiled=compiled,
            state=loading.parse_pairs("--state", state),
            soc_details=chip,
            device=loading.open_device(device),
            executor=client,
            progress=True,
        )
    if as_json:
        output.print_json(report.to_dict())
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(output.escape(report.table(None if show_all else _LAYERS_SHOWN, width)))
    for path in files or ():
        print(f"Saved {report.save(path)}", file=sys.stderr)
    if not report.ok:
        raise Exit(_GOES_WRONG)
