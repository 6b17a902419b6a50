"""Brings normalizations to the forms whose NPU kernels exist, and sum in wide registers."""

import math

import numpy as np

from qairt._graph.layers import EPSILON, normalize, normalize_groups
from qairt._graph.rules import RuleSet, Site, Tensor

NORMALIZATION = RuleSet("rewrite-normalization")


@NORMALIZATION.rule("LayerNormalization", "written as its bias, since each row has one element")
def _keep_only_bias(op: Site, x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor | None:
    if math.prod(x.shape[op.attribute("axis", -1) :]) > 1 or len(op.outputs) > 1 or op.quantized:
        return None
    return x * 0 + (bias or 0)


@NORMALIZATION.rule(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    "normalized over one last axis, with its statistics computed apart",
)
def _layer_norm(
    op: Site, x: Tensor, scale: Tensor, bias: Tensor | None
) -> list[Tensor | None] | None:
    axis, epsilon = op.attribute("axis", -1) % x.rank, op.attribute("epsilon", EPSILON)
    width = math.prod(x.shape[axis:])
    weights = [tensor for tensor in (scale, bias) if tensor]
    is_plain = axis == x.rank - 1 and x.rank <= 4 and len(op.outputs) == 1
    if is_plain and all(tensor.shape == (width,) for tensor in weights):
        return None

    rows = x.reshape(-1, width)
    fits = all(tensor.with_rank(x.rank).shape == (1,) * axis + x.shape[axis:] for tensor in weights)
    gain = scale.reshape(width) if fits else x.like(np.ones(width))
    is_centred = op.op_type == "LayerNormalization"
    shift = bias.reshape(width) if bias and fits else None
    y = normalize(rows, gain, shift, epsilon, is_centred).reshape(*x.shape)
    if not fits:
        y = y * scale + (bias or 0)
    if not op.wants(1) and not op.wants(2):
        return [y]

    mean = rows.reduce("Mean", [1])
    deviation = rows - mean if is_centred else rows
    inverse = 1 / op("Sqrt", (deviation * deviation).reduce("Mean", [1]) + epsilon)
    shape = x.shape[:axis] + (1,) * (x.rank - axis)
    statistics = (mean, inverse) if is_centred else (inverse,)
    return [y, *(part.reshape(*shape).cast(np.float32) for part in statistics)]


@NORMALIZATION.rule("BatchNormalization", "written as arithmetic, since its statistics vary")
def _batch_norm(
    op: Site, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> list[Tensor] | None:
    training = op.attribute("training_mode", 0)
    if not training and all(t.constant is not None for t in (scale, bias, mean, variance)):
        return None
    scale, bias, mean, variance = (
        tensor.cast(x.dtype).reshape(1, -1, 1) for tensor in (scale, bias, mean, variance)
    )
    channels, running = x.around(1), []
    if training:
        kept = op.attribute("momentum", 0.9)
        now = channels.reduce("Mean", [0, 2])
        deviation = channels - now
        square = (deviation * deviation).reduce("Mean", [0, 2])
        running = [mean * kept + now * (1 - kept), variance * kept + square * (1 - kept)]
        mean, variance = now, square
    gain = scale / op("Sqrt", variance + op.attribute("epsilon", EPSILON))
    y = (channels - mean) * gain + bias
    return [y.reshape(*x.shape), *(statistic.reshape(-1) for statistic in running)]


@NORMALIZATION.rule(
    "GroupNormalization",
    "written with InstanceNormalization",
    fault="the NPU's GroupNormalization takes only images, with a scale for each channel",
)
def _group_norm(op: Site, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor | None:
    if x.rank <= 4 and scale.size == x.shape[1]:
        return None
    return normalize_groups(op, x, op.attribute("num_groups"), scale, bias)


@NORMALIZATION.rule("LpNormalization", "written as Sign, since each vector has one element")
def _keep_only_sign(op: Site, x: Tensor) -> Tensor | None:
    return op("Sign", x) if x.shape[op.attribute("axis", -1)] == 1 and not op.quantized else None


@NORMALIZATION.rule("LpNormalization", "divided by the sum of magnitudes")
def _l1_norm(op: Site, x: Tensor) -> Tensor | None:
    if op.attribute("p", 2) != 1:
        return None
    # A mean and not a sum, which could pass the largest divisor that the NPU takes.
    axis: int = op.attribute("axis", -1)
    mean = abs(x).reduce("Mean", [axis])
    return x / op.where(mean > 0, mean, 1) / x.shape[axis]
