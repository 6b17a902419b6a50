"""Describes a model in plain values."""

import math
from typing import Any

from qairt._compiler.artifact import AnyModel, Artifact
from qairt._formats.manifest import GraphManifest, Stage, spec_to_json


def describe_model(model: AnyModel) -> dict[str, Any]:
    chip, graphs = model.chip, [spec_to_json(graph) for graph in model.graphs.values()]
    artifact = model if isinstance(model, Artifact) else None
    others = artifact.manifest.other_chips if artifact else ()
    if artifact is not None:
        graphs = list(map(_describe_graph, artifact.manifest.graphs))
    return {
        "backend": model.backend.name if artifact and artifact.is_compiled else None,
        "chipset": chip and chip.name,
        **({"other_chipsets": [other.name for other in others]} if others else {}),
        "soc_model": chip and chip.soc_model,
        "dsp_arch": f"v{chip.arch}" if chip and chip.arch else None,
        "sdk_version": artifact and artifact.manifest.sdk_version,
        "quantized": model.quantized,
        "chosen_by_shape": model.chosen_by_shape,
        "graphs": graphs,
    }


def list_stages(graph: GraphManifest) -> tuple[Stage, ...]:
    """List a graph's stages. What ONNX Runtime has partitioned counts as one of each kind."""
    if graph.stages:
        return graph.stages
    names = (node.name for node in (graph.source_map.source if graph.source_map else ()))
    inputs, outputs = (tuple(t.name for t in s) for s in (graph.spec.inputs, graph.spec.outputs))
    nodes = tuple(name for name in names if name not in graph.cpu_nodes)
    whole = Stage("npu", nodes, inputs, outputs, graphs=(graph,))
    return (whole, Stage("host", graph.cpu_nodes, (), ())) if graph.cpu_nodes else (whole,)


def _describe_graph(graph: GraphManifest) -> dict[str, Any]:
    limits = {}
    for binding in graph.inputs:
        if ranges := [each[:2] for each in (binding.limit, binding.safe_range) if each]:
            lows, highs = zip(*ranges, strict=True)
            ends = (max(lows), min(highs))
            limits[binding.source.name] = [end if math.isfinite(end) else None for end in ends]
    return spec_to_json(graph.spec) | {
        "settings": dict(graph.settings),
        "rewrites": list(dict.fromkeys(name for each in graph.built for name in each.rewrites)),
        "cpu_nodes": list(graph.cpu_nodes),
        "npu_share": graph.npu_share,
        "stages": [
            {"kind": s.kind, "nodes": list(s.nodes), "graphs": [g.native.name for g in s.graphs]}
            for s in list_stages(graph)
        ],
        "verified": graph.verified._asdict(),
        "limits": limits,
        "native": spec_to_json(graph.native),
    }
