"""Pairs of nodes that are each right alone, and that the provider or the compiler fuses wrongly."""

import math

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.metrics import FP16_MAX
from qairt._core.tensors import Array
from qairt._graph.evaluation import find_peak
from qairt._graph.expressions import find_readers, look_ahead, look_behind, match_scalar
from qairt._graph.graphs import get_constant, get_inputs, get_op, get_producer, get_shape
from qairt._graph.inference import NoMatchError
from qairt._graph.rules import RuleSet, Site, Tensor

FUSIONS = RuleSet("prevent-fusions")

# Any of these may turn out to do nothing, and be dropped from between the pair.
_DROPPABLE = traits.MOVES | {"Cast", "Concat", "Pad"}
_FOLDED_INTO_WEIGHTS = {"Add", "BatchNormalization", "Div", "Mul", "Sub"}
_FUSED_ACTIVATIONS = traits.CLIPPING | {"LeakyRelu", "PRelu"}
# In fp16, Sigmoid and Tanh are constant beyond this.
_FLAT_FROM = 20
# A depthwise Conv with a wider kernel loses a factor that the compiler takes into it.
_WIDEST_SCALED = 8
# The peak under which most weights would lose digits, or in a Conv be taken for zero.
_SMALLEST_WEIGHT = 2.0**-8


