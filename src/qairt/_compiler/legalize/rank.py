"""The NPU's tensors have at most 5 axes, and most of its kernels take 4: axes are merged.

Each node is wrapped in Reshapes. The tensors of high rank then lie only between Reshapes, or at the
graph's inputs and outputs, and any shape of the same size will do for them.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qairt._compiler.legalize.operators.layout import read_padding
from qairt._compiler.legalize.operators.reductions import read_axes
from qairt._compiler.legalize.reasons import HIGHEST_RANK
from qairt._core import operator_traits as traits
from qairt._core.source_map import TensorOrigin
from qairt._graph.encodings import has_one_scale
from qairt._graph.expressions import look_ahead
from qairt._graph.graphs import find_nodes, get_constant, get_name, get_op, get_shape
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import RuleSet, Site, Tensor
from qairt._graph.weights import set_constant

RANK = RuleSet("reduce-rank")

_USUAL_RANK = 4
_MERGED = "its axes are merged"
_ELEMENTWISE_OF_RANK_5 = (
    "Abs Add Clip Div Equal Exp Gelu Greater LeakyRelu Less Mean Mul Reciprocal Relu Sigmoid "
    "Sub Sum"
)
_ELEMENTWISE_OF_RANK_4 = (
    "And Atan Cast Ceil Cos Elu Floor GreaterOrEqual HardSigmoid HardSwish Identity IsNaN "
    "LessOrEqual Log Max Min Neg Not Or Pow PRelu Round Selu Sign Sin Softplus Sqrt Tanh "
    "ThresholdedRelu Where Xor com.microsoft:Gelu"
)
_OF_RANK_5 = frozenset(
    f"{_ELEMENTWISE_OF_RANK_5} Concat Expand Gather GlobalAveragePool Pad ReduceMax ReduceMean "
    "ReduceMin ReduceSum Slice Softmax Split Tile Transpose".split()
)


def _get_limit(op: Site) -> int:
    in_floats = op.outputs[0].is_float and not op.quantized
    return HIGHEST_RANK if op.op_type in _OF_RANK_5 and in_floats else _USUAL_RANK


def _has_too_many_axes(op: Site, limit: int | None = None) -> bool:
    ranks = (x.rank for x in (*op.inputs, *op.outputs) if x and x.value.name)
    return max(ranks) > (limit or _get_limit(op))


def _merge_shapes(shapes: Sequence[tuple[int, ...]]) -> list[list[int]] | None:
    """Find shapes of rank 4 that broadcast as these do, if there are any."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    axes = [sizes for sizes in zip(*padded, strict=True) if max(sizes) > 1] or [(1,) * len(shapes)]
    index = 0
    while len(axes) > _USUAL_RANK and index + 1 < len(axes):
        pairs = list(zip(axes[index], axes[index + 1], strict=True))
        if all((a == 1) == (b == 1) for a, b in pairs):
            axes[index : index + 2] = [tuple(a * b for a, b in pairs)]
        else:
            index += 1
    return None if len(axes) > _USUAL_RANK else [list(shape) for shape in zip(*axes, strict=True)]


@RANK.rule(f"{_ELEMENTWISE_OF_RANK_5} {_ELEMENTWISE_OF_RANK_4}", _MERGED)
def _elementwise(op: Site, *inputs: Tensor | None) -> Tensor | None:
    shape = op.outputs[0].shape
    operands = [x for x in inputs if x and x.rank]
    # The kernels of rank 5 fail on some broadcasts.
    broadcasts = any(x and x.shape != shape for x in inputs)
    if not _has_too_many_axes(op, _USUAL_RANK if broadcasts else None):
        return None
    shapes = _merge_shapes([x.shape for x in operands])
    if shapes is None:
        lowered = {x: x.expand(*shape).reshape(-1, shape[-1]) for x in operands}
    else:
        lowered = {x: x.reshape(*sizes) for x, sizes in zip(operands, shapes, strict=True)}
    return op.again(*(x and lowered.get(x, x) for x in inputs)).reshape(*shape)


@RANK.rule("Reshape Flatten Squeeze Unsqueeze", _MERGED)
def _reshape(op: Site, x: Tensor, *_: Tensor | None) -> Tensor | None:
    limit = HIGHEST_RANK if x.is_float else None
    return x.reshape(*op.outputs[0].shape) if _has_too_many_axes(op, limit) else None


