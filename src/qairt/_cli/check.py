"""`qairt check`."""

from pathlib import Path
from typing import Annotated

import typer

from qairt._cli import options, output

# Apart from 1, so that a script can tell findings from a check that could not run.
_NOT_READY = 3

Samples = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "--samples",
        "-i",
        metavar="[NAME=]PATH",
        help="Typical inputs to measure ranges on: a folder, an input list, or .npy, .npz or "
        "image files; repeatable.",
    ),
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")]


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx, .tflite or .pt2 file.")],
    chip: options.Chip = None,
    samples: Samples = None,
    *,
    conversion: options.Conversion,
    strict: Strict = False,
    as_json: options.Json = False,
) -> None:
    """Say what would keep a model from running wholly and rightly on the NPU.

    The exit status is 0 if nothing would, 3 if something would, and 1 if the check cannot run.
    """
    import qairt
    from qairt._cli import loading

    with output.show_spinner(f"Checking {model.name}"):
        opened = loading.open_model(model, conversion)
        data = loading.make_dataset(samples, loading.pick_graph(opened, None)) if samples else None
        report = qairt.check(opened, soc_details=chip, samples=data)
    if as_json:
        output.print_json(report.to_dict())
    else:
        print(output.escape(report))
    has_warnings = any(risk.severity == "warning" for risk in report.risks)
    if not report.ok or (strict and has_warnings):
        raise typer.Exit(_NOT_READY)
