"""`qairt compile`."""

import contextlib
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qairt._cli import options, output


def command(
    model_paths: Annotated[
        list[Path], Argument(metavar="MODEL...", help="Models or DLCs, a graph for each.")
    ],
    destination: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .bin, an EPContext .onnx, or a folder. By default <model>.bin, here.",
        ),
    ] = None,
    chip: options.Chip = None,
    backend: options.Backend = "HTP",
    *,
    conversion: options.Conversion,
    samples: Annotated[
        list[str] | None,
        Option(
            "--input", "-i", metavar="[NAME=]FILE", help="Typical inputs, to measure and verify on."
        ),
    ] = None,
    optimization: Annotated[
        int | None, Option("--optimization", "-O", metavar="1-3", help="The compiler's effort.")
    ] = None,
    vtcm: Annotated[int | None, Option(metavar="MB", help="0 is all that the chip has.")] = None,
    hvx_threads: Annotated[int | None, Option(metavar="N")] = None,
    weight_sharing: Annotated[
        bool, Option("--weight-sharing", help="Store once what several graphs have in common.")
    ] = False,
    allow_cpu_fallback: options.CpuFallback = False,
    repairs: Annotated[
        str, Option(metavar="NAMES", help="all, none, or names joined by commas.")
    ] = "all",
    rewrites: Annotated[bool, Option(help="Rewrite the graph for speed, where that wins.")] = True,
    keep_integer_weights: Annotated[
        bool, Option("--keep-integer-weights", help="For a smaller but slower binary.")
    ] = False,
    tune: Annotated[bool, Option("--tune", help="Search for the fastest binary.")] = False,
    tune_seconds: Annotated[
        float | None, Option(metavar="SECONDS", help="The time for --tune; by default 300.")
    ] = None,
    device: options.Device = None,
    cluster: options.Cluster = None,
    debug: Annotated[bool, Option("--debug", help="Keep every layer's output.")] = False,
    profiling_level: Annotated[
        str | None, Option(metavar="LEVEL", help="'detailed' allows a profile by node.")
    ] = None,
    sdk_root: Annotated[
        Path | None, Option(metavar="FOLDER", help="Compile with this SDK's libraries.")
    ] = None,
    verify: Annotated[
        bool, Option(help="Run the binary on its samples, and save it only if it is right.")
    ] = True,
    config: options.ConfigFile = None,
    as_json: options.Json = False,
) -> None:
    """Compile models or DLCs for a chip, by default SM8650, or on a Snapdragon its own."""
    import qairt
    from qairt._cli import loading
    from qairt._core.errors import ArgumentError
    from qairt.api import tools
    from qairt.api.common.backends.htp.config import HtpContextConfig, HtpGraphConfig

    if not tune and (tune_seconds is not None or device or cluster):
        raise ArgumentError("--tune-seconds, --device and --cluster are for tuning. Add --tune.")
    models = []
    for path, own in zip(
        model_paths, loading.share_conversion(model_paths, conversion), strict=True
    ):
        if destination is not None and destination.resolve() == path.resolve():
            raise ArgumentError(
                f"--output {str(destination)!r} would overwrite the model. Name another file."
            )
        with output.show_spinner(f"Converting {path.name}"):
            model = loading.open_model(path, own)
            if not isinstance(model, qairt.Model):
                raise ArgumentError(f"{str(path)!r} is already compiled. Give its source or a DLC.")
            if samples:
                typical = loading.read_inputs(samples, loading.pick_graph(model, None))
                model = qairt.convert(path, samples=typical, **loading.make_conversion_fields(own))
        models.append(model)

    backend = backend or "HTP"
    fields = loading.read_config_fields(qairt.CompileConfig, config, backend) if config else {}
    flags = {"optimization_type": optimization, "vtcm_size_in_mb": vtcm, "hvx_threads": hvx_threads}
    graphs = {graph.name: graph for graph in fields.get("graph_custom_configs", ())}
    for name in (name for model in models for name in model.graph_names):
        for field, value in flags.items():
            if value is not None:
                setattr(graphs.setdefault(name, HtpGraphConfig(name=name)), field, value)
    contexts = [HtpContextConfig(weight_sharing_enabled=True)] if weight_sharing else []
    fields |= {
        "backend": backend,
        "graph_custom_configs": list(graphs.values()),
        "context_custom_configs": [*fields.get("context_custom_configs", ()), *contexts],
        "repairs": {"all": True, "none": False}.get(repairs.lower(), repairs.split(",")),
    }
    settings = qairt.CompileConfig(
        soc_details=chip,
        allow_cpu_fallback=allow_cpu_fallback,
        debug=debug,
        profiling_level=profiling_level,
        sdk_root=sdk_root,
        rewrites=rewrites,
        keep_integer_weights=keep_integer_weights,
        **fields,
    )
    with contextlib.ExitStack() as stack:
        if tune:
            budget = {} if tune_seconds is None else {"seconds": tune_seconds}
            executor = stack.enter_context(loading.open_cluster(cluster))
            measurer = loading.open_device(device)
            settings.tune = qairt.TuneConfig(device=measurer, executor=executor, **budget)
        else:  # Tuning has a bar of its own.
            names = ", ".join(model.name for model in models)
            stack.enter_context(output.show_spinner(f"Compiling {names}"))
        compiled = qairt.compile(models, config=settings)
        saved = compiled.save(destination or Path(), verify=verify)
        verdicts = {graph["name"]: graph["verified"] for graph in compiled.describe()["graphs"]}

    estimate, tuning = tools.get_free_estimate(compiled), compiled.tuning
    facts = {
        "file": str(saved),
        "bytes": saved.stat().st_size,
        "backend": str(compiled.backend),
        "chipset": compiled.chipset,
        "sdk_version": compiled.sdk_version,
        "graphs": compiled.graph_names,
        "cpu_nodes": compiled.cpu_nodes,
        "npu_share": compiled.npu_share,
        "verified": verdicts,
        "rewrites": compiled.rewrites,
        "tuning": tuning and tuning.to_dict(),
        "estimate": estimate and estimate.to_dict(),
    }
    if as_json:
        output.print_json(facts | {"repairs": [repair._asdict() for repair in compiled.repairs]})
        return
    counts = Counter(repair.repair for repair in compiled.repairs)
    output.print_facts(
        {
            "saved": f"{saved} ({saved.stat().st_size / 1e6:.2f} MB)",
            "for": f"{compiled.backend} of {compiled.chipset}, QNN SDK {compiled.sdk_version}",
            "graphs": ", ".join(compiled.graph_names),
            "on the NPU": output.format_stages(
                [s.kind for s in compiled.stages], compiled.npu_share
            ),
            "on the CPU": output.format_nodes(compiled.cpu_nodes) or "no node",
            "repairs": ", ".join(f"{name} ({count})" for name, count in counts.items()) or "none",
            "rewrites": ", ".join(compiled.rewrites) or "none",
            "tuning": tuning and tuning.summarize(),
            "estimate": estimate and str(estimate).removeprefix(f"{estimate.model} on "),
            "verified": "; ".join(dict.fromkeys(map(output.format_verdict, verdicts.values()))),
        }
    )
