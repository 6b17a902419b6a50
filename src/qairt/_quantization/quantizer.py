"""Quantizes a graph: prepare, calibrate, choose the widths, write, report."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qairt._core.errors import ArgumentError, cite, suggest
from qairt._formats.encodings import Encoding, EncodingsFile, Width
from qairt._graph.graphs import get_name, list_skeleton
from qairt._graph.passes import PassContext
from qairt._quantization import report
from qairt._quantization.algorithms.selection import improve
from qairt._quantization.blocks import warn_of_blocks
from qairt._quantization.calibration import Samples
from qairt._quantization.concat import warn_of_concats
from qairt._quantization.draft import Draft
from qairt._quantization.exported import is_of_weights_alone, round_blocks, round_weights
from qairt._quantization.graph_plan import plan_graph
from qairt._quantization.holdout import Holdout
from qairt._quantization.layers import select_complete
from qairt._quantization.prepare import normalize_graph
from qairt._quantization.qdq import write_plan
from qairt._quantization.recipe import Recipe
from qairt._quantization.search import search
from qairt._quantization.target import RunOnNpu, Target

_SAMPLES_FOR_PASSES = 8
# The origins of a tensor whose entry in a file was applied, or gave way to a rule of the NPU.
_ACCOUNTED_FOR = ("file", "derived", "operator")


def quantize(
    model: ir.Model,
    context: PassContext,
    recipe: Recipe,
    samples: Samples | None,
    file: EncodingsFile,
    run_on_npu: RunOnNpu,
    executor: Any = None,
) -> tuple[ir.Model, dict[str, Any]]:
    """Give the quantized graph, and a report that JSON can hold. `model` is used up."""
    entries = file.entries | round_blocks(model, file.blocks)
    if file.is_exported and samples is None and is_of_weights_alone(model, entries):
        return model, report.describe_weights_alone(round_weights(model, entries), file.blocks)
    if samples is not None:
        first = [sample.inputs for sample in itertools.islice(samples(), _SAMPLES_FOR_PASSES)]
        # Of a stream, only the first sample is sure to have the state.
        context.samples = [first[0] | inputs for inputs in first]
    decomposed = normalize_graph(model, context, select_complete(entries), recipe)
    draft, holdout = Draft(model, recipe, entries, decomposed, samples), None
    algorithms: list[dict[str, Any]] = []
    if file.is_exported and samples is None:
        draft = replace(draft, entries=dict.fromkeys(draft.list_unranged()) | entries)
    # A file's encodings are for the weights and tensors as they are.
    is_free = recipe.algorithms != () and not select_complete(entries)
    if recipe.algorithms and not (is_free and samples):
        raise ArgumentError(
            f"algorithms asks for {cite(recipe.algorithms)}, which need a dataset, and change the "
            "tensors that a file's encodings are for. Leave out one or the other."
        )
    if samples is not None and (is_free or recipe.target_sqnr_db is not None):
        holdout = Holdout(draft.network.model, samples, recipe)
        if is_free:
            draft, algorithms = improve(draft, holdout)
    chooser, precision, base, widths, reasons, warnings = draft.outline
    network, target = draft.network, None
    if recipe.target_sqnr_db is not None and holdout is not None:
        judge = Target(draft, holdout, run_on_npu, recipe.target_sqnr_db)
        widths, target = search(chooser, widths, judge, executor)
        if judge.why_not_on_npu:
            warnings.append(
                "target_sqnr_db was measured on the CPU, so the NPU may give a few dB less. "
                f"It could not run here: {judge.why_not_on_npu}"
            )
        if not target["met"]:
            warnings.append(
                f"The target of {recipe.target_sqnr_db:g} dB is out of reach: the best is "
                f"{target['reached_db']:.1f} dB, on output {target['worst_output']!r}, and that is "
                "the model you get. Lower target_sqnr_db, or find the cause with `qairt.compare`."
            )

    warnings += warn_of_blocks(widths, recipe, file.blocks)
    plan = plan_graph(chooser, widths)
    tensors = report.describe_tensors(network, plan)
    return write_plan(draft.model, plan), {
        "precision": precision,
        "method": recipe.method if samples else None,
        "samples": draft.calibration.count,
        "algorithms": algorithms,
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


def require_known_names(model: ir.Model, given: Sequence[str], others: set[str]) -> None:
    """Refuse encodings of unknown tensors. `others` are those that conversion has removed."""
    known = {*others, *map(get_name, model.graph.inputs), *model.graph.initializers}
    known |= {name for node in list_skeleton(model.graph) for name in node.outputs}
    if unknown := [name for name in given if name not in known]:
        raise ArgumentError(
            f"The encodings name {len(unknown)} tensor(s) that the model does not have: "
            f"{cite(unknown)}. {suggest(unknown[0], sorted(known))} Use the ONNX file that "
            "AIMET exported together with the encodings."
        )


def _is_applied(entry: Encoding | Width, described: Mapping[str, Any]) -> bool:
    if isinstance(entry, Width) and described.get("bits") == entry.bits:
        # Weights are always symmetric.
        return entry.symmetric is not False or described["kind"] != "weight"
    return described.get("origin") in _ACCOUNTED_FOR
