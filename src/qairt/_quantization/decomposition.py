"""Decomposes, before calibration, the operators that have no integer kernel.

Each step then gets an encoding of its own. Decomposed only when it is compiled, such an operator
would compute in floats between its quantizers, which some chips cannot.
"""

import collections
import functools
import math
import operator
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.operators.control_flow import CONTROL_FLOW
from qairt._compiler.legalize.operators.convolution import CONVOLUTION
from qairt._compiler.legalize.operators.fourier import FOURIER
from qairt._compiler.legalize.operators.recurrent import RECURRENT
from qairt._compiler.legalize.operators.sampling import SAMPLING
from qairt._compiler.legalize.quantized.functions import TABULATED
from qairt._compiler.legalize.registry import INTO_STEPS, run_until_settled
from qairt._core import operator_traits as traits
from qairt._core.node_tracing import list_stems
from qairt._formats.encodings import GivenEncodings
from qairt._graph.graphs import get_name, get_op, is_float32
from qairt._graph.layers import normalize_groups
from qairt._graph.passes import PassContext, run_passes
from qairt._graph.rules import RuleSet, Site, Tensor
from qairt._graph.site import TO_BE_QUANTIZED
from qairt._graph.weights import find_output_axis
from qairt._quantization.layers import Layer
from qairt._quantization.ranges import encode_weight
from qairt._quantization.recipe import Recipe

# The NPU has these operators, but in these forms only for floats.
_FLOAT_FORMS = RuleSet("decompose-for-integers")
_FINE_WEIGHTS = RuleSet("split-weights")
# On a constant: its two terms, which all the steps of a recurrence share.
_TERMS = "qairt.terms"

_KEPT_WHOLE = TABULATED | {
    # Compiling keeps these on integers, and rewrites some for the faults of their kernels.
    *("GatherElements", "GatherND", "Gemm", "MaxPool", "PRelu", "TopK"),
    *("ScatterElements", "ScatterND"),
    # The branch that is not taken may hold infinity, which has no range.
    "If",
}


def decompose(
    model: ir.Model, context: PassContext, given: GivenEncodings, recipe: Recipe
) -> dict[str, str]:
    """Decompose the nodes that have fixed shapes. Returns what became of each, by its name."""

    def is_chosen(node: ir.Node) -> bool:
        if get_op(node) in _KEPT_WHOLE or _needs_floats(node):
            return False
        tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
        # The steps would lose a file's encoding of a weight, or its wish for floats.
        if any(v.name in given and (v.is_initializer() or not given[v.name]) for v in tensors):
            return False
        return any(map(is_float32, tensors))

    passes = [rules.restrict(is_chosen) for rules in (*INTO_STEPS, _FLOAT_FORMS)]
    passes.append(CONVOLUTION.restrict(lambda node: get_op(node) != "Conv" and is_chosen(node)))
    names, earlier = set(map(get_name, model.graph)), len(context.applied)
    model.meta[TO_BE_QUANTIZED] = True
    run_until_settled(model, passes, context)
    if recipe.precision == "w8a16":
        run_passes(model, [_FINE_WEIGHTS], context)
    del model.meta[TO_BE_QUANTIZED]
    return {each.node: each.description for each in context.applied[earlier:] if each.node in names}


def _needs_floats(node: ir.Node) -> bool:
    if get_op(node) == "GridSample":  # A point halfway between two pixels would take either.
        return node.attributes.get_string("mode") == "nearest"
    # Sixteen bits hold no higher power of the smaller values.
    return get_op(node).endswith("LpPool") and node.attributes.get_int("p", 2) > 2


def list_steps(layers: Iterable[Layer], decomposed: Collection[str]) -> list[Layer]:
    """List the layers that are one of several for a decomposed node."""
    steps = collections.defaultdict(list)
    for layer in layers:
        stems = (stem for stem in list_stems(layer.name) if layer.name.startswith(f"{stem}/"))
        if owner := next((stem for stem in stems if stem in decomposed), None):
            steps[owner].append(layer)
    return [layer for own in steps.values() if len(own) > 1 for layer in own]


