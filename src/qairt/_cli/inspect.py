"""`qairt inspect`."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from qairt._cli import options

if TYPE_CHECKING:
    from qairt._formats.manifest import GraphManifest


def command(model_path: options.ModelPath, as_json: options.Json = False) -> None:
    """Show the graphs, tensors, chip and SDK of an .onnx, .dlc or .bin file."""
    import qairt
    from qairt._cli import output
    from qairt._compiler.artifact import Artifact
    from qairt._core.tensors import format_shape
    from qairt._formats.manifest import spec_to_json

    with output.working(f"Reading {model_path.name}"):
        model = qairt.load(model_path)
    held = model._runner.model
    manifest = held.manifest if isinstance(held, Artifact) else None
    compiled, chip = isinstance(model, qairt.CompiledModel), manifest and manifest.chip
    kinds = {
        ".bin": "context binary",
        ".dlc": "DLC",
        ".onnx": "EPContext model" if compiled else "ONNX",
    }
    facts = {
        "file": str(model_path),
        "format": kinds[model_path.suffix.lower()],
        "backend": manifest.backend.name if manifest and compiled else None,
        "chipset": chip and chip.name,
        "soc_model": chip and chip.soc_model,
        "dsp_arch": f"v{chip.arch}" if chip and chip.arch else None,
        "sdk_version": manifest and manifest.sdk_version,
        "quantized": model.quantized,
    }
    stored = {graph.name: graph for graph in manifest.graphs} if manifest else {}
    if as_json:
        graphs: list[dict[str, Any]] = [spec_to_json(graph) for graph in model.graphs.values()]
        for described in graphs if stored else ():
            own = stored[described["name"]]
            described |= {"settings": own.settings, "cpu_nodes": own.cpu_nodes}
            described["verified"] = own.verified._asdict()
            described["limits"] = {
                name: list(map(_to_json, ends)) for name, ends in _list_limits(own)
            }
            described["native"] = spec_to_json(own.native)
        output.print_json(facts | {"graphs": graphs})
        return

    output.print_facts(facts | {"quantized": "yes" if model.quantized else "no"})
    for graph in model.graphs.values():
        print(f"\nGraph {output.printable(graph.name)}")
        if graph.name in stored:
            own = stored[graph.name]
            notes = [f"{name} {value}" for name, value in own.settings.items()]
            notes += [f"on the CPU: {', '.join(own.cpu_nodes)}"] if own.cpu_nodes else []
            if notes:
                print(output.printable(", ".join(notes)))
            print(output.printable(f"Verification {own.verified}"))
            for name, (low, high) in _list_limits(own):
                print(output.printable(f"Input {name!r} is limited to {low:.10g} to {high:.10g}"))
        rows = [
            [
                role + " (optional)" * tensor.optional,
                tensor.name,
                tensor.dtype,
                " ".join(filter(None, [format_shape(tensor.shape), tensor.layout])),
                (q := tensor.quantization) and f"{q.dtype}, scale {q.scale:.6g}, offset {q.offset}",
            ]
            for role, tensors in (("input", graph.inputs), ("output", graph.outputs))
            for tensor in tensors
        ]
        columns = ["", "name", "dtype", "shape", "quantized as"][: 5 if model.quantized else 4]
        output.print_table(columns, (row[: len(columns)] for row in rows))


def _list_limits(graph: "GraphManifest") -> Iterator[tuple[str, tuple[float, float]]]:
    for binding in graph.inputs:
        if ranges := [each[:2] for each in (binding.limit, binding.safe_range) if each]:
            lows, highs = zip(*ranges, strict=True)
            yield binding.source.name, (max(lows), min(highs))


def _to_json(limit: float) -> float | None:
    return limit if math.isfinite(limit) else None
