"""Translations of the TFLite operators that move data or make it up."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qairt._frontends.tflite.calls import Call, Layout, translates
from qairt._frontends.tflite.operands import UnknownFormError, require_size
from qairt._graph.builder import Tensor


def _reshape(op: Call, shape: list[int]) -> Tensor:
    return op[0].reshape(*shape, *[2] * (op.outputs[0].dtype.kind == "c"))


@translates("RESHAPE")
def _reshape_as_told(op: Call) -> Tensor:
    if any(op.inputs[1:]):
        return _reshape(op, op.read_list(1))
    given = op.options and op.options.newShape
    return _reshape(op, [] if given is None else [int(size) for size in given if size])


@translates("SQUEEZE")
def _squeeze(op: Call) -> Tensor:
    shape = op[0].shape[: -1 if op.outputs[0].dtype.kind == "c" else None]
    given = op.options and op.options.squeezeDims
    axes = {axis % len(shape) for axis in ([] if given is None else given)} or range(len(shape))
    return _reshape(op, [n for axis, n in enumerate(shape) if not (n == 1 and axis in axes)])


@translates("CONCATENATION", Layout.EITHER)
def _concatenate(op: Call) -> Tensor:
    parts = [op[index] for index in range(len(op.inputs))]
    axis = op.map_axis(op.options.axis if op.options else 0, parts[0].rank)
    return op.activate(op.concat([part for part in parts if part.size] or parts, axis))


@translates("PACK")
def _pack(op: Call) -> Tensor:
    return op.stack([op[index] for index in range(len(op.inputs))], op.options.axis)


@translates("UNPACK")
def _unpack(op: Call) -> list[Tensor]:
    return [op[0].pick(op.options.axis, index) for index in range(len(op.outputs))]


@translates("SPLIT", Layout.EITHER)
def _split(op: Call) -> list[Tensor]:
    return op[1].split(op.map_axis(op.read_list(0)[0], op[1].rank), len(op.outputs))


@translates("SPLIT_V", Layout.EITHER)
def _split_unevenly(op: Call) -> list[Tensor]:
    x, sizes = op[0], op.read_list(1)
    axis = op.map_axis(op.read_list(2)[0], x.rank)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [x.slice(axis, start, stop) for start, stop in ends]


def _take_ranges(x: Tensor, slices: list[slice]) -> Tensor:
    for axis, each in enumerate(slices):
        x = x.slice(axis, *each.indices(x.shape[axis]))
    return x


@translates("SLICE", Layout.EITHER)
def _slice(op: Call) -> Tensor:
    pairs = zip(op.read_list(1), op.read_list(2), strict=True)
    slices = [slice(start, None if size == -1 else start + size) for start, size in pairs]
    return _take_ranges(op[0], op.reorder(slices))


@translates("STRIDED_SLICE", Layout.EITHER)
def _slice_as_numpy_does(op: Call) -> Tensor:
    x, masks = op[0], op.options or schema.StridedSliceOptionsT()
    index: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(*map(op.read_list, (1, 2, 3)), strict=True)):
        bit, stop = 1 << place, stop + start if masks.offset else stop
        if masks.ellipsisMask & bit or masks.newAxisMask & bit:
            index.append(... if masks.ellipsisMask & bit else None)
        elif masks.shrinkAxisMask & bit:
            index.append(0 if masks.beginMask & bit else start)
        else:
            ends = (None if masks.beginMask & bit else start, None if masks.endMask & bit else stop)
            index.append(slice(*ends, step))
    index += [] if ... in index else [...]
    rest = [slice(None)] * (x.rank - sum(isinstance(each, int | slice) for each in index))
    index[index.index(...) : index.index(...) + 1] = rest
    slices = [slice(i, i + 1 or None) if isinstance(i, int) else i for i in index if i is not None]
    y = _take_ranges(x, op.reorder(slices))
    if index == slices:
        return y
    y = op.leave_channels_first(y)
    sizes = iter(y.shape)
    kept = [(each, 1 if each is None else next(sizes)) for each in index]
    return y.reshape(*(size for each, size in kept if not isinstance(each, int)))


def _read_pads(op: Call) -> list[int]:
    before, after = zip(*op.reorder(op.read(1).tolist()), strict=True)
    require_size(op.outputs[0].name, np.sum([before, op[0].shape, after], 0).tolist())
    return [*before, *after]


@translates("PAD PADV2", Layout.EITHER)
def _pad(op: Call) -> Tensor:
    fill = op.find(2)
    known = None if fill is None else fill.constant
    if fill is not None and known is None:
        raise UnknownFormError("a value to pad with that depends on the data")
    value = None if known is None else op[0].like(known.reshape(()))
    return op("Pad", op[0], _read_pads(op), value)


@translates("MIRROR_PAD", Layout.EITHER)
def _mirror(op: Call) -> Tensor:
    x, pads = op[0], _read_pads(op)
    if op.options is None or op.options.mode == schema.MirrorPadMode.REFLECT:
        return op("Pad", x, pads, mode="reflect")
    for axis, size in enumerate(x.shape):
        x = x.take(np.pad(np.arange(size), pads[axis :: x.rank], "symmetric"), axis)
    return x


@translates("GATHER")
def _gather(op: Call) -> Tensor:
    x, indices, options = op[0], op[1], op.options or schema.GatherOptionsT()
    axis, shared = options.axis % x.rank, options.batchDims
    if not (shared := shared + indices.rank * (shared < 0)):
        return x.take(indices, axis)
    # The batches lie end to end, and each one's indices start at its own first row.
    batches, length = math.prod(x.shape[:shared]), x.shape[axis]
    outer = math.prod(x.shape[shared:axis])
    rows = x.reshape(batches, outer, length, -1).transpose(0, 2, 1, 3)
    positions = indices.reshape(batches, -1) + np.arange(batches)[:, None] * length
    y = rows.reshape(batches * length, outer, -1).take(positions).transpose(0, 2, 1, 3)
    return y.reshape(*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])


@translates("SCATTER_ND")
def _scatter(op: Call) -> Tensor:
    zeros = op[1].like(0).expand(*op.read_list(2))
    return op("ScatterND", zeros, op[0].cast(np.int64), op[1], reduction="add")


@translates("DYNAMIC_UPDATE_SLICE")
def _update_slice(op: Call) -> Tensor:
    """Stretch the update over each axis that it does not fill, and choose where it lies."""
    x, update, inside = op[0], op[1], []
    for axis, (size, part) in enumerate(zip(x.shape, update.shape, strict=True)):
        if part < size:
            start = op[2].cast(np.int32).slice(0, axis, axis + 1).at_least(0).at_most(size - part)
            offsets = np.arange(size) - start
            positions = offsets.at_least(0).at_most(part - 1)
            update = update.take(positions, axis) if part > 1 else update
            inside.append(positions.equals(offsets).reshape(-1, *[1] * (x.rank - axis - 1)))
    return op.where(functools.reduce(Tensor.__and__, inside), update, x) if inside else update


def _read_blocks(op: Call) -> list[tuple[int, int, list[int]]]:
    """Give each spatial axis, its block's size, and what is padded or cropped at its ends."""
    blocks = enumerate(zip(op.read_list(1), op.read(2).tolist(), strict=True), start=1)
    return [(op.map_axis(axis, op[0].rank), size, ends) for axis, (size, ends) in blocks]


