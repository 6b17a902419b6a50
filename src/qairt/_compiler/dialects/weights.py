"""Integer weights that meet float activations, as the floats that they stand for.

Every later pass then sees a float model. `legalize/integer_weights.py` stores as integers again
those that the NPU can use so.
"""

import numpy as np
import onnx_ir as ir

from qairt._compiler.dialects.forms import accept, refuse
from qairt._compiler.dialects.qoperator import LOSSLESS, MOVING, dequantize_moves
from qairt._core import operator_traits as traits
from qairt._core.tensors import Array
from qairt._graph.encodings import dequantize, is_symmetric
from qairt._graph.evaluation import run_on_cpu
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import (
    MICROSOFT,
    find_nodes,
    get_constant,
    get_inputs,
    get_op,
    get_producer,
)
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import RuleSet, Site, Tensor

PACKED_WEIGHTS = RuleSet("expand-weights")

HAD_INTEGER_WEIGHTS = "open-qairt.integer-weights"
"""A key of the model's metadata."""
_DESCRIPTION = "its integer weights are written as floats"


def rounds_activations(model: ir.Model) -> bool:
    """Whether a model keeps activations as integers with fixed scales: what `quantized` means."""
    return any(map(_shows_rounding, model.graph.all_nodes()))


def _shows_rounding(node: ir.Node) -> bool:
    if get_op(node) not in traits.QUANTIZERS:
        return node.op_type.startswith(("QLinear", "QGemm"))
    # Integers may be moved before they are dequantized, as the rows of a table are.
    origin = look_behind(get_inputs(node)[0], MOVING if get_op(node) == "DequantizeLinear" else ())
    makers = ("Constant", "DynamicQuantizeLinear", "QuantizeLinear")
    return not origin.is_initializer() and get_op(origin) not in makers


def store_floats(op: Site, stored: Array, scale: Array, zero: Array | int) -> Tensor:
    """Add the constant that integers stand for. The three arrays broadcast."""
    op.model.metadata_props[HAD_INTEGER_WEIGHTS] = "yes"
    steps = stored.astype(np.float32)
    steps -= np.asarray(zero).astype(np.float32)
    return op.constant(steps * scale.astype(np.float32))


def _spread(array: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """Make scales or zero points broadcast against the integers, of `shape`."""
    if array.size == 1:
        return array.reshape(())
    if block:
        return array.take(np.arange(shape[axis]) // block, axis)
    return array.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _unpack(packed: Array, bits: int, count: int) -> Array:
    """Give the first `count` numbers along the last axis. A byte's low bits come first."""
    numbers = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(numbers.reshape(*packed.shape[:-1], -1)[..., :count])


@PACKED_WEIGHTS.rule(
    "com.microsoft:MatMulNBits",
    _DESCRIPTION,
    fault="the compiler crashes on it",
    # `accuracy_level` only permits a coarser product.
    when=accept("K N bits block_size accuracy_level", inputs=6, weight_prepacked=0),
)
def _matmul_n_bits(op: Site, x: Tensor, b: Tensor, scale: Tensor, *rest: Tensor | None) -> Tensor:
    zero_points, groups, bias = (*rest, None, None, None)[:3]
    bits, rows, depth = op.attribute("bits", 4), op.attribute("N"), op.attribute("K")
    if 8 % bits or not b.size:
        refuse(f"the attribute bits={bits}" if b.size else "empty weights")
    blocks = op.known(groups)[:depth] if groups else np.arange(depth) // op.attribute("block_size")
    scales, zero = op.known(scale).reshape(rows, -1), 1 << bits - 1
    if zero_points is not None:
        zeros = op.known(zero_points).reshape(rows, -1)
        zero = (zeros if zero_points.is_float else _unpack(zeros, bits, scales.shape[1])).T[blocks]
    stored = _unpack(op.known(b).reshape(rows, -1), bits, depth)
    return x @ store_floats(op, stored.T, scales.T[blocks], zero) + (bias or 0)


@PACKED_WEIGHTS.rule(
    "com.microsoft:MatMulBnb4",
    _DESCRIPTION,
    when=accept("K N block_size quant_type", transB=1, training_mode=0),
)
def _matmul_bnb4(op: Site, x: Tensor, b: Tensor, peaks: Tensor) -> Tensor:
    # Its 16 levels are ONNX Runtime's to define, so that is asked for them, in one block.
    codes = np.arange(16, dtype=np.uint8)
    operands = {
        "x": np.eye(16, dtype="f4"),
        "b": codes[::2] << 4 | codes[1::2],
        "s": np.ones(1, "f4"),
    }
    inputs = [ir.val(name, ir.DataType.from_numpy(a.dtype)) for name, a in operands.items()]
    fields = {"K": 16, "N": 1, "block_size": 16, "quant_type": op.attribute("quant_type")}
    node = ir.node(op.op_type, inputs, fields, domain=MICROSOFT, outputs=[ir.Value(name="y")])
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 13, MICROSOFT: 1})
    (levels,) = run_on_cpu(ir.Model(graph, ir_version=10), [operands])

    packed, rows, depth = op.known(b).ravel(), op.attribute("N"), op.attribute("K")
    stored = np.stack([packed >> 4, packed & 15], 1).ravel()[: rows * depth]
    scales = _spread(op.known(peaks).ravel(), stored.shape, 0, op.attribute("block_size"))
    return x @ op.constant((levels["y"].ravel()[stored] * scales).reshape(rows, depth).T)


