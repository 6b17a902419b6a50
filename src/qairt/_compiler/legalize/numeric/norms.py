"""Fuses normalizations that are spelt out in small operators.

The NPU's own LayerNorm and RMSNorm accumulate in a wider type, so they are right for any fp16
input, while the squares of the spelt-out form overflow from 256 on.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.numeric import moments
from qairt._compiler.legalize.numeric.moments import Moment
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.builder import Tensor
from qairt._graph.expressions import (
    Reduction,
    get_only_user,
    match_constant,
    match_floor,
    match_scalar,
)
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_op
from qairt._graph.layers import normalize
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.site import Site, find_site

_HIGHEST_RANK = 4
# Keeps a row of zeros at zero where the source has no epsilon that float32 can hold.
_SMALLEST_EPSILON = 1e-30


class _Divisor(NamedTuple):
    """A value that holds `weight * sqrt(moment) ** power`, once `statistic` has been broadcast."""

    value: ir.Value
    statistic: ir.Value
    moment: Moment
    power: int
    weight: Array


def _follow_divisor(divisor: _Divisor, result: ir.Value) -> _Divisor | None:
    """Follow a root through one node on its way to the data."""
    value, statistic, moment, power, weight = divisor
    op_type, inputs = get_op(result), get_inputs(result)
    is_bare = value is statistic
    step = divisor._replace(value=result, statistic=result if is_bare else statistic)
    if op_type in traits.RESHAPES and is_bare:
        return step
    if op_type == "Expand" and result.shape == moment.over.data.shape:
        return divisor._replace(value=result)
    if op_type == "Reciprocal":
        return step._replace(power=-power, weight=1 / weight)
    if (guard := match_scalar(result, "Add") or match_floor(result)) and is_bare and power == 1:
        added = (guard[1] / weight.item()) ** 2
        if added <= moments.NEGLIGIBLE_SQUARE:
            epsilon = moment.epsilon + added / moment.gain
            return step._replace(moment=moment._replace(epsilon=epsilon))
    if op_type not in ("Mul", "Div"):
        return None
    factor = get_constant(inputs[inputs[0] is value])
    if factor is None or not factor.all():
        return None
    if factor.size > 1:
        step = divisor._replace(value=result)
    if op_type == "Mul":
        return step._replace(weight=weight * factor)
    if inputs[0] is value:
        return step._replace(weight=weight / factor)
    return step._replace(power=-power, weight=factor / weight)


def _match_numerator(numerator: ir.Value, moment: Moment) -> Array | None:
    """Find the constant by which `numerator` is a multiple of the data whose moment was taken."""
    for value, weight in filter(None, [(numerator, np.ones(())), match_constant(numerator, "Mul")]):
        is_centred_data = moment.centred and moments.match_centring(value) == moment.over
        if is_centred_data or (not moment.centred and value is moment.over.data):
            return weight
    return None


def _find_normalized(divisor: _Divisor) -> Iterator[tuple[ir.Value, Moment, Array]]:
    """Find the values that hold the data divided by its moment, each with the weight it carries."""
    value, statistic, moment, power, weight = divisor
    for node in value.consumers():
        result, inputs = node.outputs[0], get_inputs(node)
        if step := _follow_divisor(divisor, result):
            yield from _find_normalized(step)
        elif get_op(result) == ("Div" if power == 1 else "Mul") and inputs[-1] is not inputs[0]:
            numerator = inputs[0] if power == 1 else inputs[inputs[0] is value]
            gain = _match_numerator(numerator, moment)
            fits = moment.over.lines_up(statistic) and result.shape == moment.over.data.shape
            if gain is not None and fits:
                yield result, moment, gain * weight**-power / math.sqrt(moment.gain)


def _to_vector(constant: Array, over: Reduction) -> Array | None:
    """Flatten a constant over the normalized elements, if it varies along no other axis."""
    shape = [size or 1 if axis in over.axes else 1 for axis, size in enumerate(over.sizes)]
    try:
        return np.broadcast_to(constant, shape).reshape(-1)
    except ValueError:
        return None


def _absorb_next(result: ir.Value, op_type: str, over: Reduction) -> tuple[ir.Value, Array] | None:
    """Find the output and the vector of a Mul or Add after `result` that the norm can do."""
    user = get_only_user(result)
    found = user and match_constant(user.outputs[0], op_type)
    vector = _to_vector(found[1], over) if found else None
    return None if user is None or vector is None else (user.outputs[0], vector)


def _needs_rows(over: Reduction) -> bool:
    return len(over.axes) > 1 or len(over.sizes) > _HIGHEST_RANK


def _write_norm(op: Site, moment: Moment, scale: Array, bias: Array) -> Tensor:
    """Write the fused norm. The NPU takes the last axis only, so others move there and back."""
    over, epsilon = moment.over, max(moment.epsilon, _SMALLEST_EPSILON)
    order = [*(axis for axis in range(len(over.sizes)) if axis not in over.axes), *over.axes]
    x = Tensor(op, over.data).permute(order)
    rows = x.reshape(-1, scale.size) if _needs_rows(over) else x
    y = normalize(rows, x.like(scale), x.like(bias), epsilon, moment.centred)
    return (y if rows is x else y.reshape(*x.shape)).permute(np.argsort(order).tolist())


def _fuse(model: ir.Model, result: ir.Value, moment: Moment, weight: Array) -> None:
    over, bias = moment.over, np.zeros(moment.over.length)
    scale = _to_vector(weight, over)
    if scale is not None:
        while multiplied := _absorb_next(result, "Mul", over):
            result, scale = multiplied[0], scale * multiplied[1]
        if moment.centred and (shifted := _absorb_next(result, "Add", over)):
            result, bias = shifted
    op = find_site(model, result)
    fused = _write_norm(op, moment, np.ones(over.length) if scale is None else scale, bias)
    op.replace([fused * weight if scale is None else fused])


@make_pass("fuse-norms")
def fuse_norms(model: ir.Model, context: PassContext) -> None:
    for node in find_nodes(model, *moments.ROOTS):
        root = node.outputs[0]
        moment, power = moments.match_root(root), moments.get_root_power(root)
        if not moment or not power or (_needs_rows(moment.over) and None in moment.over.sizes):
            continue
        if found := list(_find_normalized(_Divisor(root, root, moment, power, np.ones(())))):
            for normalized in found:
                _fuse(model, *normalized)
            kind = "LayerNorm" if moment.centred else "RMSNorm"
            context.report(node, f"fused into one {kind}, whose squares cannot overflow")
