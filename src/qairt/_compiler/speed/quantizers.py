"""Sets a graph's quantizers aside, so that one rewrite serves float and quantized graphs.

Meanwhile each activation carries its encoding as a note, and an Identity stands for a conversion
between 8 and 16 bits. Weights keep their DequantizeLinear. So do the graph's ends and other unusual
pairs, and no rewrite touches the nodes beside those.
"""

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.fixed_point import find_real_range
from qairt._core.tensors import Quantization
from qairt._graph.builder import build_on
from qairt._graph.encodings import count_bits
from qairt._graph.expressions import get_only_user, look_ahead
from qairt._graph.graphs import (
    find_nodes,
    get_constant,
    get_inputs,
    get_op,
    is_float32,
    read_encoding,
    tidy,
)
from qairt._graph.rounding import copy_quantizers, round_to

_ENCODING = "qairt.encoding"
_Pair = tuple[ir.Node, ir.Node]


def get_encoding(value: ir.Value) -> Quantization | None:
    return value.meta.get(_ENCODING)


def set_encoding(value: ir.Value, encoding: Quantization | None) -> None:
    value.meta[_ENCODING] = encoding


def is_rewritable(node: ir.Node) -> bool:
    """Whether none of a node's activations has a quantizer that is still in the graph."""
    fed = (get_inputs(x)[0] for x in get_inputs(node) if get_op(x) == "DequantizeLinear")
    results = (each for x in node.outputs for each in look_ahead(x, traits.CLIPPING))
    return all(get_constant(x) is not None for x in fed) and not any(
        get_op(user) == "QuantizeLinear" for x in results for user in x.consumers()
    )


@contextlib.contextmanager
def set_quantizers_aside(model: ir.Model) -> Iterator[None]:
    pairs: dict[str | None, _Pair] = {}
    for quantizer in find_nodes(model, "QuantizeLinear"):
        _take_out(model, quantizer, pairs)
    yield
    tidy(model)
    _put_back(model, pairs)
    tidy(model)


def _take_out(model: ir.Model, quantizer: ir.Node, pairs: dict[str | None, _Pair]) -> None:
    x, stored = get_inputs(quantizer)[0], quantizer.outputs[0]
    encoding, readers = read_encoding(quantizer, "QuantizeLinear"), stored.consumers()
    if encoding is None or count_bits(encoding) > 16 or not is_float32(x) or x.is_initializer():
        return
    if stored.is_graph_output() or {read_encoding(n, "DequantizeLinear") for n in readers} != {
        encoding
    }:
        return
    if any(node.outputs[0].is_graph_output() for node in readers):
        return
    if own := get_encoding(x):
        if count_bits(own) == count_bits(encoding):
            return
        source = build_on(model, x, quantizer)
        x = source.builder("Identity", source).insert()
    elif (
        get_only_user(x) is not quantizer
        or get_op(x) == "DequantizeLinear"
        or (get_op(x) in traits.REARRANGING and get_encoding(get_inputs(x)[0]) != encoding)
    ):
        return
    set_encoding(x, encoding)
    pairs[x.name] = quantizer, readers[0]
    quantizer.replace_input_with(0, None)
    for node in readers:
        node.outputs[0].replace_all_uses_with(x)
    model.graph.remove([quantizer, readers[0]])
    model.graph.remove(readers[1:], safe=True)


def _put_back(model: ir.Model, pairs: dict[str | None, _Pair]) -> None:
    graph = model.graph
    by_encoding = {read_encoding(pair[0], "QuantizeLinear"): pair[0] for pair in pairs.values()}
    for x in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if (encoding := x.meta.pop(_ENCODING, None)) is None:
            continue
        uses, maker, pair = list(x.uses()), x.producer(), pairs.get(x.name)
        nodes: Sequence[ir.Node] = ()
        if pair and read_encoding(pair[0], "QuantizeLinear") == encoding:
            nodes = pairs.pop(x.name)
            nodes[0].replace_input_with(0, x)
            rounded = nodes[1].outputs[0]
        elif encoding in by_encoding:
            nodes = copy_quantizers(x, by_encoding[encoding])
            rounded = nodes[1].outputs[0]
        else:
            rounded = round_to(build_on(model, x), encoding).insert()
            by_encoding[encoding] = x.consumers()[-1]
        for user, index in uses:
            user.replace_input_with(index, rounded)
        if maker is None:
            graph.insert_before(graph[0], nodes)
        else:
            graph.insert_after(maker, nodes)
        if maker and get_op(maker) == "Identity":
            x.replace_all_uses_with(get_inputs(maker)[0])
            graph.remove(maker, safe=True)
    for node in (node for pair in pairs.values() for node in pair):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def stands_for_clip(encoding: Quantization) -> bool:
    """Whether a range ends at zero, so that a quantizer may have put it in a Relu's place."""
    return 0 in find_real_range(encoding)
