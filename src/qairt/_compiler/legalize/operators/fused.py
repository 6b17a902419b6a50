"""Takes apart the operators that ONNX Runtime's optimizers write into a model."""

import math

import numpy as np

from qairt._compiler.legalize.operators.normalization import normalize, normalize_groups
from qairt._graph.rules import RuleSet, Site, Tensor

FUSED = RuleSet("unfuse-microsoft")

_DESCRIPTION = "written as standard operators"
_EPSILON = 1e-12


@FUSED.rule("com.microsoft:BiasGelu", _DESCRIPTION)
def _bias_gelu(op: Site, x: Tensor, bias: Tensor) -> Tensor:
    return op.gelu(x + bias)


@FUSED.rule("com.microsoft:FastGelu", _DESCRIPTION)
def _fast_gelu(op: Site, x: Tensor, bias: Tensor | None) -> Tensor:
    x += bias or 0
    near = x.clip(-8, 8)  # Tanh is flat beyond, and the cube would overflow.
    gate = op("Tanh", near * (near * near * 0.044715 + 1) * math.sqrt(2 / math.pi))
    return x * (gate * 0.5 + 0.5)


@FUSED.rule("com.microsoft:BiasSplitGelu", _DESCRIPTION)
def _bias_split_gelu(op: Site, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).split(-1, 2)
    return value * op.gelu(gate)


@FUSED.rule("com.microsoft:BiasAdd", _DESCRIPTION)
def _bias_add(op: Site, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@FUSED.rule(
    "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization",
    _DESCRIPTION,
)
def _skip_norm(
    op: Site, x: Tensor, skip: Tensor, scale: Tensor, fourth: Tensor | None, fifth: Tensor | None
) -> list[Tensor | None] | None:
    if op.wants(1) or op.wants(2):
        return None
    is_centred, epsilon = op.op_type == "SkipLayerNormalization", op.attribute("epsilon", _EPSILON)
    shift, bias = (fourth, fifth) if is_centred else (None, fourth)
    total = x + (bias or 0) + skip
    y = normalize(total, scale, shift, epsilon, is_centred)
    return [y, None, None, total]


@FUSED.rule("com.microsoft:EmbedLayerNormalization", _DESCRIPTION)
def _embed_layer_norm(
    op: Site,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
) -> list[Tensor]:
    batch, length = tokens.shape
    total = token_table.take(tokens) + position_table.take(positions or np.arange(length))
    if segments and segment_table:
        total += segment_table.take(segments)
    lengths = (
        mask.reduce("Sum", [1], keep=False) if mask else op.constant(np.zeros(batch), np.int32)
    )
    return [normalize(total, scale, shift, op.attribute("epsilon", _EPSILON)), lengths, total]


@FUSED.rule("com.microsoft:GroupNorm", _DESCRIPTION)
def _group_norm(op: Site, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    channel_axis = -1 if op.attribute("channels_last", 1) else 1
    planes = x.move_axis(channel_axis, 1)
    scale, bias = scale.cast(x.dtype), bias.cast(x.dtype)
    y = normalize_groups(op, planes, op.attribute("groups"), scale, bias)
    if op.attribute("activation"):
        y *= op("Sigmoid", y)
    return y.move_axis(1, channel_axis)


@FUSED.rule("com.microsoft:FusedConv", _DESCRIPTION)
def _fused_conv(
    op: Site, x: Tensor, weights: Tensor, bias: Tensor | None, skip: Tensor | None
) -> Tensor:
    y = op("Conv", x, weights, bias, **_get_own_attributes(op)) + (skip or 0)
    activation, numbers = op.attribute("activation"), op.attribute("activation_params", ())
    if activation == "Clip":
        return y.clip(*numbers)
    fields = dict(zip(("alpha", "beta"), numbers, strict=False))
    return op(activation, y, **fields) if activation else y


@FUSED.rule("com.microsoft:FusedGemm", _DESCRIPTION)
def _fused_gemm(op: Site, *inputs: Tensor | None) -> Tensor:
    y = op("Gemm", *inputs, **_get_own_attributes(op))
    fields = {name: op.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return op(activation, y, **fields) if (activation := op.attribute("activation")) else y


def _get_own_attributes(op: Site) -> dict[str, object]:
    fields = op.node.attributes.items()
    return {name: field for name, field in fields if not name.startswith("activation")}


@FUSED.rule("com.microsoft:FusedMatMul", _DESCRIPTION)
def _fused_matmul(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if op.quantized:
        return None

    def arrange(x: Tensor, side: str) -> Tensor:
        x = x.move_axis(0, -2) if op.attribute(f"transBatch{side}", 0) else x
        return x.move_axis(-1, -2) if op.attribute(f"trans{side}", 0) and x.rank > 1 else x

    return (arrange(a, "A") * float(op.attribute("alpha", 1.0))) @ arrange(b, "B")


@FUSED.rule("com.microsoft:QuickGelu", _DESCRIPTION)
def _quick_gelu(op: Site, x: Tensor) -> Tensor | None:
    return None if op.quantized else x * op("Sigmoid", x * op.attribute("alpha", 1.702))
