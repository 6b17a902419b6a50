"""Translations of TFLite's convolutions, pools, products and resizes."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qairt._frontends.tflite.calls import Call, Layout, translates
from qairt._frontends.tflite.operands import UnknownFormError, require_size
from qairt._graph.builder import Tensor


def _find_pads(op: Call, sizes: Sequence[int], spans: Sequence[int]) -> list[int]:
    """Give ONNX's pads for windows of these extents. SAME puts an odd one at the end."""
    options = op.options
    if options.padding == schema.Padding.VALID:
        return [0] * 4
    axes = zip(sizes, spans, (options.strideH, options.strideW), strict=True)
    totals = [max((-(-size // step) - 1) * step + span - size, 0) for size, span, step in axes]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _convolve(op: Call, order: Sequence[int]) -> Tensor:
    x, w, options = op[0], op.get_weights(1, order), op.options
    dilations = [options.dilationHFactor, options.dilationWFactor]
    spans = [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilations, strict=True)]
    fields = {
        "dilations": dilations,
        "group": x.shape[1] // w.shape[1],
        "kernel_shape": w.shape[2:],
        "pads": _find_pads(op, x.shape[2:], spans),
        "strides": [options.strideH, options.strideW],
    }
    return op.activate(op("Conv", x, w, op.find(2), **fields))


translates("CONV_2D", Layout.FIRST)(lambda op: _convolve(op, (0, 3, 1, 2)))
translates("DEPTHWISE_CONV_2D", Layout.FIRST)(lambda op: _convolve(op, (3, 0, 1, 2)))


@translates("TRANSPOSE_CONV", Layout.FIRST)
def _transpose_conv(op: Call) -> Tensor:
    x, w, wanted = op[2], op.get_weights(1, (3, 0, 1, 2)), np.array(op.read_list(0)[1:3])
    strides = [op.options.strideH, op.options.strideW]
    before = _find_pads(op, wanted.tolist(), w.shape[2:])[:2]
    surplus = (np.array(x.shape[2:]) - 1) * strides + w.shape[2:] - before - wanted
    require_size(op.outputs[0].name, [w.shape[1], *wanted.tolist()])
    # A wider kernel stands in for `output_padding`, which the NPU lacks for integers.
    w = w.pad([0, 0], np.maximum(-surplus, 0).tolist())
    fields = {
        "kernel_shape": w.shape[2:],
        "pads": before + np.maximum(surplus, 0).tolist(),
        "strides": strides,
    }
    return op.activate(op("ConvTranspose", x, w, op.find(3), **fields))


def _pool(op: Call, op_type: str) -> Tensor:
    x, options = op[0], op.options
    kernel, strides = (
        [options.filterHeight, options.filterWidth],
        [options.strideH, options.strideW],
    )
    pads = _find_pads(op, x.shape[2:], kernel)
    if tuple(kernel) == x.shape[2:] and not any(pads):
        return op.activate(op(f"Global{op_type}", x))
    return op.activate(op(op_type, x, kernel_shape=kernel, strides=strides, pads=pads))


translates("AVERAGE_POOL_2D", Layout.FIRST)(lambda op: _pool(op, "AveragePool"))
translates("MAX_POOL_2D", Layout.FIRST)(lambda op: _pool(op, "MaxPool"))


@translates("LOCAL_RESPONSE_NORMALIZATION", Layout.FIRST)
def _normalize_locally(op: Call) -> Tensor:
    own, size = op.options, 2 * op.options.radius + 1
    return op("LRN", op[0], size=size, alpha=own.alpha * size, beta=own.beta, bias=own.bias)


@translates("FULLY_CONNECTED")
def _fully_connected(op: Call) -> Tensor:
    x, w, options = op[0], op[1], op.options
    if options and options.weightsFormat:
        raise UnknownFormError("shuffled weights")
    y = op.activate(op("Gemm", x.reshape(-1, w.shape[1]), w, op.find(2), transB=1))
    return op.round(y).reshape(*x.shape[:-1], -1) if options and options.keepNumDims else y


@translates("BATCH_MATMUL")
def _batch_matmul(op: Call) -> Tensor:
    turned = (op.options.adjX, op.options.adjY) if op.options else (False, False)
    a, b = (op[index].move_axis(-1, -2) if turn else op[index] for index, turn in enumerate(turned))
    return a @ b


def _resize(op: Call, mode: str) -> Tensor:
    x, options = op[0], op.options
    rule = "asymmetric"
    if options and (options.alignCorners or options.halfPixelCenters):
        rule = "align_corners" if options.alignCorners else "half_pixel"
    nearest = None if mode == "linear" else "floor" if rule == "asymmetric" else "round_prefer_ceil"
    fields = {"mode": mode, "coordinate_transformation_mode": rule, "nearest_mode": nearest}
    return op("Resize", x, None, None, [*x.shape[:2], *op.read_list(1)], **fields)


translates("RESIZE_BILINEAR", Layout.FIRST)(lambda op: _resize(op, "linear"))
translates("RESIZE_NEAREST_NEIGHBOR", Layout.FIRST)(lambda op: _resize(op, "nearest"))


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(op: Call) -> Tensor:
    """Unroll it, since ONNX's LSTM cannot clip the cell. The state starts at zeros on each call."""
    options, given = op.options, [operand is not None for operand in op.inputs]
    is_plain = given[1] and not any([*given[9:12], *given[16:18], *given[20:]])
    is_tanh = options.fusedActivationFunction == schema.ActivationFunctionType.TANH
    if not (is_plain and is_tanh) or op.outputs[0].encoding or options.diagonalRecurrentTensors:
        raise UnknownFormError("integers, or other gates than a plain LSTM's")
    x, time = op[0], 0 if options.timeMajor else 1
    w, r, b = (op.concat([op[start + gate] for gate in range(4)], 0) for start in (1, 5, 12))
    fed = op("Gemm", x.reshape(-1, x.shape[-1]), w, b, transB=1).reshape(*x.shape[:2], -1)
    h, c, results = op[18], op[19], []
    for step in range(x.shape[time]):
        i, f, g, o = (fed.pick(time, step) + op("Gemm", h, r, transB=1)).split(1, 4)
        c = op("Sigmoid", f) * c + op("Sigmoid", i) * op("Tanh", g)
        c = c.clip(-options.cellClip, options.cellClip) if options.cellClip else c
        results.append(h := op("Sigmoid", o) * op("Tanh", c))
    return op.stack(results, time)


@translates("RFFT2D")
def _rfft(op: Call) -> Tensor:
    """Give a row's spectrum. A complex tensor has a last axis for its two parts."""
    x, (rows, length) = op[0], op.read_list(1)
    if rows != 1:
        raise UnknownFormError("a transform over two axes")
    x = x.slice(x.rank - 2, 0, 1).slice(x.rank - 1, 0, min(x.shape[-1], length))
    require_size(op.outputs[0].name, [x.shape[-1], length])
    turns = np.outer(range(x.shape[-1]), range(length // 2 + 1)) * (-2 * np.pi / length)
    basis = np.stack([np.cos(turns), np.sin(turns)], axis=-1).reshape(x.shape[-1], -1)
    return (x.reshape(-1, x.shape[-1]) @ basis).reshape(*x.shape[:-1], -1, 2)


translates("REAL")(lambda op: op[0].pick(-1, 0))
translates("IMAG")(lambda op: op[0].pick(-1, 1))
translates("COMPLEX_ABS")(lambda op: op[0].reduce("L2", [-1], keep=False))
