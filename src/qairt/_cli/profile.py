"""`qairt profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from qairt._cli import measuring, options


def command(
    model_path: options.ModelPath,
    inputs: options.Inputs = None,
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
    backend: options.Backend = None,
    chip: options.Chip = None,
    device: options.Device = None,
    perf_profile: measuring.PerfProfile = None,
    dimensions: options.Dimensions = None,
    shapes: options.Shapes = None,
    constants: options.Constants = None,
    batch: options.Batch = None,
    graph: options.Graph = None,
    allow_cpu_fallback: options.CpuFallback = False,
    verify: options.Verify = "auto",
    config: options.ConfigFile = None,
    as_json: options.Json = False,
) -> None:
    """Show where a model's time goes, node by node.

    An ONNX model runs on the CPU, unless --backend, --chip or --device is given; the last two
    imply HTP.
    """
    from qairt._cli import loading, output
    from qairt._core.paths import require_ending
    from qairt.api.profiler.profiler import Profiler

    for path in outputs or ():
        require_ending(path, "report")
    conversion = loading.make_conversion_fields(dimensions, shapes, constants, batch)
    with (
        output.show_spinner(f"Profiling {model_path.name}"),
        loading.open_model(model_path, **conversion) as model,
        Profiler({"level": level}) as profiler,
    ):
        spec = loading.pick_graph(model, graph)
        with loading.blame_random_inputs(inputs, spec):
            model(
                loading.read_inputs(inputs, spec),
                graph_names=spec.name,
                num_inferences=runs,
                keep_num_outputs=0,
                perf_profile=perf_profile,
                allow_cpu_fallback=allow_cpu_fallback,
                verify=verify,
                **measuring.make_execution_fields(model, backend, chip, device, config),
            )
    report = profiler.generate_report()
    saved = [f"Saved {report.dump(path)}" for path in outputs or ()]
    if as_json:
        output.print_json(report.data)
        return
    notes = "\n".join([*measuring.describe_inputs(inputs, spec), *saved])
    print(output.escape(f"{report.table(top or None)}\n\n{notes}".rstrip()))