def _require_whole_blocks(op: Call, length: int, size: int) -> None:
    if length % size:
        raise ValueError(f"{op.outputs[0].name!r} divides {length} into blocks of {size}")


@translates("SPACE_TO_BATCH_ND", Layout.EITHER)
def _space_to_batch(op: Call) -> Tensor:
    x = op[0]
    for axis, size, ends in reversed(_read_blocks(op)):
        before, after = ([end] + [0] * (x.rank - axis - 1) for end in ends)
        x = x.pad(before, after)
        _require_whole_blocks(op, x.shape[axis], size)
        x = op.concat([x.slice(axis, i, x.shape[axis], size) for i in range(size)], 0)
    return x


@translates("BATCH_TO_SPACE_ND", Layout.EITHER)
def _batch_to_space(op: Call) -> Tensor:
    x = op[0]
    for axis, size, (before, after) in _read_blocks(op):
        _require_whole_blocks(op, x.shape[0], size)
        x = op.concat(x.split(0, size), axis)
        order = np.arange(length := x.shape[axis]).reshape(size, -1).T.ravel()
        x = x.take(order[before : length - after], axis)
    return x


@translates("ONE_HOT")
def _one_hot(op: Call) -> Tensor:
    indices, depth = op[0], op.read_list(1)[0]
    require_size(op.outputs[0].name, [*indices.shape, depth])
    hits = indices.unsqueeze(-1).equals(np.arange(depth))
    return op("Where", hits, op[2], op[3]).move_axis(-1, op.options.axis if op.options else 0)


@translates("RANGE")
def _range(op: Call) -> Tensor:
    return op.constant(np.arange(*(op.read(index).item() for index in range(3))), op[0].dtype)


@translates("REVERSE_V2", Layout.EITHER)
def _reverse(op: Call) -> Tensor:
    axes = (op.map_axis(axis, op[0].rank) for axis in op.read_list(1))
    return functools.reduce(Tensor.flip, axes, op[0])


def _rearrange_blocks(op_type: str, op: Call) -> Tensor:
    return op(op_type, op[0], blocksize=op.options.blockSize)


translates("DEPTH_TO_SPACE", Layout.FIRST)(functools.partial(_rearrange_blocks, "DepthToSpace"))
translates("SPACE_TO_DEPTH", Layout.FIRST)(functools.partial(_rearrange_blocks, "SpaceToDepth"))
translates("BROADCAST_ARGS")(
    lambda op: op[0].like(np.array(np.broadcast_shapes(op.read_list(0), op.read_list(1))))
)
translates("BROADCAST_TO")(lambda op: op[0].expand(*op.read_list(1)))
translates("EMBEDDING_LOOKUP")(lambda op: op[1].take(op[0]))
translates("EXPAND_DIMS")(lambda op: op[0].unsqueeze(op.read_list(1)[0]))
translates("FILL")(lambda op: op[1].expand(*op.read_list(0)))
translates("GATHER_ND")(lambda op: op("GatherND", op[0], op[1].cast(np.int64)))
translates("RANK")(lambda op: op.constant(op[0].rank, np.int32))
translates("SHAPE")(lambda op: op.constant(np.array(op[0].shape), op.outputs[0].dtype))
translates("TILE", Layout.EITHER)(lambda op: op("Tile", op[0], op.reorder(op.read_list(1))))
translates("TRANSPOSE")(lambda op: op[0].transpose(*(a % op[0].rank for a in op.read_list(1))))
