"""The experimental operators of ONNX's first opsets, which it has since removed."""

import numpy as np

from qairt._compiler.dialects.forms import accept
from qairt._graph.layers import count_axes
from qairt._graph.rules import RuleSet, Site, Tensor

EXPERIMENTAL = RuleSet("replace-experimental")

_DESCRIPTION = "written as today's operators"


@EXPERIMENTAL.rule("ImageScaler Scale", _DESCRIPTION, when=accept("scale bias"))
def _scale(op: Site, x: Tensor) -> Tensor:
    bias = op.attribute("bias")
    return x * float(op.attribute("scale", 1.0)) + (np.reshape(bias, (-1, 1, 1)) if bias else 0)


@EXPERIMENTAL.rule("Affine", _DESCRIPTION, when=accept("alpha beta"))
def _affine(op: Site, x: Tensor) -> Tensor:
    return x * float(op.attribute("alpha", 1.0)) + float(op.attribute("beta", 0.0))


@EXPERIMENTAL.rule("ScaledTanh ParametricSoftplus", _DESCRIPTION, when=accept("alpha beta"))
def _stretch(op: Site, x: Tensor) -> Tensor:
    function = "Tanh" if op.op_type == "ScaledTanh" else "Softplus"
    return op(function, x * op.attribute("beta", 1.0)) * float(op.attribute("alpha", 1.0))


@EXPERIMENTAL.rule("Crop", _DESCRIPTION, when=accept("border scale"))
def _crop(op: Site, x: Tensor) -> Tensor:
    left, top, right, bottom = op.attribute("border", [0] * 4)
    ends = [-margin or np.iinfo(np.int32).max for margin in (bottom, right)]
    if sizes := op.attribute("scale"):
        ends = [top + sizes[0], left + sizes[1]]
    return op("Slice", x, [top, left], ends, [2, 3])


@EXPERIMENTAL.rule("DynamicSlice", _DESCRIPTION, when=accept())
def _slice(op: Site, *inputs: Tensor | None) -> Tensor:
    return op("Slice", *inputs)


@EXPERIMENTAL.rule("MeanVarianceNormalization", _DESCRIPTION)
def _standardize(op: Site, x: Tensor) -> Tensor | None:
    if not op.node.attributes.keys() & {"across_channels", "normalize_variance"}:
        return None
    axes = [axis for axis in range(count_axes(x)) if axis != 1 or op.attribute("across_channels")]
    if op.attribute("normalize_variance", 1):
        return op("MeanVarianceNormalization", x, axes=axes)
    return x - x.reduce("Mean", axes)
