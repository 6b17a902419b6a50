"""The repairs, in the order in which they run."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from qairt._compiler.graphs import fixed_shape_of, infer_shapes, operator_of, tidy
from qairt._compiler.passes.pipeline import Pass, PassContext, run_passes
from qairt._compiler.passes.simplify import simplify
from qairt._compiler.repairs import numeric
from qairt._compiler.repairs.control_flow import CONTROL_FLOW
from qairt._compiler.repairs.functions import LOCAL_FUNCTIONS, STANDARD_FUNCTIONS
from qairt._compiler.repairs.input_limits import LIMIT_INPUTS
from qairt._compiler.repairs.narrow_types import CAST_AT_BOUNDARY, NARROW_TYPES
from qairt._compiler.repairs.operators.angles import ANGLES
from qairt._compiler.repairs.operators.attention import ATTENTION
from qairt._compiler.repairs.operators.convolution import CONVOLUTION
from qairt._compiler.repairs.operators.elementwise import ELEMENTWISE
from qairt._compiler.repairs.operators.fourier import FOURIER
from qairt._compiler.repairs.operators.fused import FUSED
from qairt._compiler.repairs.operators.fusions import FUSIONS
from qairt._compiler.repairs.operators.indexing import INDEXING
from qairt._compiler.repairs.operators.integers import INTEGERS
from qairt._compiler.repairs.operators.layout import LAYOUT
from qairt._compiler.repairs.operators.linear import LINEAR
from qairt._compiler.repairs.operators.logarithms import LOGARITHMS
from qairt._compiler.repairs.operators.normalization import NORMALIZATION
from qairt._compiler.repairs.operators.pooling import POOLING
from qairt._compiler.repairs.operators.quantized import QUANTIZED
from qairt._compiler.repairs.operators.recurrent import RECURRENT
from qairt._compiler.repairs.operators.reductions import REDUCTIONS
from qairt._compiler.repairs.operators.resize import RESIZE
from qairt._compiler.repairs.operators.sampling import SAMPLING
from qairt._compiler.repairs.opset import UPGRADE_OPSET
from qairt._compiler.repairs.rank import MERGE_CARRIERS, RANK
from qairt._compiler.repairs.refusals import refuse_faults
from qairt._compiler.repairs.shared_constants import separate_shared_constants
from qairt._errors import ArgumentError, suggest

_DECOMPOSITIONS = (
    # These see each node with its quantizers, before others compute it in floats.
    *QUANTIZED,
    STANDARD_FUNCTIONS,
    CONTROL_FLOW,
    FUSED,
    ATTENTION,
    RECURRENT,
    FOURIER,
    LINEAR,
    NORMALIZATION,
    SAMPLING,
    RESIZE,
    POOLING,
    CONVOLUTION,
    LOGARITHMS,
    ANGLES,
    REDUCTIONS,
    ELEMENTWISE,
    INDEXING,
    LAYOUT,
)
# These come last: they hide the patterns, and change the types, that the others look at.
_FITTINGS = (INTEGERS, NARROW_TYPES, RANK, FUSIONS)
# A round ends with constants folded, which may let rules apply that could not. Few are needed.
_MOST_ROUNDS = 32
_UNFOLDABLE = "qairt.unfoldable"


def repair_names() -> tuple[str, ...]:
    stages = (numeric.BEFORE_DECOMPOSITION, _DECOMPOSITIONS, numeric.AFTER_DECOMPOSITION, _FITTINGS)
    return tuple(dict.fromkeys(step.name for stage in stages for step in stage))


def repair(model: ir.Model, context: PassContext, names: Collection[str] | None) -> None:
    """Apply the named repairs (None: all), then refuse what the NPU would still get wrong."""
    known = repair_names()
    for name in names or ():
        if name not in known:
            raise ArgumentError(f"There is no repair named {name!r}. {suggest(name, known)}")

    def chosen(steps: Iterable[Pass]) -> list[Pass]:
        return [step for step in steps if names is None or step.name in names]

    decompositions = chosen(rules.as_pass() for rules in _DECOMPOSITIONS)
    fittings = chosen(rules.as_pass() for rules in _FITTINGS)
    # Conversion has folded all that it could, so these are too large or have no evaluator.
    for node in filter(_reads_only_constants, model.graph):
        node.meta[_UNFOLDABLE] = True
    _until_settled(model, chosen([LOCAL_FUNCTIONS]), context)
    run_passes(model, [UPGRADE_OPSET, LIMIT_INPUTS, *chosen(numeric.BEFORE_DECOMPOSITION)], context)
    _until_settled(model, decompositions, context)
    run_passes(model, [*chosen(numeric.AFTER_DECOMPOSITION), _TIDY, LIMIT_INPUTS], context)
    _until_settled(model, decompositions + fittings, context)
    run_passes(model, [*chosen([CAST_AT_BOUNDARY]), _TIDY, *chosen([MERGE_CARRIERS])], context)
    tidy(model)
    separate_shared_constants(model)
    if not all(_is_described(value) for node in model.graph for value in node.outputs):
        infer_shapes(model)
    refuse_faults(model, context, _DECOMPOSITIONS + _FITTINGS)


def _until_settled(model: ir.Model, steps: Sequence[Pass], context: PassContext) -> None:
    for _ in range(_MOST_ROUNDS):
        applied = len(context.applied)
        for step in steps:
            before = len(context.applied)
            run_passes(model, [step], context)
            if len(context.applied) > before:
                common.RemoveUnusedNodesPass()(model)
                if any(map(_can_fold, model.graph)):
                    simplify(model)
        if len(context.applied) == applied:
            return


def _reads_only_constants(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs)


def _can_fold(node: ir.Node) -> bool:
    if operator_of(node) in ("QuantizeLinear", "DequantizeLinear"):
        return False
    return (
        operator_of(node) in ("CastLike", "Shape", "Size")
        or (_reads_only_constants(node) and _UNFOLDABLE not in node.meta)
        or any(value.uses() and fixed_shape_of(value) is None for value in node.outputs)
    )


def _is_described(value: ir.Value) -> bool:
    return value.type is not None and fixed_shape_of(value) is not None


def _tidy_if_repaired(model: ir.Model, context: PassContext) -> None:
    if context.applied:
        tidy(model)


_TIDY = Pass("tidy", _tidy_if_repaired)
