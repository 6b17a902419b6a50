"""Translations of TFLite's elementwise operators and reductions."""

import functools
import math
import operator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qairt._frontends.tflite.calls import Call, Layout, Translation, translates
from qairt._graph.builder import Tensor
from qairt._graph.encodings import list_levels, measure_peak, span, widen
from qairt._graph.rounding import look_up, multiply, requantize, round_to

# Those that ONNX has under another name, with the same inputs.
_SAME = dict(
    pair.split(":")
    for pair in """
    ABS:Abs CEIL:Ceil COS:Cos ELU:Elu EQUAL:Equal EXP:Exp FLOOR:Floor GREATER:Greater
    GREATER_EQUAL:GreaterOrEqual HARD_SWISH:HardSwish LESS:Less LESS_EQUAL:LessOrEqual LOG:Log
    LOGICAL_AND:And LOGICAL_NOT:Not LOGICAL_OR:Or LOGISTIC:Sigmoid MAXIMUM:Max MINIMUM:Min NEG:Neg
    POW:Pow PRELU:PRelu RELU:Relu ROUND:Round SELECT_V2:Where SIGN:Sign SIN:Sin SQRT:Sqrt TANH:Tanh
    """.split()
)
_WITH_ACTIVATION = {"ADD": "Add", "DIV": "Div", "MUL": "Mul", "SUB": "Sub"}
_REDUCTIONS = {
    "MEAN": "Mean",
    "REDUCE_ALL": "Min",
    "REDUCE_ANY": "Max",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
    "SUM": "Sum",
}
_TINY_NORM = 1e-6


def _list_inputs(op: Call) -> list[Tensor]:
    return [op[index] for index in range(len(op.inputs))]


def _apply(op_type: str, op: Call) -> Tensor:
    return op(op_type, *_list_inputs(op))


def _apply_and_activate(op_type: str, op: Call) -> Tensor:
    return op.activate(_apply(op_type, op))


def _square(x: Tensor) -> Tensor:
    return x * x


def _floor_divide(op: Call) -> Tensor:
    a, b = op[0], op[1]
    return op("Floor", a / b) if a.is_float else (a - op("Mod", a, b)) / b


def _floor_mod(op: Call) -> Tensor:
    return op[0] - _floor_divide(op) * op[1] if op[0].is_float else op("Mod", op[0], op[1])


def _square_difference(op: Call) -> Tensor:
    a, b, result = op[0], op[1], op.outputs[0].encoding
    if not (a.encoding and b.encoding and result):
        return _square(a - b)
    # The steps are on 16 bits, which chips without floats have. A larger difference saturates.
    a, b = requantize(a, widen(a.encoding)), requantize(b, widen(b.encoding))
    peak = math.sqrt(measure_peak(result))
    difference = round_to(a - b, span(-peak, peak, np.dtype(np.uint16)))
    return round_to(_square(difference), widen(result))


def _invert_root(op: Call) -> Tensor:
    x, result = op[0], op.outputs[0].encoding
    if not (x.encoding and result):
        return op("Reciprocal", op("Sqrt", x))
    with np.errstate(divide="ignore"):
        return look_up(x, 1 / np.sqrt(list_levels(x.encoding).clip(0).astype(float)), result)


def _find_angle(op: Call) -> Tensor:
    """Take the arctangent of a ratio up to 1, which cannot overflow, and then find the octant."""
    y, x = op[0], op[1]
    larger = abs(x).at_least(abs(y))
    angle = op("Atan", abs(x).at_most(abs(y)) / op.where(larger > 0, larger, 1))
    angle = op.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = op.where(x < 0, math.pi - angle, angle)
    return op.where(y < 0, -angle, angle)


def _softmax(op_type: str, op: Call) -> Tensor:
    x, beta = op[0], float(getattr(op.options, "beta", 1))
    if (own := x.encoding) and beta > 0 and beta != 1:
        x = round_to(multiply(x, beta), replace(own, scale=own.scale * beta))
    else:
        x = x * beta
    return op(op_type, x, axis=op.map_axis(-1, x.rank))


