"""Quantizes a graph: prepare, calibrate, choose the widths, write, report."""

import itertools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from qairt._core.errors import ArgumentError, UnsupportedError, cite, suggest
from qairt._formats.encodings import Encoding, Entries, Width
from qairt._graph.graphs import get_name, list_skeleton
from qairt._graph.passes import PassContext
from qairt._quantization import report
from qairt._quantization.biases import find_averaged_input
from qairt._quantization.calibration import Calibration, Samples, calibrate
from qairt._quantization.concat import warn_of_concats, widen_concats
from qairt._quantization.decomposition import list_steps
from qairt._quantization.exactness import keep_exact, list_tested_groups
from qairt._quantization.graph_plan import plan_graph
from qairt._quantization.layers import Layer, Network, select_complete
from qairt._quantization.plan import Chooser, Precision, Widths
from qairt._quantization.prepare import normalize_graph
from qairt._quantization.qdq import write_plan
from qairt._quantization.recipe import Recipe
from qairt._quantization.search import search

_SAMPLES_FOR_PASSES = 8
# The origins of a tensor whose entry in a file was applied, or gave way to a rule of the NPU.
_ACCOUNTED_FOR = ("file", "derived", "operator")


def quantize(
    model: ir.Model,
    context: PassContext,
    recipe: Recipe,
    samples: Samples | None,
    entries: Entries,
    executor: Any = None,
) -> tuple[ir.Model, dict[str, Any]]:
    """Give the quantized graph, and a report that JSON can hold. `model` is used up."""
    if samples is not None:
        first = [sample.inputs for sample in itertools.islice(samples(), _SAMPLES_FOR_PASSES)]
        # Of a stream, only the first sample is sure to have the state.
        context.samples = [first[0] | inputs for inputs in first]
    decomposed = normalize_graph(model, context, select_complete(entries), recipe)
    network = Network(model, entries)
    if not network.groups:
        raise UnsupportedError(
            f"The model {model.graph.name!r} computes no float32 tensor, so there is nothing to "
            "quantize. If it is in float64, quantize its float32 export."
        )
    steps = list_steps(network.layers, decomposed)
    calibration = Calibration()
    if samples is not None:
        variables = (group for group in network.groups if not group.tensors[0].is_initializer())
        computed = [group.name for group in variables if not group.floored]
        averaged = set(filter(None, map(find_averaged_input, network.layers)))
        tested = {
            group.name for group in list_tested_groups(network, steps, recipe.activation_bits)
        }
        heads = {get_name(value): group.name for value, group in network.group_at.items()}
        looped = [(heads.get(output, output), fed) for output, fed in recipe.state.items()]
        calibration = calibrate(model, computed, averaged, tested, looped, samples, recipe)

    unrounded, warnings = keep_exact(network, calibration.observed, recipe.activation_bits)
    chooser = Chooser(network, calibration, recipe, unrounded)
    base = chooser.choose_widths()
    precision = report.find_usual_precision(base) or recipe.precision
    _widen_steps(chooser, base, steps)
    _require_ranges(chooser, base)
    start = dict(base)
    reasons = widen_concats(chooser, start)
    widths: Widths = start
    target = None
    if recipe.target_sqnr_db is not None:
        widths, target = search(chooser, start, calibration.kept, recipe.target_sqnr_db, executor)
        if not target["met"]:
            warnings.append(
                f"The target of {recipe.target_sqnr_db:g} dB is out of reach: the best is "
                f"{target['reached_db']:.1f} dB, on output {target['worst_output']!r}, and that is "
                "the model you get. Lower target_sqnr_db, or find the cause with `qairt.compare`."
            )

    plan = plan_graph(chooser, widths)
    tensors = report.describe_tensors(network, plan)
    return write_plan(model, plan), {
        "precision": precision,
        "method": recipe.method if samples else None,
        "samples": calibration.count,
        "layers": len(widths),
        "widened": report.describe_widened(base, widths, reasons),
        "decomposed": decomposed,
        "float_nodes": report.list_float_nodes(network, widths),
        "target": target,
        "tensors": tensors,
        "unused_encodings": [
            name
            for name, entry in entries.items()
            if entry and not _is_applied(entry, tensors.get(name, {}))
        ],
        "warnings": [*warn_of_concats(chooser, widths), *warnings],
    }


def require_known_names(model: ir.Model, given: Entries, others: set[str]) -> None:
    """Refuse encodings of unknown tensors. `others` are those that conversion has removed."""
    known = {*others, *map(get_name, model.graph.inputs), *model.graph.initializers}
    known |= {name for node in list_skeleton(model.graph) for name in node.outputs}
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(
            f"The encodings name {len(unknown)} tensor(s) that the model does not have: "
            f"{cite(unknown)}. {suggest(unknown[0], sorted(known))} Use the ONNX file that "
            "AIMET exported together with the encodings."
        )


def _widen_steps(chooser: Chooser, widths: dict[Layer, Precision], steps: list[Layer]) -> None:
    """Give 16 bits to the steps of one operator, which would else be rounded many times over."""
    for layer in steps:
        if layer in widths and not chooser.is_pinned(layer):
            weights, activations = widths[layer]
            widths[layer] = Precision(activations if layer.computed_weight else weights, 16)


def _is_applied(entry: Encoding | Width, described: Mapping[str, Any]) -> bool:
    if isinstance(entry, Width) and described.get("bits") == entry.bits:
        # Weights are always symmetric.
        return entry.symmetric is not False or described["kind"] != "weight"
    return described.get("origin") in _ACCOUNTED_FOR


def _require_ranges(chooser: Chooser, widths: Widths) -> None:
    groups = [s for s in chooser.network.groups if chooser.find_bits(s, widths)]
    if missing := [group.name for group in groups if not chooser.has_range(group)]:
        raise ArgumentError(
            f"The encodings leave {len(missing)} tensor(s) without a range: {cite(missing)}. "
            "Add them to the file, or give a calibration_config with a dataset to measure them."
        )