@RANK.rule("Transpose", _MERGED, when=_has_too_many_axes)
def _transpose(op: Site, x: Tensor) -> Tensor:
    order = [axis for axis in op.attribute("perm", range(x.rank)[::-1]) if x.shape[axis] > 1]
    kept = sorted(order)
    runs: list[list[int]] = []
    for axis in order:
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])

    def count(groups: list[list[int]]) -> int:
        return math.prod(x.shape[axis] for group in groups for axis in group)

    result, current = x, sorted(runs)
    if len(runs) <= _get_limit(op):
        result = x.reshape(*(count([run]) for run in current)).transpose(*map(current.index, runs))
    else:
        # Each step brings one run to its place, which takes four axes.
        for place, run in enumerate(runs):
            found = current.index(run)
            blocks = current[:place], current[place:found], [run], current[found + 1 :]
            result = result.reshape(*map(count, blocks)).transpose(0, 2, 1, 3)
            current.insert(place, current.pop(found))
    return result.reshape(*op.outputs[0].shape)


@RANK.rule(
    "Softmax LogSoftmax ArgMax ArgMin LpNormalization Concat", _MERGED, when=_has_too_many_axes
)
def _merge_around(op: Site, *inputs: Tensor) -> Tensor:
    axis = op.attribute("axis", 0 if op.op_type.startswith("Arg") else -1)
    return op.again(*(x.around(axis) for x in inputs), axis=1).reshape(*op.outputs[0].shape)


@RANK.rule("Split TopK", _MERGED, when=_has_too_many_axes)
def _split(op: Site, x: Tensor, *sizes: Tensor | None) -> list[Tensor]:
    axis = op.attribute("axis", 0 if op.op_type == "Split" else -1)
    lines = x.around(axis)
    lines = lines.reshape(*lines.shape[:2]) if lines.shape[2] == 1 else lines
    parts = op.again_with_all_outputs([lines, *sizes], axis=1)
    return [part.reshape(*old.shape) for part, old in zip(parts, op.outputs, strict=True)]


@RANK.rule("CumSum", _MERGED, when=_has_too_many_axes)
def _cumulative_sum(op: Site, x: Tensor, axis: Tensor) -> Tensor:
    return op.again(x.around(op.integers(axis)[0]), axis.like(1)).reshape(*x.shape)


@RANK.rule("Gather", _MERGED)
def _gather(op: Site, x: Tensor, indices: Tensor) -> Tensor | None:
    if not _has_too_many_axes(op, _USUAL_RANK if indices.rank > 1 else None):
        return None
    taken = op.again(x.around(op.attribute("axis", 0)), indices.reshape(-1), axis=1)
    return taken.reshape(*op.outputs[0].shape)


@RANK.rule("GatherElements ScatterElements", _MERGED, when=_has_too_many_axes)
def _index_elements(op: Site, x: Tensor, indices: Tensor, *updates: Tensor) -> Tensor | None:
    axis = op.attribute("axis", 0) % x.rank
    if any(x.shape[i] != indices.shape[i] for i in range(x.rank) if i != axis):
        return None
    lines = (tensor.around(axis) for tensor in (x, indices, *updates))
    return op.again(*lines, axis=1).reshape(*op.outputs[0].shape)


