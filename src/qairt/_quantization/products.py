"""Brings MatMul and Gemm to the form of the NPU's integer kernel: data, weights and a bias."""

from collections.abc import Collection

import onnx_ir as ir

from qairt._graph.graphs import constant_of
from qairt._graph.passes import Pass
from qairt._graph.rules import RuleSet, Site, Tensor


def arrange_products(pinned: Collection[str]) -> Pass:
    """The pass. It spares a node with a `pinned` tensor, as new tensors would lack encodings."""

    def is_free(op: Site) -> bool:
        values = [x.value for x in (*op.inputs, *op.outputs) if x]
        is_described = all(v.shape is not None and v.dtype == ir.DataType.FLOAT for v in values)
        return is_described and all(value.name not in pinned for value in values)

    rules, purpose = RuleSet("arrange-products"), "so that its constant is the weight"
    rules.rule("MatMul", f"transposed, {purpose}", when=is_free)(_swap_matmul)
    rules.rule("Gemm", f"split, {purpose} and its bias a vector", when=is_free)(_split_gemm)
    return rules


def _count_axes(x: Tensor) -> int:
    """The rank, which is known even where some sizes are open."""
    return len(x.value.shape or ())


def _swap_last_axes(x: Tensor) -> Tensor:
    rank = _count_axes(x)
    return x if rank < 2 else x.permute([*range(rank - 2), rank - 1, rank - 2])


def _swap_matmul(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if constant_of(a.value) is None or constant_of(b.value) is not None:
        return None
    product = _swap_last_axes(b) @ _swap_last_axes(a)
    # The product with a vector has lost one of the two axes.
    return product if 1 in map(_count_axes, (a, b)) else _swap_last_axes(product)


def _split_gemm(op: Site, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor | None:
    alpha, beta = (float(op.attribute(name, 1.0)) for name in ("alpha", "beta"))
    flip_a, flip_b = (op.attribute(name, 0) for name in ("transA", "transB"))
    weights, constant = constant_of(b.value), constant_of(a.value)
    has_plain_bias = c is None or (constant_of(c.value) is not None and _count_axes(c) == 1)
    if weights is not None and has_plain_bias:
        return None
    if weights is not None:
        product = op("Gemm", a, b * alpha, transA=flip_a, transB=flip_b)
    elif constant is not None:
        product = op("Gemm", b, a * alpha, transA=1 - flip_b, transB=1 - flip_a)
        product = _swap_last_axes(product)
    else:
        left, right = (_swap_last_axes(x) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
        product = (left @ right) * alpha
    return product + c * beta if c and beta else product
