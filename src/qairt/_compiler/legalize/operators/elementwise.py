"""Functions of one element. The formulas keep every intermediate within fp16's range."""

import math
from dataclasses import replace

import numpy as np

from qairt._core import operator_traits as traits
from qairt._graph.expressions import look_ahead
from qairt._graph.rounding import requantize, round_to
from qairt._graph.rules import RuleSet, Site, Tensor

ELEMENTWISE = RuleSet("rewrite-elementwise")

# Pi in two parts. The first has so few bits that its small multiples are exact in fp16.
_PI_HEAD = 3.125
_PI_TAIL = math.pi - _PI_HEAD
_SMALLEST_FP16 = 2.0**-24
# No fp16 number to a smaller power is below e^-88.
_SAFE_EXPONENT = 5


@ELEMENTWISE.rule("Erf", "approximated with Tanh, to within 0.00005")
def _erf(op: Site, x: Tensor) -> Tensor:
    # A least-squares fit of atanh(erf(x)), weighted by the slope of tanh.
    x = x.clip(-4, 4)
    square = x * x
    return op("Tanh", x * (1.12812332 + square * (0.10414433 + square * -0.00181542)))


@ELEMENTWISE.rule("Exp", "its input is bounded: the NPU's Exp gives huge numbers below -88")
def _exp(op: Site, x: Tensor) -> Tensor | None:
    return None if op.quantized else op.again(x.at_least(-64))


@ELEMENTWISE.rule(
    "Softplus", "computed from Exp and Log: the NPU's is off by 1%, and huge below -88"
)
def _softplus(op: Site, x: Tensor) -> Tensor | None:
    return None if op.quantized else op("Relu", x) + op("Log", 1 + op("Exp", -abs(x)))


@ELEMENTWISE.rule("Atan", "its input is bounded: the NPU's Atan gives huge numbers from 32768")
def _atan(op: Site, x: Tensor) -> Tensor | None:
    return None if op.quantized else op.again(x.clip(-32000, 32000))


@ELEMENTWISE.rule("Asin Acos", "computed from Atan")
def _asin(op: Site, x: Tensor) -> Tensor:
    angle = 2 * op("Atan", x / (1 + op("Sqrt", (1 - x) * (1 + x))))
    return angle if op.op_type == "Asin" else math.pi / 2 - angle


@ELEMENTWISE.rule("Sinh Cosh", "computed from Exp")
def _sinh(op: Site, x: Tensor) -> Tensor:
    cosh = 0.5 * op("Exp", x) + 0.5 * op("Exp", -x)
    # A difference of the two terms would cancel near zero.
    return cosh if op.op_type == "Cosh" else cosh * op("Tanh", x)


@ELEMENTWISE.rule("Asinh", "computed from Log")
def _asinh(op: Site, x: Tensor) -> Tensor:
    size = abs(x)
    large, small = size.at_least(1), size.at_most(1)
    inverse = 1 / large
    rest = op("Log", small + op("Sqrt", small * small + inverse * inverse))
    return op("Sign", x) * (op("Log", large) + rest)


@ELEMENTWISE.rule("Acosh", "computed from Log")
def _acosh(op: Site, x: Tensor) -> Tensor:
    near = x.at_most(1024)  # Beyond this the root below is 1.
    root = op("Sqrt", ((near - 1) / near) * ((near + 1) / near))
    return op("Log", x) + op("Log", 1 + root)


@ELEMENTWISE.rule("Atanh", "computed from Log")
def _atanh(op: Site, x: Tensor) -> Tensor:
    return 0.5 * (op("Log", 1 + x) - op("Log", 1 - x))


@ELEMENTWISE.rule(
    "Tan", "computed on a reduced angle", fault="the NPU's Tan is far off near its poles"
)
def _tan(op: Site, x: Tensor) -> Tensor:
    quarters = op("Round", x * (2 / math.pi))
    angle = x - quarters * (_PI_HEAD / 2) - quarters * (_PI_TAIL / 2)
    square = angle * angle
    # A Padé approximant, within 0.0003 up to an eighth of a turn.
    above, below = angle * (1 - square / 15), 1 - square * 0.4
    is_odd = op("Floor", quarters * 0.5) * 2 < quarters
    return op.where(is_odd, -below, above) / op.where(is_odd, above, below)


@ELEMENTWISE.rule(
    "Mod", "computed from a quotient", fault="the NPU's Mod is wrong for all but small numbers"
)
def _float_mod(op: Site, x: Tensor, divisor: Tensor) -> Tensor | None:
    if not x.is_float:
        return None
    if op.attribute("fmod", 0):
        return op("Sign", x) * _take_remainder(op, abs(x), abs(divisor))
    sign = op("Sign", divisor)
    return sign * _take_remainder(op, x * sign, abs(divisor))


def _take_remainder(op: Site, x: Tensor, positive_divisor: Tensor) -> Tensor:
    # The NPU's quotient may fall just short of a whole number, so Floor would be off by one.
    rest = x - op("Round", x / positive_divisor) * positive_divisor
    return op.where(rest < 0, rest + positive_divisor, rest)


