"""Says whether a model will run wholly and rightly on a chip's NPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qairt._accuracy.check.report import CheckReport, Risk
from qairt._accuracy.check.risks import find_risks
from qairt._compiler.compilation import compile_sources
from qairt._compiler.conversion import load_graph, specialize
from qairt._compiler.legalize.reasons import require_precision
from qairt._compiler.lower.lowering import assess
from qairt._compiler.lower.toolchain import explain_kept_floats
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.chips import DEFAULT_CHIPSET, Chip, require_chip
from qairt._core.errors import ArgumentError, CompileError, UnsupportedError, cite
from qairt._core.findings import PlacementError, Rejection
from qairt._core.tensors import TensorSpec, format_shape
from qairt._targets.local import LOCAL

# Large enough for most strides and windows, and small enough to be quick.
_ASSUMED_LENGTH = 64
_GIVE_SHAPES = "Give `samples`, or fix the shapes in `convert` with `define_symbol` or `batch`."


def _assume_shapes(inputs: tuple[TensorSpec, ...]) -> dict[str, tuple[int, ...]]:
    """Guess open sizes. A batch, which comes first in some input or is named so, is 1."""
    batches = {tensor.shape[0] for tensor in inputs if tensor.shape} - {None}

    def assume_size(axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        is_batch = axis == 0 or size in batches or "batch" in (size or "").lower()
        return 1 if is_batch else _ASSUMED_LENGTH

    if unknown := [tensor.name for tensor in inputs if tensor.shape is None]:
        raise ArgumentError(f"The model gives no shape for {cite(unknown)}. {_GIVE_SHAPES}")
    return {
        tensor.name: tuple(assume_size(*dimension) for dimension in enumerate(tensor.shape or ()))
        for tensor in inputs
        if not tensor.is_fixed
    }


def _describe_shapes(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> str:
    specs = {tensor.name: tensor for tensor in source.spec.inputs}
    changes = ", ".join(
        f"{name!r} {format_shape(specs[name].shape)} as {format_shape(shape)}"
        for name, shape in shapes.items()
    )
    origin = "the first sample's sizes" if source.list_samples() else "assumed sizes"
    return (
        f"The NPU needs fixed shapes, so open dimensions were checked with {origin}: {changes}. "
        "A call compiles for the shapes that it gets; `compile` needs them fixed, with "
        "`define_symbol` or `shapes`."
    )


def _specialize_as_called(source: Source, notes: list[str]) -> Source:
    """Give the graph that a call would compile: with fixed shapes, and its parameters frozen."""
    first = next(iter(source.list_samples()), None)
    parameters = source.parameter_inputs
    constants = {} if first is None else {name: first[name] for name in parameters}
    data = tuple(tensor for tensor in source.spec.inputs if tensor.name not in constants)
    if first is None:
        shapes = _assume_shapes(data)
    else:
        shapes = {tensor.name: first[tensor.name].shape for tensor in data if not tensor.is_fixed}
    if shapes:
        notes.append(_describe_shapes(source, shapes))
    if parameters:
        seen = (
            "The first sample's values were used."
            if constants
            else "Their values are unknown here, so the nodes that read them may be rejected "
            "needlessly: give `samples`."
        )
        notes.append(
            f"These inputs only give axes, sizes or a branch: {cite(parameters)}. A call turns "
            f"them into constants, and `compile` needs them in `constant_inputs`. {seen}"
        )
    return specialize(source, shapes, constants) if shapes or constants else source


def _check_precision(source: Source, chip: Chip) -> Risk | None:
    if source.quantized:
        try:
            require_precision(load_graph(source), chip)
        except UnsupportedError as error:
            found, _, remedy = str(error).rpartition(". ")
            return Risk("precision", "error", source.name, found, remedy)
    elif chip.fp16 is False:
        tensors = (*source.spec.inputs, *source.spec.outputs)
        if any(tensor.dtype.kind == "f" for tensor in tensors):
            found = f"{chip} has no floating point, and this is a float model."
            remedy = "Quantize it with `qairt quantize`, or `convert(calibration_config=...)`."
            return Risk(
                "precision", "error", source.name, found, explain_kept_floats(source) or remedy
            )
    return None


def _find_rejections(source: Source, chip: Chip, notes: list[str]) -> Sequence[Rejection]:
    """Compile, so that no verdict can differ from `compile`'s, which then finds it in the cache."""
    try:
        compile_sources([source], CompileOptions(chip))
    except PlacementError as error:
        notes += error.advice.splitlines()
        return error.rejected
    return ()


def check_source(source: Source, chip: Chip) -> CheckReport:
    """Check a source for a chip, on its samples if it has any."""
    chip.require_htp()
    report = CheckReport(source.name, chip.name, source.quantized)
    notes: list[str] = []
    risks = []
    if missing := _check_precision(source, chip):
        risks.append(missing)
        chip = require_chip(DEFAULT_CHIPSET)
        if not LOCAL.can_compile_for(chip):
            return replace(report, risks=(missing,), notes=("The nodes were not checked.",))
        notes.append(f"The nodes were checked for {chip.name}, which has this model's precision.")
    is_guess = not source.list_samples() and not all(t.is_fixed for t in source.spec.inputs)
    try:
        called = _specialize_as_called(source, notes)
        assessment = assess(called, CompileOptions(chip))
        rejected = _find_rejections(called, chip, notes)
    except (ArgumentError, CompileError) as error:
        kind = "open dimensions" if is_guess else "compilation"
        risks.append(Risk(kind, "error", source.name, str(error), _GIVE_SHAPES if is_guess else ""))
        return replace(report, risks=tuple(risks), notes=tuple(notes))

    # On a chip without fp16, its range is no concern.
    risks += [r for r in find_risks(called, assessment) if not missing or r.kind != "fp16 range"]
    if is_guess and rejected:
        notes.append(f"Nodes may be rejected only because of the assumed sizes. {_GIVE_SHAPES}")
    if any(repair.repair == "rescale-measured" for repair in assessment.applied):
        notes.append("'rescale-measured' only runs if `convert` is given these `samples` too.")
    if not source.list_samples() and not source.quantized:
        notes.append("No ranges were measured. Give `samples` to have every tensor checked.")
    return replace(
        report,
        rejected=tuple(rejected),
        risks=tuple(risks),
        repairs=tuple(assessment.applied),
        notes=tuple(notes),
    )
