"""Products of matrices, written with the NPU's MatMul."""

import math
from collections import Counter

import numpy as np

from qairt._graph.rules import RuleSet, Site, Tensor

LINEAR = RuleSet("rewrite-linear-algebra")

# Stand for the axes of an ellipsis, counted from the last.
_ELLIPSIS_LABELS = "9876543210"


@LINEAR.rule("Gemm", "written as MatMul and Add")
def _gemm(op: Site, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor | None:
    alpha, beta = float(op.attribute("alpha", 1.0)), float(op.attribute("beta", 1.0))
    columns = b.shape[0 if op.attribute("transB", 0) else 1]
    if alpha == beta == 1 and (c is None or c.shape in ((columns,), (1, columns))):
        return None
    a = a.transpose(1, 0) if op.attribute("transA", 0) else a
    b = b.transpose(1, 0) if op.attribute("transB", 0) else b
    product = a @ (b * alpha)
    return product + c * beta if c and beta else product


@LINEAR.rule("MatMul", "written as Mul, since each sum has one term")
def _multiply_outer(op: Site, a: Tensor, b: Tensor) -> Tensor | None:
    if a.shape[-1] != 1 or not a.is_float or op.quantized:
        return None
    return (a * b).reshape(*op.outputs[0].shape)


@LINEAR.rule("Einsum", "written as Transpose and MatMul")
def _einsum(op: Site, *operands: Tensor) -> Tensor:
    terms, wanted = _parse(op.attribute("equation"), operands)
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 1))
    pending = [_take_diagonals(x, term) for x, term in zip(operands, terms, strict=True)]

    result, labels = pending.pop(0)
    while pending:
        other, other_labels = pending.pop(0)
        needed = wanted + "".join(term for _, term in pending)
        result, labels = _sum_out(result, labels, needed + other_labels)
        other, other_labels = _sum_out(other, other_labels, needed + labels)
        result, labels = _contract(result, labels, other, other_labels, needed)
    result, labels = _sum_out(result, labels, wanted)
    present = [label for label in wanted if label in labels]
    return _arrange(result, labels, present).reshape(*(sizes[label] for label in wanted))


def _parse(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """Give a label for each axis of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, operand in zip(left.split(","), operands, strict=True):
        hidden = operand.rank - len(term.replace("...", ""))
        labels = _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - hidden :]
        widest = max(widest, labels, key=len)
        terms.append(term.replace("...", labels))
    if arrow:
        return terms, right.replace("...", widest)
    counts = Counter(filter(str.isalpha, left))
    return terms, widest + "".join(sorted(label for label, n in counts.items() if n == 1))


def _take_diagonals(x: Tensor, term: str) -> tuple[Tensor, str]:
    """Drop the axes of size 1, which broadcast, and take a diagonal for each repeated label."""
    kept = [(label, size) for label, size in zip(term, x.shape, strict=True) if size != 1]
    x, term = x.reshape(*(size for _, size in kept)), "".join(label for label, _ in kept)
    while repeated := next((label for label in term if term.count(label) > 1), ""):
        pair = term.index(repeated), term.rindex(repeated)
        rest = [axis for axis in range(x.rank) if axis not in pair]
        x, size = x.transpose(*rest, *pair), x.shape[pair[0]]
        x = x.reshape(*x.shape[:-2], -1).take(np.arange(size) * (size + 1), -1)
        term = "".join(term[axis] for axis in rest) + repeated
    return x, term


def _sum_out(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    unneeded = [axis for axis, label in enumerate(labels) if label not in needed]
    kept = "".join(label for label in labels if label in needed)
    return x.reduce("Sum", unneeded, keep=False), kept


def _arrange(x: Tensor, labels: str, order: list[str]) -> Tensor:
    return x.transpose(*map(labels.index, order))


def _contract(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def make_matrices(x: Tensor, labels: str, *axes: list[str]) -> Tensor:
        groups = [batch, *axes] if batch else axes
        flat = _arrange(x, labels, [label for group in groups for label in group])
        return flat.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    a, b = make_matrices(a, left, rows, inner), make_matrices(b, right, inner, columns)
    labels = "".join(batch + rows + columns)
    return (a @ b if inner else a * b).reshape(*(sizes[label] for label in labels)), labels
