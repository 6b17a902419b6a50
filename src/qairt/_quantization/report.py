"""The parts of `Model.quantization_report`."""

import statistics
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._formats.encodings import Blocks, Encoding
from qairt._graph.graphs import get_name
from qairt._graph.work import count_elements
from qairt._quantization.graph_plan import EncodingPlan
from qairt._quantization.layers import Layer, Network, get_source_name
from qairt._quantization.plan import Choice, Widths


def _describe(kind: str, choice: Choice, value: ir.Value) -> dict[str, Any]:
    encoding = choice.encoding
    entry = {"kind": kind, "origin": choice.origin, "bits": encoding.bits}
    if encoding.factors is not None:
        entry["block_size"] = count_elements(value) // encoding.factors.size
    if choice.axis is not None:
        return entry | {"channels": encoding.scale.size}
    return entry | {"scale": float(encoding.scale[0]), "offset": int(encoding.offset[0])}


def describe_tensors(network: Network, plan: EncodingPlan) -> dict[str, dict[str, Any]]:
    """Describe the encoding of each tensor and where it came from, in the order of the graph."""
    entries = {}
    roles = {(layer.name, c.position): c.role for layer in network.layers for c in layer.constants}
    for node in network.model.graph:
        for index, value in enumerate((*node.inputs, *node.outputs)):
            if value is None:
                continue
            use, name = (get_name(node), index), get_name(value)
            if name in plan.activations:
                entries[get_source_name(value)] = _describe(
                    "activation", plan.activations[name], value
                )
            elif use in plan.constants:
                kind = roles.get(use, "operand").replace("operand", "constant")
                entries[get_source_name(value)] = _describe(kind, plan.constants[use], value)
            elif use in plan.biases:
                entries[get_source_name(value)] = {"kind": "bias", "origin": "derived", "bits": 32}
    return entries


def describe_weights_alone(
    used: Mapping[str, Encoding], blocks: Mapping[str, Blocks]
) -> dict[str, Any]:
    """Give the report of a model whose activations stay floats."""
    widths = {name: each.bits for name, each in used.items() if each.bits < 32}
    widths |= {name: each.bits for name, each in blocks.items()}
    return {
        **dict.fromkeys(("method", "target")),
        **{key: [] for key in ("algorithms", "float_nodes", "unused_encodings", "warnings")},
        "precision": f"w{statistics.mode(widths.values() or [32])}, float activations",
        "samples": 0,
        "layers": 0,
        "widened": {},
        "decomposed": {},
        "tensors": {n: {"kind": "weight", "origin": "file", "bits": b} for n, b in widths.items()},
    }


def find_usual_precision(widths: Widths) -> str | None:
    """Find the precision of most layers with weights, which an encodings file may have decided."""
    found = [p for layer, p in widths.items() if layer.weight and layer.weight.axis is not None]
    return "w{}a{}".format(*statistics.mode(found)) if found else None


def describe_widened(
    base: Widths, widths: Widths, reasons: Mapping[Layer, str]
) -> dict[str, dict[str, str]]:
    return {
        layer.name: {
            "op_type": layer.node.op_type,
            "precision": (f"w{weights}" if layer.weight or layer.computed_weight else "")
            + f"a{activations}",
            "reason": reasons.get(layer, "target_sqnr_db"),
        }
        for layer, (weights, activations) in widths.items()
        if widths[layer] != base[layer]
    }


def list_float_nodes(network: Network, widths: Widths) -> list[str]:
    """List what stays in floats: layers that the encodings file asks for, branches and loops."""
    return [layer.name for layer in network.layers if layer not in widths] + [
        get_name(node) for node in network.model.graph if node.op_type in traits.CONTROL_FLOW
    ]
