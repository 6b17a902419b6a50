"""`qairt bench`."""

from typing import Annotated

from typer import Option

from qairt._cli import options, output

_DEFAULT_SECONDS = 3.0


def command(
    model_path: options.ModelPath,
    runs: Annotated[
        int | None,
        Option("--runs", "-n", min=1, metavar="N", help="Inferences, the first included."),
    ] = None,
    duration: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long to run; with neither this nor --runs, 3."),
    ] = None,
    *,
    measurement: options.Measurement,
    conversion: options.Conversion,
    as_json: options.Json = False,
) -> None:
    """Measure a model's load time and latency.

    A source model runs on the CPU, unless --backend, --chip or --device is given; the last two
    imply HTP. Times are the engine's: compiling and transfers are left out.
    """
    from qairt._cli import measuring
    from qairt.api.profiler.report import ProfilingReport

    duration = _DEFAULT_SECONDS if runs is None and duration is None else duration
    fields = {"num_inferences": runs, "duration": duration, "profiling_level": "client"}
    with output.show_spinner(f"Measuring {model_path.name}"):
        result, about_inputs, asked = measuring.measure(
            model_path, measurement, conversion, **fields
        )
    profile, run = result.profiling_data, result.run
    assert profile is not None
    report = ProfilingReport(profile)
    steady = report.data["graphs"][0]["steady_seconds"] or {}
    rate = 1 / steady["mean"] if steady.get("mean") else None
    obstacle = run.unapplied.get("perf_profile")
    power = asked if asked and not obstacle else "system_settings"
    if as_json:
        figures = {
            "load_seconds": profile.load_seconds,
            "first_seconds": run.latency.first,
            "steady_seconds": steady or None,
            "inferences_per_second": rate,
            "perf_profile": power,
            "random_inputs": not measurement.inputs,
            "run": run.to_dict(),
        }
        output.print_json(figures)
        return
    notes = []
    if rate:
        digits = 0 if rate >= 100 else 2
        notes.append(f"{rate:,.{digits}f} inferences a second, one at a time.")
    if run.cpu_nodes:
        notes.append(f"On the NPU: {output.format_stages([], run.npu_share)}")
        notes.append(f"On the CPU: {output.format_nodes(run.cpu_nodes)}")
    if asked and obstacle:
        notes.append(f"Power profile: {power}, since {asked} was not applied: {obstacle}")
    else:
        hint = "" if asked else ", the default. --perf-profile chooses another"
        notes.append(f"Power profile: {power}{hint}.")
    notes.append(f"Verification {run.verified}.")
    print(output.escape("\n".join([report.table(), "", *notes, *about_inputs]).rstrip()))
