"""`qairt run`."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qairt._cli import options, output
from qairt._core.errors import ArgumentError

if TYPE_CHECKING:
    from qairt._core.tensors import Array


def command(
    model_path: options.ModelPath,
    inputs: options.Inputs = None,
    path: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE.npz",
            help="Save the outputs; those of several inferences as 0/NAME, 1/NAME and so on.",
        ),
    ] = None,
    backend: options.Backend = None,
    chip: options.Chip = None,
    devices: Annotated[
        list[str] | None,
        Option(
            "--device",
            metavar="DEVICE",
            help="An adb serial, user@host for ssh, or TYPE:IDENTIFIER; repeatable.",
        ),
    ] = None,
    cluster: options.Cluster = None,
    provider: Annotated[
        str | None, Option(metavar="NAME", help="An execution provider; see `qairt providers`.")
    ] = None,
    provider_options: Annotated[
        list[str] | None, Option("--provider-option", metavar="KEY=VALUE", help="Repeatable.")
    ] = None,
    *,
    conversion: options.Conversion,
    graph: options.Graph = None,
    state: options.State = None,
    allow_cpu_fallback: options.CpuFallback = False,
    debug: Annotated[bool, Option("--debug", help="Give every layer's output.")] = False,
    verify: options.Verify = "auto",
    streams: Annotated[int | None, Option(metavar="N", help="Inferences at once.")] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="For one inference.")] = None,
    config: options.ConfigFile = None,
    as_json: options.Json = False,
) -> None:
    """Run a model, and show or save its outputs.

    A source model runs on the CPU, unless --backend, --chip or --device is given; the last two
    imply HTP.
    """
    from qairt._cli import loading
    from qairt._core.tensors import merge_specs

    with output.show_spinner(f"Reading {model_path.name}"):
        model = loading.open_model(model_path, conversion)
    if graph is None and inputs and model.describe()["chosen_by_shape"]:
        spec = merge_specs(model.name, list(model.graphs.values()))
    else:
        spec = loading.pick_graph(model, graph)
    items, feedback = loading.read_inputs(inputs, spec), loading.parse_pairs("--state", state)
    fields: dict[str, Any] = {
        **loading.make_placement_fields(model, backend, chip, bool(devices), config),
        **({"backend": backend} if provider else {}),
        "provider": provider,
        "provider_options": loading.parse_pairs("--provider-option", provider_options) or None,
        "allow_cpu_fallback": allow_cpu_fallback,
        "debug": debug,
        "verify": verify,
        "streams": streams,
        "timeout": timeout,
    }
    several = not isinstance(items, list) or len(items) > 1
    with (
        model,
        loading.open_cluster(cluster) as client,
        _open_archive(path) as archive,
        loading.blame_random_inputs(inputs, spec),
    ):
        with output.show_spinner(f"Preparing {model.name}"):
            results = model.map(
                items,
                state=feedback or None,
                devices=list(filter(None, map(loading.open_device, devices or ()))) or None,
                executor=client,
                graph_names=graph,
                progress=True,
                **fields,
            )
        for index, result in enumerate(results):
            if index == 0:
                record, summaries = result.run, [_summarize(name, array) for name, array in result]
            else:
                record.latency.add(result.run.latency.first)
                if result.run.verified.status != "passed":
                    # The inferences together have passed only if each has.
                    record = result.run._replace(latency=record.latency)
            for name, array in result if archive else ():
                _store(archive, f"{index}/{name}" if several else name, array)

    if as_json:
        output.print_json(
            {"run": record.to_dict(), "outputs": summaries, "random_inputs": not inputs}
        )
        return
    columns = ["output", "dtype", "shape", "min", "max", "mean"]
    rows = ([f"{v:.4g}" if isinstance(v, float) else v for v in row.values()] for row in summaries)
    output.print_table(columns, rows, right=columns[3:])
    notes = [
        str(record),
        *([f"On the CPU: {output.format_nodes(record.cpu_nodes)}"] if record.cpu_nodes else []),
        *(["The table shows the first inference."] if several else []),
        *([] if inputs else ["The inputs were random; give real ones with --input."]),
        *([f"Saved {path}"] if path else []),
    ]
    print("\n" + output.escape("\n".join(notes)))


def _summarize(name: str, array: "Array") -> dict[str, Any]:
    numbers = array.astype("float64") if array.size and array.dtype.kind in "biuf" else None
    figures = {
        f: None if numbers is None else float(getattr(numbers, f)()) for f in ("min", "max", "mean")
    }
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), **figures}


@contextlib.contextmanager
def _open_archive(path: Path | None) -> Iterator[Any]:
    """Open the file that results go into as they come, so that memory stays flat."""
    from qairt._core.atomic import replace_atomically

    if path is None:
        yield None
    elif path.suffix.lower() != ".npz":
        raise ArgumentError(f"--output {str(path)!r} must end in .npz, which holds arrays by name.")
    else:
        with replace_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            yield archive


def _store(archive: zipfile.ZipFile, name: str, array: "Array") -> None:
    import numpy as np

    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array(member, array.astype(str) if array.dtype.hasobject else array)