def _normalize(op: Call) -> Tensor:
    x = op[0]
    axis = op.map_axis(-1, x.rank)
    if x.encoding:
        return op.activate(op("LpNormalization", x, axis=axis))
    return op.activate(x / x.reduce("L2", [axis]).at_least(_TINY_NORM))


def _reduce(kind: str, op: Call) -> Tensor:
    x, keeps = op[0], op.options and op.options.keepDims
    axes = {axis % x.rank for axis in op.read_list(1)}
    y = x.cast(np.int32) if x.dtype == bool else x
    y = y.reduce(kind, {op.map_axis(axis, x.rank) for axis in axes}).cast(x.dtype)
    if keeps:
        return y
    y = op.leave_channels_first(y)
    return y.reshape(*(size for axis, size in enumerate(y.shape) if axis not in axes))


def _rank(op_type: str, op: Call) -> Tensor:
    found = op(op_type, op[0], axis=op.read_list(1)[0] % op[0].rank, keepdims=0)
    return found.cast(op.outputs[0].dtype)


@translates("TOPK_V2")
def _top_k(op: Call) -> list[Tensor]:
    values, positions = op.add("TopK", [op[0], op.read_list(1)], {}, 2)
    return [values, positions.cast(op.outputs[1].dtype)]


@translates("CUMSUM")
def _cumulative_sum(op: Call) -> Tensor:
    fields = {name: int(getattr(op.options, name, 0)) for name in ("exclusive", "reverse")}
    return op("CumSum", op[0], op.constant(op.read_list(1)[0], np.int64), **fields)


@translates("SELECT")
def _select(op: Call) -> Tensor:
    """Choose elements or, by a condition of one axis, whole rows."""
    condition, chosen = op[0], op[1]
    rows = condition.reshape(*condition.shape, *[1] * (chosen.rank - condition.rank))
    return op("Where", rows, chosen, op[2])


@translates("CAST", Layout.EITHER)
def _cast(op: Call) -> Tensor:
    dtype = op.outputs[0].dtype
    return op[0] if op[0].dtype == dtype else op("Cast", op[0], to=ir.DataType.from_numpy(dtype))


_ELEMENTWISE: dict[str, Translation] = {
    **{name: functools.partial(_apply, own) for name, own in _SAME.items()},
    **{name: functools.partial(_apply_and_activate, own) for name, own in _WITH_ACTIVATION.items()},
    **{name: functools.partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    # Every result is rounded as its own tensor says.
    "DEQUANTIZE QUANTIZE": lambda op: op[0],
    "ADD_N": lambda op: functools.reduce(operator.add, _list_inputs(op)),
    "ATAN2": _find_angle,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _floor_mod,
    "GELU": lambda op: op.gelu(op[0], "tanh" if op.options and op.options.approximate else None),
    "L2_NORMALIZATION": _normalize,
    "LEAKY_RELU": lambda op: op("LeakyRelu", op[0], alpha=float(op.options.alpha)),
    "LOG_SOFTMAX": functools.partial(_softmax, "LogSoftmax"),
    "NOT_EQUAL": lambda op: ~op[0].equals(op[1]),
    "RELU6": lambda op: op[0].clip(0, 6),
    "RELU_0_TO_1": lambda op: op[0].clip(0, 1),
    "RELU_N1_TO_1": lambda op: op[0].clip(-1, 1),
    "RSQRT": _invert_root,
    "SOFTMAX": functools.partial(_softmax, "Softmax"),
    "SQUARE": lambda op: _square(op[0]),
    "SQUARED_DIFFERENCE": _square_difference,
    "ZEROS_LIKE": lambda op: op.constant(np.zeros(op[0].shape, op[0].dtype)),
}
for _names, _translation in _ELEMENTWISE.items():
    translates(_names, Layout.EITHER)(_translation)
translates("ARG_MAX")(functools.partial(_rank, "ArgMax"))
translates("ARG_MIN")(functools.partial(_rank, "ArgMin"))