@RANK.rule("ScatterND", _MERGED)
def _scatter_nd(op: Site, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    if not _has_too_many_axes(op, HIGHEST_RANK):
        return None
    depth = indices.shape[-1]
    tuples = indices.reshape(-1, depth).split(1, depth)
    rows = tuples[0]
    for length, index in zip(x.shape[1:depth], tuples[1:], strict=True):
        rows = rows * length + index
    flat = x.reshape(math.prod(x.shape[:depth]), -1)
    return op.again(flat, rows, updates.reshape(rows.size, -1)).reshape(*x.shape)


@RANK.rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL2", _MERGED, when=_has_too_many_axes)
def _reduce(op: Site, x: Tensor, axes: Tensor | None) -> Tensor:
    chosen, result, shape = read_axes(op, x, axes), x, list(x.shape)
    for _, members in itertools.groupby(enumerate(chosen), lambda pair: pair[1] - pair[0]):
        run = [axis for _, axis in members]
        start, stop = run[0], run[-1] + 1
        lines = result.reshape(math.prod(shape[:start]), math.prod(shape[start:stop]), -1)
        result = lines.reduce(op.op_type.removeprefix("Reduce"), [1])
        shape[start:stop] = [1] * len(run)
    return result.reshape(*op.outputs[0].shape)


def _restore_axes(x: Tensor, lines: Tensor, axis: int) -> Tensor:
    """Give the result of an operation on `x.around(axis)`, with the other axes of `x` again."""
    return lines.reshape(*x.shape[:axis], lines.shape[1], *x.shape[axis + 1 :])


@RANK.rule("Slice", _MERGED, when=_has_too_many_axes)
def _slice(
    op: Site, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor:
    for start, end, axis, step in zip(
        op.integers(starts),
        op.integers(ends),
        op.integers(axes) if axes else range(starts.size),
        op.integers(steps) if steps else [1] * starts.size,
        strict=True,
    ):
        lines = op("Slice", x.around(axis), [start], [end], [1], [step])
        x = _restore_axes(x, lines, axis % x.rank)
    return x


@RANK.rule("Pad", _MERGED, when=_has_too_many_axes)
def _pad(op: Site, x: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None) -> Tensor:
    for axis, (before, after) in enumerate(read_padding(op, x, pads, axes)):
        if before or after:
            x = _restore_axes(x, op.again(x.around(axis), [0, before, 0, 0, after, 0], fill), axis)
    return x


@RANK.rule("Expand Tile", _MERGED, when=_has_too_many_axes)
def _repeat(op: Site, x: Tensor, _: Tensor) -> Tensor:
    shape = op.outputs[0].shape
    x = x.with_rank(len(shape))
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = _restore_axes(x, op("Tile", x.around(axis), [1, size // x.shape[axis], 1]), axis)
    return x


@RANK.rule("MatMul", _MERGED, when=_has_too_many_axes)
def _matmul(op: Site, a: Tensor, b: Tensor) -> Tensor:
    shape = op.outputs[0].shape
    if b.rank <= 2:
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*shape)
    a = a.with_rank(max(a.rank, 2))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return (a @ b).reshape(*shape)


@RANK.rule("BatchNormalization InstanceNormalization GlobalAveragePool GlobalMaxPool", _MERGED)
def _merge_planes(op: Site, x: Tensor, *weights: Tensor) -> Tensor | None:
    if not _has_too_many_axes(op) or op.attribute("training_mode", 0):
        return None
    planes = x.reshape(*x.shape[:2], -1, x.shape[-1])
    return op.again(planes, *weights).reshape(*op.outputs[0].shape)


@make_pass(RANK.name)
def merge_reshaped(model: ir.Model, context: PassContext) -> bool:
    """Give a shape of rank 4 to each tensor of too high a rank that only Reshapes read."""
    graph, modified = model.graph, False
    reshaped = (node.outputs[0] for node in find_nodes(model, "Reshape"))
    for start in [*graph.inputs, *graph.initializers.values(), *reshaped]:
        shape = get_shape(start) or ()
        is_float = start.dtype is not None and start.dtype.is_floating_point()
        limit = HIGHEST_RANK if is_float else _USUAL_RANK
        forms = look_ahead(start, traits.QUANTIZERS) if len(shape) > limit else []
        if not forms or not _is_only_reshaped(forms):
            continue
        merged, modified = (math.prod(shape[:-3]), *shape[-3:]), True
        if (producer := start.producer()) is not None:
            set_constant(producer, 1, np.array(merged, np.int64), "merged")
        elif (contents := get_constant(start)) is not None:
            start.const_value = ir.tensor(contents.reshape(merged), name=start.name)
        for value in forms:
            value.shape = ir.Shape(merged)
            if value.producer() is not None and not value.is_graph_output():
                origin = context.renamed.get(get_name(value), TensorOrigin(get_name(value)))
                value.name = f"{value.name}/merged"
                context.renamed[value.name] = origin._replace(shape=origin.shape or shape)
    return modified


def _is_only_reshaped(forms: list[ir.Value]) -> bool:
    """Whether no reader of a tensor, or of its quantized forms, depends on its shape."""
    return all(
        has_one_scale(user) if get_op(user) in traits.QUANTIZERS else user.op_type == "Reshape"
        for value in forms
        for user in value.consumers()
    )
