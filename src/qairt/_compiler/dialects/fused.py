"""Takes apart the operators that ONNX Runtime's optimizers write into a model."""

import math

from qairt._compiler.dialects.forms import WINDOW, accept, get_attributes, refuse
from qairt._graph.layers import count_axes, list_positions, normalize, normalize_groups
from qairt._graph.rules import RuleSet, Site, Tensor

FUSED = RuleSet("unfuse-microsoft")

_DESCRIPTION = "written as standard operators"
_EPSILON = 1e-12


@FUSED.rule("com.microsoft:BiasGelu", _DESCRIPTION, when=accept())
def _bias_gelu(op: Site, x: Tensor, bias: Tensor) -> Tensor:
    return op.gelu(x + bias)


@FUSED.rule("com.microsoft:FastGelu", _DESCRIPTION, when=accept())
def _fast_gelu(op: Site, x: Tensor, bias: Tensor | None) -> Tensor:
    x += bias or 0
    near = x.clip(-8, 8)  # Tanh is flat beyond, and the cube would overflow.
    gate = op("Tanh", near * (near * near * 0.044715 + 1) * math.sqrt(2 / math.pi))
    return x * (gate * 0.5 + 0.5)


@FUSED.rule("com.microsoft:GemmFastGelu", _DESCRIPTION, when=accept())
def _product_and_gelu(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return _fast_gelu(op, x @ weights, bias)


@FUSED.rule("com.microsoft:BiasSplitGelu", _DESCRIPTION, when=accept())
def _bias_split_gelu(op: Site, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).split(-1, 2)
    return value * op.gelu(gate)


@FUSED.rule("com.microsoft:BiasAdd", _DESCRIPTION, when=accept())
def _bias_add(op: Site, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@FUSED.rule(
    "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization",
    _DESCRIPTION,
    when=accept("epsilon", outputs=4, stash_type=1),
)
def _skip_norm(
    op: Site, x: Tensor, skip: Tensor, scale: Tensor, fourth: Tensor | None, fifth: Tensor | None
) -> list[Tensor | None]:
    if op.wants(1) or op.wants(2):
        refuse("its mean or its deviation as an output")
    is_centred, epsilon = op.op_type == "SkipLayerNormalization", op.attribute("epsilon", _EPSILON)
    shift, bias = (fourth, fifth) if is_centred else (None, fourth)
    total = x + (bias or 0) + skip
    y = normalize(total, scale, shift, epsilon, is_centred)
    return [y, None, None, total]


@FUSED.rule(
    "com.microsoft:EmbedLayerNormalization",
    _DESCRIPTION,
    # `mask_index_type` only says whether the second output is there.
    when=accept("epsilon mask_index_type", outputs=3),
)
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
    total = token_table.take(tokens) + position_table.take(positions or list_positions(tokens, 1))
    if segments and segment_table:
        total += segment_table.take(segments)
    lengths = op("ReduceSum", mask or tokens * 0, [1], keepdims=0)
    return [normalize(total, scale, shift, op.attribute("epsilon", _EPSILON)), lengths, total]


@FUSED.rule(
    "com.microsoft:GroupNorm com.microsoft:SkipGroupNorm",
    _DESCRIPTION,
    when=accept("activation channels_last epsilon groups", outputs=2),
)
def _group_norm(
    op: Site, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    channel_axis = -1 if op.attribute("channels_last", 1) else 1
    if skip and channel_axis == 1:
        refuse("the attribute channels_last=0")
    if skip and skip.rank == 2:
        skip = skip.reshape(x.shape[0], 1, 1, -1)
    total = x + (skip or 0) + (bias or 0)
    planes = total.move_axis(channel_axis, 1)
    y = normalize_groups(
        op, planes, op.attribute("groups"), scale.cast(x.dtype), shift.cast(x.dtype)
    )
    if op.attribute("activation"):
        y *= op("Sigmoid", y)
    return [y.move_axis(1, channel_axis), total]


@FUSED.rule("com.microsoft:NhwcConv", _DESCRIPTION, when=accept(WINDOW))
def _conv_channels_last(op: Site, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    y = op("Conv", x.move_axis(-1, 1), weights.move_axis(-1, 1), bias, **get_attributes(op))
    return y.move_axis(1, -1)


@FUSED.rule(
    "com.microsoft:FusedConv", _DESCRIPTION, when=accept(f"{WINDOW} activation activation_params")
)
def _fused_conv(
    op: Site, x: Tensor, weights: Tensor, bias: Tensor | None, skip: Tensor | None
) -> Tensor:
    y = op("Conv", x, weights, bias, **get_attributes(op, "activation")) + (skip or 0)
    activation, numbers = op.attribute("activation"), op.attribute("activation_params", ())
    if activation == "Clip":
        return y.clip(*numbers)
    fields = dict(zip(("alpha", "beta"), numbers, strict=False))
    return op(activation, y, **fields) if activation else y


@FUSED.rule(
    "com.microsoft:FusedGemm",
    _DESCRIPTION,
    when=accept(
        "alpha beta transA transB activation activation_alpha activation_beta activation_gamma"
    ),
)
def _fused_gemm(op: Site, *inputs: Tensor | None) -> Tensor:
    y = op("Gemm", *inputs, **get_attributes(op, "activation"))
    fields = {name: op.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return op(activation, y, **fields) if (activation := op.attribute("activation")) else y


@FUSED.rule(
    "com.microsoft:FusedMatMul com.microsoft:TransposeMatMul",
    _DESCRIPTION,
    when=accept("alpha transA transB transBatchA transBatchB"),
)
def _fused_matmul(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if op.quantized:
        return None

    def arrange(x: Tensor, side: str) -> Tensor:
        order = list(range(count_axes(x)))
        if op.attribute(f"transBatch{side}", 0):
            order.insert(-1, order.pop(0))
        if op.attribute(f"trans{side}", 0):
            order[-2:] = order[:-3:-1]
        return x.permute(order)

    return (arrange(a, "A") * float(op.attribute("alpha", 1.0))) @ arrange(b, "B")


@FUSED.rule("com.microsoft:QuickGelu", _DESCRIPTION, when=accept("alpha"))
def _quick_gelu(op: Site, x: Tensor) -> Tensor | None:
    return None if op.quantized else x * op("Sigmoid", x * op.attribute("alpha", 1.702))
