"""`qairt inspect`."""

import math
from typing import Any

import qairt
from qairt._cli import options, output


def command(
    model_path: options.ModelPath, *, conversion: options.Conversion, as_json: options.Json = False
) -> None:
    """Show the graphs, tensors, chip and SDK of a model, a DLC or a binary."""
    from qairt._cli import loading
    from qairt._core.tensors import format_shape

    with output.show_spinner(f"Reading {model_path.name}"):
        model = loading.open_model(model_path, conversion)
    onnx = "EPContext model" if isinstance(model, qairt.CompiledModel) else "ONNX"
    formats = {".bin": "context binary", ".dlc": "DLC", ".onnx": onnx, ".tflite": "TFLite"}
    suffix = model_path.suffix.lower()
    facts: dict[str, Any] = {"file": str(model_path), "format": formats.get(suffix, "PyTorch")}
    facts |= model.describe()
    if as_json:
        output.print_json(facts)
        return
    hidden = {"graphs": None, "chosen_by_shape": None}
    output.print_facts(facts | hidden | {"quantized": "yes" if model.quantized else "no"})
    for graph, described in zip(model.graphs.values(), facts["graphs"], strict=True):
        print(output.escape("\n".join([f"\nGraph {graph.name}", *_list_notes(described)])))
        rows = [
            [
                f"{role} (optional)" if tensor.optional else role,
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


def _list_notes(graph: dict[str, Any]) -> list[str]:
    if "verified" not in graph:
        return []
    settings = [f"{name} {value}" for name, value in graph["settings"].items()]
    notes = [", ".join(settings), f"Verification {output.format_verdict(graph['verified'])}"]
    if graph["cpu_nodes"]:
        kinds = [stage["kind"] for stage in graph["stages"]]
        notes.append(f"On the NPU: {output.format_stages(kinds, graph['npu_share'])}")
        notes.append(f"On the CPU: {output.format_nodes(graph['cpu_nodes'])}")
    for name, (low, high) in graph["limits"].items():
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        notes.append(f"Input {name!r} is limited to {low:.10g} to {high:.10g}")
    return list(filter(None, notes))
