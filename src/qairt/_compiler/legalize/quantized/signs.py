"""Makes signed activations unsigned. Some of the NPU's signed kernels are wrong, or missing."""

from itertools import chain

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.tensors import Quantization
from qairt._graph.builder import build_on
from qairt._graph.encodings import is_symmetric
from qairt._graph.expressions import look_ahead
from qairt._graph.graphs import (
    find_nodes,
    get_constant,
    get_inputs,
    get_op,
    get_shape,
    read_encoding,
)
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rounding import add_quantizer, round_to


def _find_unsigned(node: ir.Node) -> Quantization | None:
    """Give the unsigned encoding with the same levels as a signed quantizer's."""
    own = read_encoding(node, node.op_type)
    if own is None or own.dtype.kind != "i" or own.dtype.itemsize > 2:
        return None
    lowest = int(np.iinfo(own.dtype).min)
    return Quantization(own.scale, own.offset + lowest, np.dtype(f"u{own.dtype.itemsize}"))


def _list_activation_uses(dequantizer: ir.Node) -> list[tuple[ir.Node, int]]:
    """List the uses of a signed tensor, but as the weights of a product, which are best signed."""
    real = dequantizer.outputs[0]
    is_weight = is_symmetric(real) or get_constant(dequantizer.inputs[0]) is not None
    return [
        (user, index)
        for user, index in real.uses()
        if not (is_weight and index > 0 and get_op(user) in traits.PRODUCTS)
    ]


@make_pass("unsign-activations")
def unsign_activations(model: ir.Model, context: PassContext) -> None:
    """Shift each signed tensor. The model's inputs and outputs keep their types."""
    dequantizers = [n for n in find_nodes(model, "DequantizeLinear") if _find_unsigned(n)]
    computed = (node for node in dequantizers if get_constant(node.inputs[0]) is None)
    if (first := next(chain.from_iterable(map(_list_activation_uses, computed)), None)) is None:
        return
    # One entry stands for the whole model.
    context.report(first[0], "signed activations are held as unsigned ones, with the same steps")
    for node in find_nodes(model, "QuantizeLinear"):
        _shift_result(model, node)
    for node in dequantizers:
        uses = [use for use in _list_activation_uses(node) if get_op(use[0]) != "QuantizeLinear"]
        if not uses or (unsigned := _find_unsigned(node)) is None:
            continue
        x = build_on(model, node.outputs[0])
        if (stored := get_constant(node.inputs[0])) is None:
            # What is still signed is an input, which the NPU converts.
            shifted = round_to(x, unsigned)
        else:
            steps = stored.astype(np.int32) - np.iinfo(stored.dtype).min
            constant = x.builder.constant(steps, unsigned.dtype)
            shifted = add_quantizer("DequantizeLinear", constant, unsigned)
        value = shifted.insert()
        for user, index in uses:
            user.replace_input_with(index, value)


def _shift_result(model: ir.Model, quantizer: ir.Node) -> None:
    """Round a layer's result to unsigned integers, from which any signed output is converted."""
    unsigned, real = _find_unsigned(quantizer), get_inputs(quantizer)[0]
    signed = read_encoding(quantizer, "QuantizeLinear")
    if unsigned is None or signed is None or real.producer() is None:
        return
    readers = quantizer.outputs[0].consumers()
    pairs = (node for node in readers if read_encoding(node, "DequantizeLinear") == signed)
    uses = list(chain.from_iterable(map(_list_activation_uses, pairs)))
    if not uses and get_op(real) == "DequantizeLinear":
        return
    shifted = converted = round_to(build_on(model, real, quantizer), unsigned)
    is_output = any(v.is_graph_output() for v in look_ahead(real, traits.QUANTIZERS))
    if is_output and (shape := get_shape(real)) is not None and len(shape) > 2:
        # ONNX Runtime would move its last Transpose between the two types, where no kernel has it.
        converted = round_to(round_to(shifted.reshape(-1), unsigned), signed).reshape(*shape)
    quantizer.replace_input_with(0, converted.insert())
    for user, index in uses:
        user.replace_input_with(index, shifted.value)
