"""The stages of legalization: every pass that prepares a graph for the NPU, in order."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qairt._compiler.dialects.normalization import DIALECTS, RULE_SETS
from qairt._compiler.dialects.opset import upgrade_for_rules
from qairt._compiler.legalize.functions import STANDARD_FUNCTIONS, inline_local_functions
from qairt._compiler.legalize.input_limits import limit_inputs
from qairt._compiler.legalize.integer_weights import keep_integer_weights
from qairt._compiler.legalize.narrow_types import NARROW_TYPES, cast_at_boundary
from qairt._compiler.legalize.numeric.activations import fuse_gelus, fuse_softmaxes
from qairt._compiler.legalize.numeric.masks import clamp_masks
from qairt._compiler.legalize.numeric.norms import fuse_norms
from qairt._compiler.legalize.numeric.ranges import rescale_measured
from qairt._compiler.legalize.numeric.scaling import SCALE_ROOTS, SCALE_SUMS, SPLIT_FACTORS
from qairt._compiler.legalize.operators.angles import ANGLES
from qairt._compiler.legalize.operators.attention import ATTENTION
from qairt._compiler.legalize.operators.control_flow import CONTROL_FLOW
from qairt._compiler.legalize.operators.convolution import CONVOLUTION
from qairt._compiler.legalize.operators.elementwise import ELEMENTWISE
from qairt._compiler.legalize.operators.fourier import FOURIER
from qairt._compiler.legalize.operators.fusions import FUSIONS
from qairt._compiler.legalize.operators.indexing import INDEXING, require_indices_in_range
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
from qairt._compiler.legalize.quantized.arithmetic import ARITHMETIC
from qairt._compiler.legalize.quantized.blocks import join_blocks
from qairt._compiler.legalize.quantized.functions import FUNCTIONS
from qairt._compiler.legalize.quantized.indices import INDICES
from qairt._compiler.legalize.quantized.layers import LAYERS
from qairt._compiler.legalize.quantized.movement import MOVEMENT
from qairt._compiler.legalize.quantized.ranges import RANGES
from qairt._compiler.legalize.quantized.signs import unsign_activations
from qairt._compiler.legalize.rank import RANK, merge_reshaped
from qairt._compiler.legalize.reasons import refuse_faults
from qairt._compiler.legalize.shared_constants import separate_constants
from qairt._core import operator_traits as traits
from qairt._core.errors import ArgumentError, suggest
from qairt._graph.graphs import get_op, get_shape, has_open_result, infer_shapes
from qairt._graph.passes import Pass, PassContext, run_passes
from qairt._graph.simplify import simplify
from qairt._graph.site import CHIP

# These see each node with its quantizers, before others compute it in floats.
_ON_INTEGERS = (FUNCTIONS, RANGES, LAYERS, ARITHMETIC, INDICES, MOVEMENT)
_DECOMPOSITIONS = (
    *_ON_INTEGERS,
    STANDARD_FUNCTIONS,
    CONTROL_FLOW,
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
# Compiling keeps a quantized node of these on integers, or they are for fp16 alone.
_ONLY_WHEN_COMPILING = (*_ON_INTEGERS, CONVOLUTION, LOGARITHMS, ANGLES, LAYOUT)
INTO_STEPS = [rules for rules in _DECOMPOSITIONS if rules not in _ONLY_WHEN_COMPILING]
"""The decompositions that also come before calibration."""
# These come last: they hide the patterns, and change the types, that the others look at.
_KERNEL_LIMITS = (INTEGERS, NARROW_TYPES, RANK, FUSIONS)


class Stage(NamedTuple):
    """Passes that run in order: once, or in rounds until none of them modifies the graph."""

    passes: Sequence[Pass]
    repeats: bool = False


STAGES = {
    "inline": Stage([inline_local_functions], repeats=True),
    "upgrade": Stage(
        [upgrade_for_rules, join_blocks, unsign_activations, require_indices_in_range, limit_inputs]
    ),
    # Fusions come first, while an Erf is still an Erf.
    "fuse": Stage([fuse_gelus, fuse_norms, fuse_softmaxes]),
    "decompose": Stage([*_DECOMPOSITIONS, *DIALECTS], repeats=True),
    # Decompositions spell out norms and masks of their own. Measuring sees what is left, and
    # leaves no factor to split.
    "rescale": Stage(
        [fuse_norms, clamp_masks, SCALE_ROOTS, SCALE_SUMS, rescale_measured, SPLIT_FACTORS]
    ),
    "limit": Stage([limit_inputs, keep_integer_weights]),
    "fit kernels": Stage([*_DECOMPOSITIONS, *_KERNEL_LIMITS], repeats=True),
    "finish": Stage([cast_at_boundary, merge_reshaped, separate_constants]),
}

# Folding constants may let rules apply that could not. Few rounds are needed.
_MAX_ROUNDS = 32
_UNFOLDABLE = "qairt.unfoldable"


def list_repair_names() -> tuple[str, ...]:
    passes = (step for stage in STAGES.values() for step in stage.passes)
    return tuple(dict.fromkeys(step.name for step in passes if step.is_repair))


def repair(model: ir.Model, context: PassContext, names: Collection[str] | None) -> None:
    """Apply the named repairs (None: all), then refuse what the NPU would still get wrong."""
    known = list_repair_names()
    if (unknown := next((name for name in names or () if name not in known), None)) is not None:
        raise ArgumentError(f"There is no repair named {unknown!r}. {suggest(unknown, known)}")
    model.meta[CHIP] = context.chip
    # Conversion has folded all that it could, so these are too large or have no evaluator.
    for node in filter(_reads_only_constants, model.graph):
        node.meta[_UNFOLDABLE] = True
    for passes, repeats in STAGES.values():
        chosen = [p for p in passes if names is None or p.name in names or not p.is_repair]
        if repeats:
            run_until_settled(model, chosen, context)
        else:
            run_passes(model, chosen, context)
    values = (value for node in model.graph for value in node.outputs)
    if any(value.type is None or get_shape(value) is None for value in values):
        infer_shapes(model)
    refuse_faults(model, context, RULE_SETS + _DECOMPOSITIONS + _KERNEL_LIMITS)


def fit_kernels_again(model: ir.Model, context: PassContext) -> None:
    """Repair a repaired graph that has been rewritten since."""
    run_until_settled(model, STAGES["fit kernels"].passes, context)
    run_passes(model, STAGES["finish"].passes, context)


def run_until_settled(model: ir.Model, passes: Sequence[Pass], context: PassContext) -> None:
    for _ in range(_MAX_ROUNDS):
        is_settled = True
        for step in passes:
            if run_passes(model, [step], context):
                is_settled = False
                if any(map(_can_fold, model.graph)):
                    simplify(model)
        if is_settled:
            return


def _reads_only_constants(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs)


def _can_fold(node: ir.Node) -> bool:
    if get_op(node) in traits.QUANTIZERS:
        return False
    return (
        get_op(node) in traits.SHAPE_READERS | {"CastLike"}
        or (_reads_only_constants(node) and _UNFOLDABLE not in node.meta)
        or has_open_result(node)
    )