@_FLOAT_FORMS.rule("Mean Sum", "written as Add")
def _add_in_pairs(op: Site, *terms: Tensor) -> Tensor:
    total: Tensor = functools.reduce(operator.add, terms)
    return total / len(terms) if op.op_type == "Mean" else total


@_FLOAT_FORMS.rule("GroupNormalization", "written with InstanceNormalization")
def _group_norm(op: Site, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normalize_groups(op, x, op.attribute("num_groups"), scale, bias)


@_FLOAT_FORMS.rule("LRN", "computed from sums of squares")
def _local_response_norm(op: Site, x: Tensor) -> Tensor:
    size, channels = op.attribute("size"), x.shape[1]
    squares = (x * x).around(1).pad([(size - 1) // 2, 0], [size // 2, 0])
    total = functools.reduce(operator.add, (squares.slice(1, i, i + channels) for i in range(size)))
    base = total * (op.attribute("alpha", 1e-4) / size) + op.attribute("bias", 1.0)
    return x * op("Pow", base, x.like(-op.attribute("beta", 0.75))).reshape(*x.shape)


@_FLOAT_FORMS.rule(" ".join(traits.NORMS), "its computed weights are applied after it")
def _apply_weights_afterwards(
    op: Site, x: Tensor, scale: Tensor, bias: Tensor | None
) -> Tensor | None:
    if len(op.outputs) > 1 or all(t is None or t.constant is not None for t in (scale, bias)):
        return None
    ones, zeros = (x.like(np.full(scale.shape, number)) for number in (1, 0))
    normal = op.again(x, ones, bias and zeros)
    if op.op_type == "InstanceNormalization":
        scale, bias = _align_channels(scale, x), bias and _align_channels(bias, x)
    return normal * scale + (bias or 0)


@_FLOAT_FORMS.rule("Conv ConvTranspose", "its bias is added after it, since an operand is computed")
def _add_bias_afterwards(
    op: Site, x: Tensor, weights: Tensor, bias: Tensor | None
) -> Tensor | None:
    if bias is None or bias.constant is not None:
        return None
    return op.again(x, weights) + _align_channels(bias, x)


def _align_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.rank - 2))


@_FLOAT_FORMS.rule("MatMul", "written with Mul, which keeps 16 bits of both operands")
def _multiply_elementwise(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    # The errors of an 8-bit operand would add up over the steps of a loop.
    if not op.was_added_by(CONTROL_FLOW.name) or b.constant is not None or min(a.rank, b.rank) < 2:
        return None
    if math.prod((*a.shape[-2:], b.shape[-1])) > max(math.prod(t.shape[-2:]) for t in (a, b)):
        return a * b if a.shape[-1] == 1 else None
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).reduce("Sum", [-2]).reshape(*op.outputs[0].shape)


@_FINE_WEIGHTS.rule("Conv Gemm MatMul", "its weights are split into two terms of 8 bits")
def _split_weights(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor | None:
    # Errors add up over a recurrence, bury the faint bins of a spectrum, and shift a grid.
    is_delicate = any(op.was_added_by(rules.name) for rules in (RECURRENT, FOURIER, SAMPLING))
    if not is_delicate or (values := weights.constant) is None:
        return None
    if _TERMS not in weights.value.meta:
        axis = 1 if op.op_type == "MatMul" else find_output_axis(op.node)
        coarse = encode_weight(values, 8, axis).round_values(values, axis)
        weights.value.meta[_TERMS] = [
            weights.like(term).value for term in (coarse, values - coarse)
        ]
    first, second = (Tensor(op, value) for value in weights.value.meta[_TERMS])
    return op.again(x, first, bias) + op.again(x, second)
