"""The repairs, in the order in which they run."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from qairt._compiler.legalize import numeric
from qairt._compiler.legalize.functions import LOCAL_FUNCTIONS, STANDARD_FUNCTIONS
from qairt._compiler.legalize.input_limits import LIMIT_INPUTS
from qairt._compiler.legalize.narrow_types import CAST_AT_BOUNDARY, NARROW_TYPES
from qairt._compiler.legalize.operators.angles import ANGLES
from qairt._compiler.legalize.operators.attention import ATTENTION
from qairt._compiler.legalize.operators.control_flow import CONTROL_FLOW
from qairt._compiler.legalize.operators.convolution import CONVOLUTION
from qairt._compiler.legalize.operators.elementwise import ELEMENTWISE
from qairt._compiler.legalize.operators.fourier import FOURIER
from qairt._compiler.legalize.operators.fused import FUSED
from qairt._compiler.legalize.operators.fusions import FUSIONS
from qairt._compiler.legalize.operators.indexing import INDEXING
from qairt._compiler.legalize.operators.integers import INTEGERS
from qairt._compiler.legalize.operators.layout import LAYOUT
from qairt._compiler.legalize.operators.linear import LINEAR
from qairt._compiler.legalize.operators.logarithms import LOGARITHMS
from qairt._compiler.legalize.operators.normalization import NORMALIZATION
from qairt._compiler.legalize.operators.pooling import POOLING
from qairt._compiler.legalize.operators.recurrent import RECURRENT
from qairt._compiler.legalize.operators.reductions import REDUCTIONS
from qairt._compiler.legalize.operators.resize import RESIZE
from qairt._compiler.legalize.operators.sampling import SAMPLING
from qairt._compiler.legalize.opset import UPGRADE_OPSET
from qairt._compiler.legalize.quantized import QUANTIZED
from qairt._compiler.legalize.rank import MERGE_CARRIERS, RANK
from qairt._compiler.legalize.refusals import refuse_faults
from qairt._compiler.legalize.shared_constants import separate_shared_constants
from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError, suggest
from qairt._graph.graphs import fixed_shape_of, infer_shapes, operator_of, tidy
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._graph.simplify import simplify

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
    if operator_of(node) in traits.QUANTIZERS:
        return False
    return (
        operator_of(node) in traits.SHAPE_READERS | {"CastLike"}
        or (_reads_only_constants(node) and _UNFOLDABLE not in node.meta)
        or any(value.uses() and fixed_shape_of(value) is None for value in node.outputs)
    )


def _is_described(value: ir.Value) -> bool:
    return value.type is not None and fixed_shape_of(value) is not None


def _tidy_if_repaired(model: ir.Model, context: PassContext) -> None:
    if context.applied:
        tidy(model)


_TIDY = Pass("tidy", _tidy_if_repaired)
