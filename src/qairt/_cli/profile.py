"""`qairt profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from qairt._cli import options, output


def command(
    model_path: options.ModelPath,
    outputs: Annotated[
        list[Path] | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Save the report as .json, .csv or .txt, or as a Chrome trace in .trace.json; "
            "repeatable.",
        ),
    ] = None,
    runs: Annotated[
        int, Option("--runs", "-n", min=1, metavar="N", help="Inferences, the first included.")
    ] = 5,
    level: Annotated[
        str, Option("--level", metavar="LEVEL", help="detailed, basic, client or backend.")
    ] = "detailed",
    top: Annotated[
        int, Option(min=0, metavar="N", help="Nodes to show; 0 shows all, and the counters.")
    ] = 20,
    *,
    measurement: options.Measurement,
    conversion: options.Conversion,
    as_json: options.Json = False,
) -> None:
    """Show where a model's time goes, node by node.

    A source model runs on the CPU, unless --backend, --chip or --device is given; the last two
    imply HTP.
    """
    from qairt._cli import measuring
    from qairt._core.paths import require_ending
    from qairt.api.profiler.profiler import Profiler

    for path in outputs or ():
        require_ending(path, "report")
    profiler = Profiler({"level": level})
    with output.show_spinner(f"Profiling {model_path.name}"), profiler:
        notes = measuring.measure(model_path, measurement, conversion, num_inferences=runs).notes
    report = profiler.generate_report()
    notes += [f"Saved {report.dump(path)}" for path in outputs or ()]
    if as_json:
        output.print_json(report.data)
        return
    print(output.escape("\n".join([report.table(top or None), "", *notes]).rstrip()))