def _split_constant(op: Site, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Give the variable and the constant of a float operator that has one of each."""
    variable, constant = (a, b) if get_constant(a.value) is None else (b, a)
    if not variable.is_float or op.quantized or get_constant(constant.value) is None:
        raise NoMatchError
    return variable, constant


@FUSIONS.rule(
    "Add",
    "written as Sub, so that it stays apart from the Mul after it",
    fault="the NPU adds only the first of its constants when a Mul then gives an output",
)
def _subtract_offsets(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    variable, offsets = _split_constant(op, a, b)
    if offsets.size == 1:
        return None
    results = (user.outputs[0] for user in find_readers(op.node.outputs[0], _DROPPABLE))
    scaled = [result for result in results if match_scalar(result, "Mul")]
    # A node on the CPU makes an output of any tensor. Only a bias is worth the risk: it is fused.
    if variable.op_type in ("Conv", "MatMul"):
        scaled = [v for each in scaled for v in look_ahead(each, _DROPPABLE) if v.is_graph_output()]
    return variable - -op.known(offsets) if scaled else None


@FUSIONS.rule(
    "Mul",
    "its factor is repeated along an axis, so that it stays apart from the Softmax after it",
    fault="the provider takes its factor into the next Softmax, which then fails to compile",
)
def _repeat_factor(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    (variable, constant), result = _split_constant(op, a, b), op.outputs[0]
    if constant.size > 1 or result.size == 1:
        return None
    factor = op.known(constant).item()
    readers = [n for n in find_readers(result.value, _DROPPABLE) if get_op(n) == "Softmax"]
    # The fusion holds for the last axis. Behind a MatMul, no change of layout moves that one.
    is_last = all(
        user.inputs[0] is result.value
        and user.attributes.get_int("axis", -1) in (-1, result.rank - 1)
        for user in readers
    )
    if not readers or (is_last and factor > 0 and variable.op_type == "MatMul"):
        return None
    axis = max(axis for axis, size in enumerate(result.shape) if size > 1)
    shape = (result.shape[axis], *[1] * (result.rank - axis - 1))
    return variable.reshape(*result.shape) * np.full(shape, factor)


@FUSIONS.rule(
    "Sigmoid Tanh", "clipped first: fused with the product before it, the NPU's curve is off by 3%"
)
def _clip_product(op: Site, x: Tensor) -> Tensor | None:
    if op.quantized or len(x.value.uses()) > 1:
        return None
    source = _trace_towards_product(x.value)[-1]
    return op.again(x.clip(-_FLAT_FROM, _FLAT_FROM)) if get_op(source) in traits.PRODUCTS else None


@FUSIONS.rule(
    "AveragePool Conv ConvTranspose GlobalAveragePool ReduceMean",
    "a Max keeps it apart from the border that is put around its input",
    fault="behind a Conv, the NPU takes a border of its input for padding, and gets that wrong",
)
def _fence_border(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    if op.quantized or not x.is_float:
        return None
    source = look_behind(x.value, traits.MOVES)
    # A Conv takes zeros rightly, in the amounts that its own repair leaves.
    is_padding = op.op_type == "Conv" and get_op(source) == "Pad" and not _has_filling(source)
    return op.again(_fence(x), *others) if _is_bordered(source) and not is_padding else None


@FUSIONS.rule(
    "AveragePool Conv ConvTranspose Pad",
    "a Max keeps it apart from the crop of its input",
    fault="the NPU reads a cropped result of a Conv at the wrong places",
)
def _fence_crop(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    if op.quantized or not x.is_float:
        return None
    source, first_axis = x.value, 2
    while not _is_cropped(source, first_axis):
        if get_op(source) not in traits.MOVES | _FUSED_ACTIVATIONS:
            return None
        if get_op(source) == "Transpose":
            first_axis = 1
        source = get_inputs(source)[0]
    return op.again(_fence(x), *others)


def _is_cropped(value: ir.Value, first_axis: int) -> bool:
    """Whether a tensor is cut along a side of the image, which is any axis from `first_axis`."""
    if node := get_producer(value, "ConvTranspose"):
        strides, pads = (node.attributes.get_ints(name, ()) for name in ("strides", "pads"))
        return any(pads) and max(strides, default=1) == 1
    if get_op(value) not in ("Slice", "Split"):
        return False
    before, after = get_shape(get_inputs(value)[0]) or (), get_shape(value) or ()
    return before[first_axis:] != after[first_axis:]


@FUSIONS.rule(
    "Pad",
    "a Max keeps it apart from the border before it",
    fault="the NPU may fill two borders in a row with one value",
)
def _fence_pad(op: Site, x: Tensor, *others: Tensor | None) -> Tensor | None:
    source = look_behind(x.value, traits.MOVES)
    if not x.is_float or op.quantized or not _is_bordered(source):
        return None
    is_mixed = _has_filling(source) or _has_filling(op.node.outputs[0])
    return op.again(_fence(x), *others) if is_mixed else None


@FUSIONS.rule(
    "Mul",
    "a Max keeps its factor out of the weights before it",
    fault="its factor is taken into the weights before it, and is lost or leaves fp16's range",
)
def _fence_factor(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    variable, factor = _split_constant(op, a, b)
    *steps, source = _trace_towards_product(op.node.outputs[0])
    gain = math.prod(find_peak(_find_constants(v)[0]) for v in steps if get_op(v) == "Mul")
    factors = get_inputs(source)[:2] if get_op(source) in traits.PRODUCTS else []
    weights = [contents for x in factors[::-1] if (contents := get_constant(x)) is not None]
    if not weights:
        return None
    shape = weights[0].shape
    is_lost = get_op(source) == "Conv" and shape[1] == 1 and max(shape[2:]) > _WIDEST_SCALED
    fits = _SMALLEST_WEIGHT <= gain * find_peak(weights[0]) <= FP16_MAX
    return op.again(_fence(variable), factor) if is_lost or not fits else None


@FUSIONS.rule(
    "Mul",
    "written as Where, since one factor is a cast condition",
    fault="the NPU is wrong when it broadcasts a factor over a cast condition",
)
def _select_factor(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    shape = op.outputs[0].shape
    for switch, factor in ((a, b), (b, a)):
        if switch.op_type == "Cast" and factor.is_float and 1 < factor.size < switch.size:
            (condition,) = switch.operands
            if condition.dtype == bool and not op.quantized:
                return op.where(condition, factor.expand(*shape), 0)
    return None


def _trace_towards_product(value: ir.Value) -> list[ir.Value]:
    """List a tensor and those behind it, over nodes that could be folded into a product."""
    chain = [value]
    while get_op(chain[-1]) in _DROPPABLE | _FOLDED_INTO_WEIGHTS:
        variables = [x for x in get_inputs(chain[-1]) if get_constant(x) is None]
        if len(variables) != 1 or len(variables[0].uses()) != 1:
            break
        chain += variables
    return chain


def _fence(x: Tensor) -> Tensor:
    """Give the same numbers, from a node that the compiler neither drops nor fuses."""
    return x.at_least(x)


def _find_constants(result: ir.Value) -> list[Array]:
    return [contents for x in get_inputs(result) if (contents := get_constant(x)) is not None]


def _is_bordered(value: ir.Value) -> bool:
    """Whether it comes from a Pad, or from a Concat that the compiler turns into one."""
    if get_op(value) != "Concat":
        return get_op(value) == "Pad"
    return any(each.size and each.min() == each.max() for each in _find_constants(value))


def _has_filling(padded: ir.Value) -> bool:
    return any(each.dtype.kind == "f" and each.any() for each in _find_constants(padded))
