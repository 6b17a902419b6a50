"""Counts the arithmetic of nodes. A size that is not known yet counts as 1."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from qairt._graph.graphs import MICROSOFT, get_inputs, get_op


def _list_sizes(value: ir.Value) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in value.shape or ()] or [1]


def count_elements(value: ir.Value) -> int:
    return math.prod(_list_sizes(value))


def count_multiply_adds(nodes: Iterable[ir.Node]) -> int:
    """Count those of the sums of products. A branch or a loop's body counts once."""
    return sum(map(_count_in_node, nodes))


def _count_in_node(node: ir.Node) -> int:
    sizes = list(map(_list_sizes, get_inputs(node)))
    results = count_elements(node.outputs[0])
    match get_op(node).removeprefix(f"{MICROSOFT}:"):
        case "Conv" | "ConvInteger" | "DeformConv":
            return results * math.prod(sizes[1][1:])
        case "ConvTranspose":
            return math.prod(sizes[0]) * math.prod(sizes[1][1:])
        case "MatMul" | "MatMulInteger" | "MatMulNBits":
            return results * sizes[0][-1]
        case "Gemm":
            return results * sizes[0][0 if node.attributes.get_int("transA") else -1]
        case "GRU" | "LSTM" | "RNN":
            return math.prod(sizes[0][:-1]) * (math.prod(sizes[1]) + math.prod(sizes[2]))
        case "Attention" if not node.domain:
            return 2 * math.prod(sizes[0]) * sizes[1][-2:][0]
        case "Einsum" if len(sizes) > 1:
            terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0]
            pairs = zip(terms.split(","), sizes, strict=False)
            axes = (zip(term[::-1], shape[::-1], strict=False) for term, shape in pairs)
            return math.prod({letter: size for each in axes for letter, size in each}.values())
    bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return sum(map(count_multiply_adds, bodies))