@ELEMENTWISE.rule(
    "PRelu",
    "written as Relu and Mul, since its slope is not one for each channel",
    fault="after a Conv, the NPU applies a slope that varies across the image at the wrong places",
)
def _prelu(op: Site, x: Tensor, slope: Tensor) -> Tensor | None:
    if x.rank < 3 or not x.is_float or slope.size == slope.with_rank(x.rank).shape[1]:
        return None
    return spell_out_prelu(op, x, slope)


def spell_out_prelu(op: Site, x: Tensor, slope: Tensor) -> Tensor:
    return op("Relu", x) + x.at_most(0) * slope


@ELEMENTWISE.rule(
    "HardSigmoid",
    "written as Clip",
    fault="the NPU's HardSigmoid is wrong on many results that derive from a Conv",
)
def _hard_sigmoid(op: Site, x: Tensor) -> Tensor | None:
    if op.quantized:
        return None
    alpha, beta = float(op.attribute("alpha", 0.2)), float(op.attribute("beta", 0.5))
    return (x * alpha + beta).clip(0, 1)


@ELEMENTWISE.rule("Softsign", "written as a quotient")
def _softsign(op: Site, x: Tensor) -> Tensor:
    near = x.clip(-8192, 8192)  # The NPU's Div gives 0 for divisors from 16384.
    return near / (1 + abs(near))


@ELEMENTWISE.rule("Shrink", "written as Where")
def _shrink(op: Site, x: Tensor) -> Tensor | None:
    if not x.is_float:
        return None
    threshold, bias = op.attribute("lambd", 0.5), op.attribute("bias", 0.0)
    return op.where(x > threshold, x - bias, op.where(x < -threshold, x + bias, 0))


@ELEMENTWISE.rule("Pow", "the exponent is cast to the type of the base")
def _cast_exponent(op: Site, base: Tensor, exponent: Tensor) -> Tensor | None:
    if base.is_float and exponent.dtype != base.dtype:
        return op.again(base, exponent.cast(base.dtype))
    return None


@ELEMENTWISE.rule(
    "Pow", "multiplied out or guarded: the NPU's Pow is wrong for -0 and for tiny results"
)
def _pow(op: Site, base: Tensor, exponent: Tensor) -> Tensor | None:
    if not base.is_float or exponent.dtype != base.dtype or op.quantized:
        return None
    if exponent.size == 1 and (known := exponent.constant) is not None:
        power, base = float(known.item()), base.with_rank(max(base.rank, exponent.rank))
        if abs(power) == 0.5:
            return op("Sqrt", base) if power > 0 else 1 / op("Sqrt", base)
        if power.is_integer() and power > 0:
            return raise_to(base, int(power))
        if not power.is_integer() and abs(power) < _SAFE_EXPONENT:
            return op.again(abs(base), exponent)
    size = abs(base)
    vanishes = exponent * op("Log", size.at_least(_SMALLEST_FP16)) < -32
    result = op.where(vanishes, 0, op.again(op.where(size > 0, base, 0), exponent))
    return op.where(exponent.equals(0), 1, result)


def raise_to(x: Tensor, power: int) -> Tensor:
    if power == 1:
        return x
    even = raise_to(x * x, power // 2)
    return even * x if power % 2 else even


@ELEMENTWISE.rule("Clip", "written as Max and Min, since its bounds are not constants")
def _clip(op: Site, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor | None:
    if all(bound is None or bound.constant is not None for bound in (low, high)):
        return None
    x = x.at_least(low) if low else x
    return x.at_most(high) if high else x


@ELEMENTWISE.rule("Max Min Sum Mean", "removed, since it has one input")
def _drop_single(op: Site, x: Tensor, *others: Tensor) -> Tensor | None:
    return None if others else x


@ELEMENTWISE.rule("Dropout", "removed, since it does nothing in inference")
def _dropout(
    op: Site, x: Tensor, ratio: Tensor | None, training: Tensor | None
) -> list[Tensor | None] | None:
    if training and op.known(training).item() and (ratio is None or op.known(ratio).item()):
        return None
    return [x, op.constant(np.ones(x.shape, bool)) if op.wants(1) else None]


@ELEMENTWISE.rule("LeakyRelu", "computed on unsigned integers")
def _leak_unsigned(op: Site, x: Tensor) -> Tensor | None:
    encodings = op.require_encodings(8)
    if encodings[0].dtype != np.int8:
        return None
    own, result = (replace(e, offset=e.offset - 128, dtype=np.dtype(np.uint8)) for e in encodings)
    return round_to(op.again(requantize(x, own)), result)


@ELEMENTWISE.rule("Sigmoid", "computed from Exp, since the NPU's own gives 0 for under 0.0005")
def _lone_probability(op: Site, x: Tensor) -> Tensor | None:
    # Among many probabilities, the faint ones do not matter.
    results = look_ahead(op.node.outputs[0], traits.REARRANGING)
    is_lone = x.size == 1 and any(value.is_graph_output() for value in results)
    if not is_lone or op.awaits_quantizing or x.op_type == "DequantizeLinear":
        return None
    return op("Exp", x.at_most(0)) * op("Sigmoid", abs(x))