@PACKED_WEIGHTS.rule(
    "com.microsoft:GatherBlockQuantized",
    _DESCRIPTION,
    when=accept("bits block_size gather_axis quantize_axis"),
)
def _gather_blocks(
    op: Site, table: Tensor, indices: Tensor, scale: Tensor, zero_points: Tensor | None
) -> Tensor:
    stored, scales, bits = op.known(table), op.known(scale), op.attribute("bits", 4)
    zeros = op.known(zero_points) if zero_points else np.zeros(())
    if table.dtype == np.uint8:
        stored = _unpack(stored, bits, stored.shape[-1] * 8 // bits)
        zeros = _unpack(zeros, bits, scales.shape[-1]) if zero_points else zeros + (1 << bits - 1)
    axis = op.attribute("quantize_axis", 1)
    block = op.attribute("block_size", 128) or stored.shape[axis]
    real = store_floats(
        op, stored, *(_spread(a, stored.shape, axis, block) for a in (scales, zeros))
    )
    return op("Gather", real, indices, axis=op.attribute("gather_axis", 0))


@make_pass(PACKED_WEIGHTS.name)
def expand_weights(model: ir.Model, context: PassContext) -> bool:
    """Fold each DequantizeLinear that no integer kernel will read."""
    if not find_nodes(model, "DequantizeLinear"):
        return False
    if not (is_quantized := rounds_activations(model)):
        dequantize_moves.apply(model, context)
    modified = False
    for node in find_nodes(model, "DequantizeLinear"):
        op, maker = Site(model, node), get_inputs(node)[0].producer()
        if maker and get_op(maker) == "DynamicQuantizeLinear":
            if node.inputs == tuple(maker.outputs):
                op.replace([Tensor(op, get_inputs(maker)[0])])
                modified = True
        elif maker and LOSSLESS in maker.meta and not is_quantized:
            _take_place(op, Tensor(op, get_inputs(maker)[0]))
            modified = True
        elif (not is_quantized or _needs_floats(node)) and (real := _read_weights(op)):
            if LOSSLESS not in node.meta:
                context.report(node, _DESCRIPTION)
            _take_place(op, real)
            modified = True
    return modified


def _take_place(op: Site, real: Tensor) -> None:
    """Replace a DequantizeLinear with a tensor of ours, which inherits the result's name."""
    result = op.node.outputs[0]
    is_free = not (result.is_graph_output() or real.value.is_graph_output())
    op.replace([real])
    if is_free:
        real.value.name = result.name


def _needs_floats(dequantizer: ir.Node) -> bool:
    """Whether it has several scales, and a reader that the NPU cannot run on such integers."""
    scale, weights = get_constant(dequantizer.inputs[1]), dequantizer.outputs[0]
    if scale is None or scale.size == 1:
        return False
    products = [user for user in weights.consumers() if get_op(user) in traits.PRODUCTS]
    if not is_symmetric(weights) and any(get_op(each) in ("Gemm", "MatMul") for each in products):
        return True
    return any(get_op(x) != "DequantizeLinear" for each in products for x in get_inputs(each)[:2])


def _read_weights(op: Site) -> Tensor | None:
    found = read_integers(op.node)
    return found and store_floats(op, *found)


def read_integers(dequantizer: ir.Node) -> tuple[Array, Array, Array] | None:
    """Give the integers, scales and zero points of a constant, which a QuantizeLinear may round."""
    first = get_inputs(dequantizer)[0]
    stored = get_constant(first)
    if (rounder := get_producer(first, "QuantizeLinear")) and first.dtype:
        real = get_constant(rounder.inputs[0])
        if real is not None and first.dtype.is_integer() and (own := _read_scales(rounder, real)):
            stored = (np.rint(real / own[0]) + own[1]).clip(first.dtype.min, first.dtype.max)
    if stored is None or (encoding := _read_scales(dequantizer, stored)) is None:
        return None
    return stored, *encoding


def _read_scales(quantizer: ir.Node, data: Array) -> tuple[Array, Array] | None:
    """Read a quantizer's scale and zero point, if they are constants, to broadcast with `data`."""
    axis, block = (quantizer.attributes.get_int(*key) for key in (("axis", 1), ("block_size", 0)))
    found = []
    # In LPBQ the scales are quantized too.
    given = (
        dequantize(x) if x.producer() and get_op(x) != "Constant" else get_constant(x)
        for x in get_inputs(quantizer)[1:]
    )
    for array in (*given, np.zeros(())):
        if array is None:
            return None
        found.append(_spread(array.astype(np.float32), data.shape, axis, block))
    return found[0], found[1]
