"""`qairt bench`."""

from typing import Annotated

from typer import Option

from qairt._cli import measuring, options

_DEFAULT_SECONDS = 3.0


def command(
    model_path: options.ModelPath,
    inputs: options.Inputs = None,
    runs: Annotated[
        int | None,
        Option("--runs", "-n", min=1, metavar="N", help="Inferences, the first included."),
    ] = None,
    duration: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long to run; with neither this nor --runs, 3."),
    ] = None,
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
    """Measure a model's load time and latency.

    An ONNX model runs on the CPU, unless --backend, --chip or --device is given; the last two
    imply HTP. Times are the engine's: compiling and transfers are left out.
    """
    from qairt._cli import loading, output
    from qairt.api.profiler.report import ProfilingReport

    conversion = loading.make_conversion_fields(dimensions, shapes, constants, batch)
    with (
        output.show_spinner(f"Measuring {model_path.name}"),
        loading.open_model(model_path, **conversion) as model,
    ):
        spec = loading.pick_graph(model, graph)
        with loading.blame_random_inputs(inputs, spec):
            result = model(
                loading.read_inputs(inputs, spec),
                graph_names=spec.name,
                num_inferences=runs,
                duration=_DEFAULT_SECONDS if runs is None and duration is None else duration,
                keep_num_outputs=0,
                profiling_level="client",
                perf_profile=perf_profile,
                allow_cpu_fallback=allow_cpu_fallback,
                verify=verify,
                **measuring.make_execution_fields(model, backend, chip, device, config),
            )
    profile, run = result.profiling_data, result.run
    assert profile is not None
    report = ProfilingReport(profile)
    steady = report.data["graphs"][0]["steady_seconds"] or {}
    rate = 1 / steady["mean"] if steady.get("mean") else None
    if as_json:
        figures = {
            "load_seconds": profile.load_seconds,
            "first_seconds": run.latency.first,
            "steady_seconds": steady or None,
            "inferences_per_second": rate,
        }
        output.print_json({**figures, "random_inputs": not inputs, "run": run.to_dict()})
        return
    notes = []
    if rate:
        digits = 0 if rate >= 100 else 2
        notes.append(f"{rate:,.{digits}f} inferences a second, one at a time.")
    if run.cpu_nodes:
        notes.append(f"On the CPU: {', '.join(run.cpu_nodes)}")
    notes.append(f"Verification {run.verified}.")
    notes += measuring.describe_inputs(inputs, spec)
    print(output.escape("\n".join([report.table(), "", *notes]).rstrip()))
